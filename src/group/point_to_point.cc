// A group's sends and receives. A send is an `offer` message, which the receiver answers with
// `accept` or `reject` once it has a receive with that tag. Short (eager) data travels with the
// offer; longer data follows the `accept`, or an earlier `ready`, in `data` messages. A "refused"
// call is one that its member cannot run, as with invalid arguments; it is still matched, so that
// the peer gets an error. Callers hold the event loop's lock, which guards all state.

#include "group/point_to_point.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "collective/chunk.h"
#include "plait/group.h"

namespace plait {
namespace {

// Data travels with its offer up to this size, and only while at most kEagerSends sends are
// pending, since the receiver must keep the data until the offer is matched.
constexpr size_t kEagerBytes = 16 << 10;
constexpr size_t kEagerSends = 64;

// Removes and returns the oldest entry under `tag` that `fits`.
template <typename Entry, typename Fits>
std::optional<Entry> take(std::unordered_map<int64_t, std::list<Entry>>& entries, int64_t tag,
                          Fits fits) {
  const auto list = entries.find(tag);
  if (list == entries.end()) return std::nullopt;
  const auto found = std::ranges::find_if(list->second, fits);
  if (found == list->second.end()) return std::nullopt;
  std::optional<Entry> entry = std::move(*found);
  list->second.erase(found);
  if (list->second.empty()) entries.erase(list);
  return entry;
}

std::string describe_data(const Call& call) {
  return call.refusal.empty() ? describe(call.type, call.data.count) : "refused: " + call.refusal;
}

}  // namespace

size_t PointToPoint::Transfer::size_bytes() const {
  return request.call.data.count * plait::size_bytes(request.call.type);
}

std::string PointToPoint::Transfer::describe() const {
  return str_format("{}({})", name(request.call.operation), describe_data(request.call));
}

void PointToPoint::send(Request request, MemberIndex peer, int64_t tag) {
  const uint64_t id = ++last_id_;
  Transfer& send = sends_.emplace(id, Transfer{std::move(request), peer, tag}).first->second;
  const Call& call = send.request.call;
  const bool refused = !call.refusal.empty();
  const bool eager = !refused && (send.size_bytes() == 0 || (send.size_bytes() <= kEagerBytes &&
                                                             sends_.size() <= kEagerSends));
  Bytes body;
  if (eager) body = {call.data.data, send.size_bytes()};
  send.eager = eager;
  const OfferHead head{id, tag, call.data.count, call.type, refused, eager};
  channel_.send(peer, MessageKind::offer, Urgency::lazy, bytes_of(head), body);
  if (const auto ready = ready_.extract({peer, tag})) start_if_accepted(id, send, ready.mapped());
  if (peer_lost(send)) check_peers();
}

void PointToPoint::recv(Request request, MemberIndex peer, int64_t tag) {
  Transfer receive{std::move(request), peer, tag};
  const auto offer = take(offers_, tag, [&](const Offer& waiting) {
    return (peer == kAnySource || peer == waiting.sender) &&
           channel_.departure(waiting.sender) == nullptr;
  });
  if (offer) return match(std::move(receive), offer->sender, offer->head, offer->body);
  ++receive_count_;
  Transfer& posted = receives_[tag].emplace_back(std::move(receive));
  announce(posted);
  if (peer_lost(posted)) check_peers();
}

// Sends `ready` for a receive that has just been posted, if it is long, its sender is on another
// host, and no older receive could take that sender's next offer.
void PointToPoint::announce(Transfer& receive) {
  if (receive.peer == kAnySource || receive.size_bytes() <= kEagerBytes ||
      channel_.messenger().round_trip(channel_.members()[receive.peer]) == Duration::zero()) {
    return;
  }
  const auto next = std::ranges::find_if(receives_[receive.tag], [&](const Transfer& posted) {
    return posted.peer == kAnySource || posted.peer == receive.peer;
  });
  if (&*next != &receive) return;
  const Call& call = receive.request.call;
  const Ready ready{last_offers_[receive.peer], receive.tag, call.data.count, call.type};
  channel_.send(receive.peer, MessageKind::ready, Urgency::lazy, bytes_of(ready));
  receive.announced = true;
}

void PointToPoint::on_ready(MemberIndex receiver, const Ready& ready) {
  for (auto send = sends_.upper_bound(ready.last_offer); send != sends_.end(); ++send) {
    if (send->second.peer == receiver && send->second.tag == ready.tag) {
      return start_if_accepted(send->first, send->second, ready);
    }
  }
  ready_.insert_or_assign({receiver, ready.tag}, ready);
}

// Starts the data if the send fits `ready`. If it does not, the receiver rejects the offer as
// usual.
void PointToPoint::start_if_accepted(uint64_t id, Transfer& send, const Ready& ready) {
  const Call& call = send.request.call;
  if (call.refusal.empty() && !send.eager && call.type == ready.type &&
      call.data.count == ready.count) {
    start_data(id, send);
  }
}

void PointToPoint::start_data(uint64_t id, Transfer& send) {
  Reader::require(!std::exchange(send.accepted, true));
  outgoing_[send.peer].push({send.request.call.data.data, send.size_bytes()}, id);
}

void PointToPoint::on_message(MemberIndex member, MessageKind kind, Reader& body) {
  if (kind == MessageKind::offer) return on_offer(member, body);
  if (kind == MessageKind::data) return on_data(member, body);
  if (kind == MessageKind::ready) return on_ready(member, body.get<Ready>());
  const auto id = body.get<uint64_t>();
  const auto send = sends_.find(id);
  Reader::require(send != sends_.end() && send->second.peer == member && !send->second.accepted &&
                  !send->second.mismatched);
  if (kind == MessageKind::reject) {
    send->second.mismatched = true;
    send->second.peers_call = body.get_text();
    if (!explain_send(id)) unexplained_sends_.push_back(id);
    return;
  }
  if (!send->second.eager) return start_data(id, send->second);
  succeed(send->second);
  sends_.erase(send);
}

void PointToPoint::on_offer(MemberIndex sender, Reader& body) {
  const auto head = body.get<OfferHead>();
  Reader::require(static_cast<size_t>(head.type) < kDataTypeCount);
  last_offers_[sender] = head.id;
  auto receive = take(receives_, head.tag, [&](const Transfer& posted) {
    return posted.peer == kAnySource || posted.peer == sender;
  });
  if (!receive) {
    return offers_[head.tag].push_back({sender, head, {body.rest().begin(), body.rest().end()}});
  }
  --receive_count_;
  match(std::move(*receive), sender, head, body.rest());
}

void PointToPoint::match(Transfer receive, MemberIndex sender, const OfferHead& offer, Bytes body) {
  const Call& call = receive.request.call;
  receive.peer = sender;
  // The tags match, but the two calls may not. Then both sides get the same error.
  if (offer.refused != 0 || !call.refusal.empty() || offer.type != call.type ||
      offer.count != call.data.count ||
      (offer.has_data != 0 && body.size() != receive.size_bytes())) {
    receive.mismatched = true;
    arriving_.emplace(std::pair(sender, offer.id), std::move(receive));
    if (!explain_receive(sender, offer.id)) unexplained_receives_.emplace_back(sender, offer.id);
    return;
  }
  if (!receive.announced) {
    channel_.send(sender, MessageKind::accept, Urgency::lazy, bytes_of(offer.id));
  }
  if (offer.has_data == 0) {
    Reader::require(receive.size_bytes() != 0);
    receive.incoming.post({call.data.data, receive.size_bytes()});
    arriving_.emplace(std::pair(sender, offer.id), std::move(receive));
    return;
  }
  copy_bytes(call.data.data, body.data(), body.size());
  finish_receive(receive);
}

// Sends `reject` for a mismatched receive. Returns false if its call site is not known yet.
bool PointToPoint::explain_receive(MemberIndex sender, uint64_t id) {
  const Transfer& receive = arriving_.at({sender, id});
  Completion& completion = *receive.request.completion;
  if (!completion.ask_for_call_site()) return false;
  channel_.send(
      sender, MessageKind::reject, Urgency::lazy, bytes_of(id),
      Writer().put_text(with_call_site(receive.describe(), *completion.call_site)).bytes());
  return true;
}

// Answers the `reject` of a send, and ends that. Returns false if its call site is not known yet.
bool PointToPoint::explain_send(uint64_t id) {
  Transfer& send = sends_.at(id);
  Completion& completion = *send.request.completion;
  if (!completion.ask_for_call_site()) return false;
  channel_.send(send.peer, MessageKind::data, Urgency::lazy, bytes_of(id),
                Writer().put_text(with_call_site(send.describe(), *completion.call_site)).bytes());
  fail_with_mismatch(send);
  sends_.erase(id);
  return true;
}

void PointToPoint::fail_with_mismatch(Transfer& transfer) {
  const std::string own =
      with_call_site(transfer.describe(), transfer.request.completion->known_call_site());
  std::string first = str_format("rank {}: {}", channel_.messenger().rank(), own);
  std::string second =
      str_format("rank {}: {}", channel_.members()[transfer.peer], transfer.peers_call);
  if (transfer.request.call.operation == Operation::recv) std::swap(first, second);
  services_.finish(transfer.request,
                   Failure{Failure::Kind::mismatch,
                           str_format("ranks disagree on a message with tag {} in {}\n  {}\n  {}",
                                      transfer.tag, channel_.title(), first, second)});
}

void PointToPoint::on_data(MemberIndex sender, Reader& body) {
  const auto arriving = arriving_.find({sender, body.get<uint64_t>()});
  Reader::require(arriving != arriving_.end());
  Transfer& receive = arriving->second;
  if (receive.mismatched) {
    Reader::require(std::ranges::count(unexplained_receives_, arriving->first) == 0);
    receive.peers_call = body.get_text();
    fail_with_mismatch(receive);
    arriving_.erase(arriving);
    return;
  }
  if (services_.trace.on()) note_fragment(receive);
  receive.incoming.receive(body.rest(), [](std::monostate) {});
  if (!receive.incoming.empty()) return;
  finish_receive(receive);
  arriving_.erase(arriving);
}

void PointToPoint::note_fragment(Transfer& transfer) const {
  transfer.first_fragment = std::min(transfer.first_fragment, services_.loop().now());
}

void PointToPoint::succeed(Transfer& transfer) {
  if (services_.trace.on()) {
    const Call& call = transfer.request.call;
    const Time now = services_.loop().now();
    services_.trace.record(
        "message", name(call.operation), std::min(transfer.first_fragment, now), now,
        str_format("{}, {} bytes, tag {}", describe_data(call), call.size_bytes(), transfer.tag),
        str_format("{}, {} rank {}", channel_.name(),
                   call.operation == Operation::send ? "to" : "from",
                   channel_.members()[transfer.peer]),
        static_cast<uint64_t>(channel_.id()));
  }
  services_.finish(transfer.request, std::nullopt);
}

void PointToPoint::finish_receive(Transfer& receive) {
  receive.request.call.unpack_outputs();
  receive.request.completion->source = receive.peer;
  succeed(receive);
}

// Returns whether any transfer has got the call site that it was waiting for.
bool PointToPoint::explain_mismatches() {
  const auto explains_send = [&](uint64_t id) { return explain_send(id); };
  const auto explains_receive = [&](const auto& key) {
    return explain_receive(key.first, key.second);
  };
  const size_t sends = std::erase_if(unexplained_sends_, explains_send);
  return sends + std::erase_if(unexplained_receives_, explains_receive) != 0;
}

bool PointToPoint::poll() {
  bool progressed = explain_mismatches();
  for (auto entry = outgoing_.begin(); entry != outgoing_.end();) {
    const MemberIndex peer = entry->first;
    const auto send = [&](uint64_t id, Bytes fragment, Bytes) {
      if (!channel_.has_room(peer, sizeof(id) + fragment.size())) return false;
      if (services_.trace.on()) note_fragment(sends_.at(id));
      channel_.send(peer, MessageKind::data, Urgency::lazy, bytes_of(id), fragment);
      return true;
    };
    progressed |= entry->second.pump({}, send, [&](uint64_t id) {
      succeed(sends_.at(id));
      sends_.erase(id);
    });
    entry = entry->second.empty() ? outgoing_.erase(entry) : std::next(entry);
  }
  return progressed;
}

// Visits the pending transfers until `visit` returns true, and returns that transfer or null.
template <typename Self, typename Visit>
const PointToPoint::Transfer* PointToPoint::find_transfer(Self& self, Visit visit) {
  for (auto& [id, send] : self.sends_) {
    if (visit(send)) return &send;
  }
  for (auto& [id, receive] : self.arriving_) {
    if (visit(receive)) return &receive;
  }
  for (auto& [tag, list] : self.receives_) {
    for (auto& receive : list) {
      if (visit(receive)) return &receive;
    }
  }
  return nullptr;
}

// Whether the transfer needs a member that is gone, and so has a Departure. A receive from any
// source may have needed a member that died. It did not need one that chose to leave, unless nobody
// else is left.
bool PointToPoint::peer_lost(const Transfer& transfer) const {
  const std::vector<Rank>& gone = channel_.gone();
  // A rejected send has all that it needs from its receiver.
  if (gone.empty() || !transfer.peers_call.empty()) return false;
  if (transfer.peer != kAnySource) return channel_.departure(transfer.peer) != nullptr;
  return std::ssize(gone) == channel_.size() - 1 ||
         std::ranges::any_of(
             gone, [&](MemberIndex member) { return !channel_.departure(member)->intended(); });
}

StalledCall PointToPoint::stall(const Transfer& transfer) const {
  StalledCall stall{.subject = str_format("a message with tag {}", transfer.tag),
                    .call = transfer.describe(),
                    .waiting = {channel_.self()},
                    .missing = {},
                    .call_site = transfer.request.completion->known_call_site()};
  if (transfer.peer != kAnySource) {
    stall.missing = {transfer.peer};
  } else if (channel_.size() == 2) {
    stall.missing = {1 - channel_.self()};
  } else {
    stall.detail = " for any rank";
  }
  return stall;
}

bool PointToPoint::is_awaited(Operation operation, MemberIndex member) const {
  return find_transfer(*this, [&](const Transfer& transfer) {
           const bool needs_member =
               transfer.peer == member || (transfer.peer == kAnySource && channel_.size() == 2);
           return needs_member && transfer.request.call.operation == operation &&
                  transfer.request.completion->operation.started();
         }) != nullptr;
}

void PointToPoint::check_peers() {
  const Transfer* const lost =
      find_transfer(*this, [&](const Transfer& t) { return peer_lost(t); });
  if (lost == nullptr) return;
  const StalledCall stalled = stall(*lost);
  channel_.fail(stalled.peer_lost_failure(
      channel_, stalled.missing.empty() ? channel_.gone() : stalled.missing));
}

std::optional<WaitReport> PointToPoint::describe(const PendingOperation& operation) const {
  const Transfer* const found = find_transfer(*this, [&](const Transfer& transfer) {
    return &transfer.request.completion->operation == &operation;
  });
  if (found == nullptr) return std::nullopt;
  return stall(*found).report(channel_);
}

void PointToPoint::fail_all(const Failure& failure) {
  find_transfer(*this, [&](Transfer& transfer) {
    services_.finish(transfer.request, failure);
    return false;
  });
  sends_.clear();
  outgoing_.clear();
  ready_.clear();
  receives_.clear();
  offers_.clear();
  receive_count_ = 0;
  arriving_.clear();
  unexplained_sends_.clear();
  unexplained_receives_.clear();
}

}  // namespace plait
