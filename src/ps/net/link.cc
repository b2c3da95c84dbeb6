// Cuts a parameter-server job's messages into frames and joins them again; docs/formats.md gives
// the frames. The event loop's lock guards the Link.

#include "ps/net/link.h"

#include <algorithm>

namespace plait::ps {
namespace {

constexpr size_t kMaxPooledMessageBytes = 128 << 20;

// A stream carries no empty buffer, so this byte stands for an empty body.
constexpr std::array<std::byte, 1> kPlaceholder = {};

}  // namespace

Link::Link(KeyedMailbox& mailbox, Options options)
    : options_(std::move(options)), mailbox_(mailbox), buffers_(kMaxPooledMessageBytes) {
  for (ProcessId rank = 0; rank < std::ssize(options_.nodes); ++rank) {
    if (node_of(rank) != kNoNode) ranks_[node_of(rank)] = rank;
  }
}

Link::Lane Link::lane_of(MessageType type) {
  if (type == MessageType::request) return kRequests;
  return type >= MessageType::entry && type <= MessageType::end_fill ? kLog : kOthers;
}

Link::~Link() { stop(); }

void Link::start(Receiver& receiver) {
  loop().locked([&] {
    receiver_ = &receiver;
    loop().activate(*this);
    mailbox_.subscribe(options_.key, *this);
  });
}

void Link::stop() noexcept {
  if (generation() > 0) loop().locked_noexcept([&] { broadcast(Frame::leave, {}); });
  const Loop::Lock access(loop());
  mailbox_.unsubscribe(options_.key);
  loop().remove(*this);
  receiver_ = nullptr;
  sending_.clear();
  peers_.clear();
}

// Releasing the lock turns the loop, which then reads the new topics.
Link::WakeOnMessage::WakeOnMessage(Link& link) : link_(link) {
  if (link.waiting_threads_++ == 0) const Loop::Lock access(link.loop());
}

// The urgent topic alone keeps the link active without giving the loop's thread any work.
Topics Link::topics() const {
  const bool waits = waiting_threads_.load() > 0 || !sending_.empty() || ending_;
  return waits ? kUrgentTopic | kMessageTopic : kUrgentTopic;
}

std::optional<ProcessId> Link::rank_of(NodeId node) const {
  const auto found = ranks_.find(node);
  return found == ranks_.end() ? std::nullopt : std::optional(found->second);
}

Link::Peer& Link::peer(ProcessId rank) {
  if (const auto found = peers_.find(rank); found != peers_.end()) return found->second;
  Peer& added = peers_[rank];
  for (const Lane lane : {kRequests, kLog}) {
    added.lanes[lane].sender = StreamSender<Outgoing>(options_.window_bytes);
    added.lanes[lane].granted = options_.window_bytes;
  }
  return added;
}

void Link::send_frame(ProcessId to, Frame frame, Urgency urgency, Bytes body) {
  mailbox_.send(to, urgency, bytes_of(FrameHead{options_.key, frame}), body);
}

void Link::send_with_header(ProcessId to, Frame frame, Lane lane, const Header& header,
                            Bytes body) {
  const struct {
    FrameHead head;
    Header header;
  } start{{options_.key, frame, lane}, header};
  mailbox_.send(to, Urgency::lazy, bytes_of(start), body);
}

bool Link::send(NodeId to, Header header, const Buffer& body) {
  const std::optional<ProcessId> rank = rank_of(to);
  return loop().locked([&] {
    if (ending_) return false;
    if (!rank || receiver_ == nullptr || peer(*rank).forgotten) return true;
    header.body_bytes = body.size_bytes();
    peer(*rank).lanes[lane_of(header.type)].sender.push(
        header.body_bytes == 0 ? kPlaceholder : Bytes(body.bytes()), {header, body});
    while (pump(*rank)) {
    }
    return true;
  });
}

bool Link::send_now(NodeId to, Header header, Bytes body) {
  const std::optional<ProcessId> rank = rank_of(to);
  return loop().locked([&] {
    if (ending_) return false;
    if (!rank || receiver_ == nullptr || peer(*rank).forgotten) return true;
    header.body_bytes = body.size();
    send_with_header(*rank, Frame::whole, kOthers, header, body);
    return true;
  });
}

void Link::broadcast(Frame frame, Bytes body) {
  if (receiver_ == nullptr) return;
  for (const auto& [node, rank] : ranks_) {
    if (rank != mailbox_.messenger().rank() && !peer(rank).forgotten) {
      send_frame(rank, frame, Urgency::urgent, body);
    }
  }
}

void Link::send_failure(const Failure& failure) {
  loop().locked_noexcept([&] { broadcast(Frame::failure, to_wire(failure).bytes()); });
}

void Link::send_round(uint64_t round) {
  loop().locked([&] { broadcast(Frame::round, bytes_of(round)); });
}

// Sends a few fragments, and returns whether there were any.
bool Link::pump(ProcessId to) {
  Peer& state = peer(to);
  bool progressed = false;
  for (const Lane lane : {kOthers, kLog, kRequests}) {
    const auto send_fragment = [&](Outgoing& message, Bytes bytes, Bytes /*coalesced*/) {
      const size_t frame_bytes = sizeof(FrameHead) + sizeof(Header) + bytes.size();
      if (!mailbox_.messenger().has_room(to, frame_bytes)) return false;
      if (std::exchange(message.started, true)) {
        mailbox_.send(to, Urgency::lazy, bytes_of(FrameHead{options_.key, Frame::more, lane}),
                      bytes);
      } else {
        send_with_header(to, Frame::first, lane, message.header, bytes);
      }
      return true;
    };
    progressed |=
        state.lanes[lane].sender.pump(options_.fragmentation, send_fragment, [](Outgoing&) {});
  }
  const uint64_t queued = state.lanes[kOthers].queued_bytes() + state.lanes[kLog].queued_bytes();
  const bool congested = queued > options_.congested_bytes;
  if (std::exchange(state.congested, congested) != congested) {
    receiver_->on_congestion(generation(), node_of(to), congested);
  }
  if (queued + state.lanes[kRequests].queued_bytes() != 0) {
    sending_.insert(to);
  } else if (sending_.erase(to) != 0 && ending_) {
    send_frame(to, Frame::end, Urgency::urgent);
    has_ended_ = sending_.empty();
  }
  return progressed;
}

bool Link::poll() {
  bool progressed = false;
  for (auto next = sending_.begin(); next != sending_.end();) progressed |= pump(*next++);
  return progressed;
}

// The windows are lifted, since the receivers no longer widen them.
void Link::end() {
  loop().locked([&] {
    if (std::exchange(ending_, true) || receiver_ == nullptr) return;
    for (const auto& [node, rank] : ranks_) {
      if (rank == mailbox_.messenger().rank() || peer(rank).forgotten) continue;
      for (Stream& lane : peer(rank).lanes) lane.sender.on_grant(UINT64_MAX);
      sending_.insert(rank);
    }
    has_ended_ = sending_.empty();
  });
}

void Link::release(NodeId node, Lane lane, size_t size_bytes) {
  const std::optional<ProcessId> rank = rank_of(node);
  loop().locked([&] {
    if (!rank || receiver_ == nullptr) return;
    peer(*rank).lanes[lane].released += size_bytes;
    grant_if_due(*rank, lane);
  });
}

// The grant always covers the message that has begun, so a message can be larger than the window.
void Link::grant_if_due(ProcessId to, Lane lane) {
  Stream& state = peer(to).lanes[lane];
  const uint64_t grant = std::max(state.released + options_.window_bytes, state.announced);
  if (state.announced <= state.granted && grant < state.granted + options_.window_bytes / 4) return;
  state.granted = grant;
  mailbox_.send(to, Urgency::lazy, bytes_of(FrameHead{options_.key, Frame::grant, lane}),
                bytes_of(grant));
}

void Link::drop(ProcessId rank) {
  Peer& state = peer(rank);
  if (state.congested) receiver_->on_congestion(generation(), node_of(rank), false);
  state = {};
  state.forgotten = true;
  sending_.erase(rank);
  if (ending_) has_ended_ = sending_.empty();
}

void Link::forget(NodeId node) {
  const std::optional<ProcessId> rank = rank_of(node);
  loop().locked([&] {
    if (rank && receiver_ != nullptr) drop(*rank);
  });
}

void Link::lose(ProcessId rank, const Departure& departure) {
  if (receiver_ == nullptr || node_of(rank) == kNoNode || peer(rank).forgotten) return;
  drop(rank);
  const Failure cause{Failure::Kind::peer, roster().describe(rank, departure), {rank}};
  const bool proven = departure.kind != Departure::Kind::unreachable;
  receiver_->on_loss(generation(), {node_of(rank), proven, departure.intended(), cause});
}

void Link::on_departures(std::span<const Rank> ranks) {
  for (const ProcessId rank : ranks) lose(rank, *roster().departure(rank));
}

// Reads a message's header, and posts a buffer for its body. Returns false if there is no memory
// for the buffer, since an exception would fail the whole loop and not only this job.
bool Link::begin_message(ProcessId sender, Lane lane, Reader& body) {
  const auto header = body.get<Header>();
  Stream& state = peer(sender).lanes[lane];
  Reader::require(state.receiver.empty() && lane == lane_of(header.type));
  Buffer buffer;
  try {
    buffer = buffers_.take(std::max<size_t>(header.body_bytes, kPlaceholder.size()));
  } catch (const std::exception&) {
    drop(sender);
    receiver_->on_out_of_memory(header.to);
    return false;
  }
  state.receiver.post(buffer.bytes(),
                      {node_of(sender), header, buffer.slice(0, header.body_bytes)});
  if (lane != kOthers) {
    state.announced += buffer.size_bytes();
    grant_if_due(sender, lane);
  }
  return true;
}

void Link::on_message(ProcessId sender, MessageKind /*kind*/, Reader& body) {
  const auto frame = body.get<Frame>();
  const auto lane = body.get<Lane>();
  body.get<decltype(FrameHead::unused)>();
  const NodeId node = node_of(sender);
  Reader::require(node != kNoNode && lane < kLanes);
  Peer& state = peer(sender);
  if (state.forgotten) return;
  switch (frame) {
    case Frame::first:
      if (!begin_message(sender, lane, body)) return;
      [[fallthrough]];
    case Frame::more:
      return state.lanes[lane].receiver.receive(body.rest(), [&](Message& message) {
        receiver_->on_message(generation(), std::move(message));
      });
    case Frame::whole: {
      const auto header = body.get<Header>();
      return receiver_->on_message(generation(), {node, header, buffers_.copy(body.rest())});
    }
    case Frame::grant:
      return state.lanes[lane].sender.on_grant(body.get<uint64_t>());
    case Frame::end:
      return receiver_->on_end(generation(), node);
    case Frame::failure:
      return receiver_->on_failure(node, Failure::read(body));
    case Frame::leave:
      return lose(sender, {Departure::Kind::left_group});
    case Frame::round:
      return receiver_->on_round(body.get<uint64_t>());
  }
  Reader::require(false);
}

}  // namespace plait::ps
