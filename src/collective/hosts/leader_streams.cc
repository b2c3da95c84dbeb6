// Sends and receives the data of collectives between hosts, as one stream of fragments to and from
// each peer. Every fragment carries a grant, the position up to which its receiver may send in
// turn; a `credit` message carries only that. A `check` message, with which members compare their
// calls, is outside the streams and has no grant. Callers hold the event loop's lock, which guards
// all state.

#include "collective/hosts/leader_streams.h"

#include <algorithm>
#include <array>

#include "collective/chunk.h"

namespace plait {

LeaderStreams::Peer& LeaderStreams::busy_peer(MemberIndex member) {
  Peer& busy = peer(member);
  if (!std::exchange(busy.listed, true)) busy_.push_back(member);
  return busy;
}

void LeaderStreams::send(MemberIndex to, Bytes data, FragmentFormat format) {
  if (!data.empty()) busy_peer(to).out.push(data, format);
}

void LeaderStreams::receive(MemberIndex from, std::span<std::byte> data, const Partials* partials) {
  post(from, data, {partials});
}

void LeaderStreams::combine_with(MemberIndex member, std::span<std::byte> data,
                                 const Partials& partials) {
  post(member, data, {&partials, peer(member).out.pushed(), member < channel_.self()});
  send(member, data);
}

void LeaderStreams::post(MemberIndex from, std::span<std::byte> data, const Sink& sink) {
  if (data.empty()) return;
  Peer& source = busy_peer(from);
  source.in.widen(window_bytes_);
  source.in.post(data, sink);
  source.store_kept();
}

// Copies or combines a fragment into its posted buffer. Returns false if that must wait until the
// bytes there have been sent.
bool LeaderStreams::Peer::store(StreamReceiver<Sink>::Entry& entry, Bytes fragment) const {
  auto& [rest, sink] = entry;
  Reader::require(fragment.size() == rest.size() || fragment.size() % kChunkAlignmentBytes == 0);
  if (would_overwrite(sink, fragment.size())) return false;
  if (sink.sent_at) *sink.sent_at += fragment.size();
  if (sink.partials != nullptr) {
    std::array<const void*, 2> inputs = {rest.data(), fragment.data()};
    if (sink.theirs_first) std::swap(inputs[0], inputs[1]);
    sink.partials->combine(inputs, rest.data(), fragment.size());
  } else {
    copy_bytes(rest.data(), fragment.data(), fragment.size());
  }
  return true;
}

// Sends to one peer what its grant and the transport allow. Returns whether any data was sent.
bool LeaderStreams::pump(MemberIndex member, Peer& peer) {
  const auto send_with_grant = [&](MessageKind kind, FragmentFormat format, Bytes fragment) {
    const Bytes body = codec_.encode(format, fragment);
    const Head head{order_, lane_, format, static_cast<uint32_t>(fragment.size()), peer.in.grant()};
    channel_.send(member, kind, Urgency::lazy, bytes_of(head), body);
  };
  const bool progressed = peer.out.pump(
      {.max_bytes = tuning_.fragment_bytes, .burst = 8},
      [&](FragmentFormat format, Bytes fragment, Bytes) {
        if (!channel_.has_room(member, sizeof(Head) + fragment.size())) return false;
        send_with_grant(MessageKind::fragment, format, fragment);
        return true;
      },
      [](FragmentFormat) {});
  peer.store_kept();
  if (peer.in.grant_is_due()) send_with_grant(MessageKind::credit, {}, {});
  return progressed;
}

// Returns whether any data was sent, or nothing is left to do.
bool LeaderStreams::advance() {
  bool progressed = false;
  std::erase_if(busy_, [&](MemberIndex member) {
    Peer& busy = peers_.at(member);
    progressed |= pump(member, busy);
    busy.listed = busy.busy();
    return !busy.listed;
  });
  return progressed || busy_.empty();
}

Coroutine<bool> LeaderStreams::complete() {
  advance();
  while (!busy_.empty()) co_await Until([this] { return advance(); });
  co_return true;
}

void LeaderStreams::send_check(MemberIndex to, Bytes head, Bytes body) {
  std::array<std::byte, 64> prefix{};
  std::memcpy(prefix.data(), &order_, sizeof(order_));
  std::ranges::copy(head, prefix.begin() + sizeof(order_));
  channel_.send(to, MessageKind::check, Urgency::lazy,
                std::span(prefix).first(sizeof(order_) + head.size()), body);
}

void LeaderStreams::expect_check(MemberIndex from, std::function<void(Bytes)> read) {
  auto& early_checks = peer(from).early_checks;
  if (!early_checks.empty()) {
    read(early_checks.front());
    return early_checks.pop_front();
  }
  awaited_check_ = from;
  read_check_ = std::move(read);
}

std::vector<Rank> LeaderStreams::awaited() const {
  std::vector<Rank> members;
  if (awaited_check_) members.push_back(*awaited_check_);
  for (const MemberIndex member : busy_) {
    if (peers_.at(member).busy()) members.push_back(member);
  }
  return members;
}

void LeaderStreams::on_message(MemberIndex member, MessageKind kind, Reader& body) {
  Peer& from = peer(member);
  if (kind == MessageKind::check && awaited_check_ == member) {
    read_check_(body.rest());
    return awaited_check_.reset();
  }
  if (kind == MessageKind::check) {
    // A peer cannot end a call without this member's part in it, so it cannot get two checks ahead.
    Reader::require(from.early_checks.size() < 2);
    from.early_checks.emplace_back(body.rest().begin(), body.rest().end());
    return;
  }
  const auto format = body.get<FragmentFormat>();
  const auto decoded_bytes = body.get<uint32_t>();
  from.out.on_grant(body.get<uint64_t>());
  if (kind == MessageKind::credit) return;
  const Bytes fragment = codec_.decode(format, body.rest(), decoded_bytes);
  // If the fragment would overwrite unsent bytes, send those first. That saves keeping a copy of
  // the fragment.
  if (!from.in.empty() && from.would_overwrite(from.in.posted().front().tag, fragment.size())) {
    pump(member, from);
  }
  from.in.receive_or_keep(fragment, std::bind_front(&Peer::store, &from));
}

}  // namespace plait
