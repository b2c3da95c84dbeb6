// Sends and receives a pipeline's packets as one byte stream for each peer. The loop's lock guards
// the streams: the pipeline's threads take it here, and the loop holds it when it calls in. The
// packets that are held back for a later step belong to the pipeline's threads, which call in here
// one at a time under Driver's mutex.

#include "pipeline/packet_streams.h"

#include <algorithm>
#include <utility>

#include "kernels/value_codec.h"

namespace plait::pipeline {
namespace {

// An array of 64 KiB fits in one fragment beside its description.
constexpr Fragmentation kFragmentation{.max_bytes = 68 << 10, .coalesce = true};
// Half of what a transport holds for a peer that does not read.
constexpr size_t kBulkBytes = 256 << 10;
constexpr size_t kMaxIdleBytes = 64 << 20;

using DescriptionSize = uint64_t;

}  // namespace

PacketStreams::PacketStreams(GroupCore& group)
    : group_(group),
      channel_(group.channel()),
      loop_(channel_.messenger().loop()),

      buffers_(kMaxIdleBytes),
      held_back_(channel_.size()),
      streams_(channel_.size()) {
  for (Stream& stream : streams_)
    expect_head(stream, Stream::Awaited::size, sizeof(DescriptionSize));
  const Loop::Lock access(loop_);
  group_.set_packet_handler(this);
  on_error();  // A member may have gone already.
}

PacketStreams::~PacketStreams() {
  const Loop::Lock access(loop_);
  group_.set_packet_handler(nullptr);
  loop_.remove(*this);
}

void PacketStreams::open_step() {
  if (channel_.size() == 1) return;
  step_is_new_ = true;
  loop_.locked([this] {
    in_step_ = true;
    ++steps_begun_;
    loop_.activate(*this);
  });
}

void PacketStreams::close_step() noexcept {
  if (channel_.size() == 1) return;
  std::vector<StreamSender<Buffer>> dropped;  // Released outside the lock, as in poll().
  loop_.locked_noexcept([&] {
    in_step_ = false;
    for (const MemberIndex member : std::exchange(sending_, {})) {
      dropped.push_back(std::exchange(streams_[member].sender, StreamSender<Buffer>()));
    }
    flushed_ = true;
  });
}

std::vector<Rank> PacketStreams::unflushed_ranks() const {
  const Loop::Lock access(loop_);
  return channel_.ranks_of(sending_);
}

void PacketStreams::detect_bulk(const std::vector<Buffer>& arrays) {
  size_t size_bytes = 0;
  for (const Buffer& array : arrays) size_bytes += array.size_bytes();
  if (size_bytes > kBulkBytes) carries_bulk_.store(true, std::memory_order_relaxed);
}

void PacketStreams::send(MemberIndex peer, Packet packet) {
  Writer writer;
  writer.put(DescriptionSize{0});
  std::vector<Buffer> arrays = encode(packet, writer, buffers_);
  detect_bulk(arrays);
  Buffer head = buffers_.copy(writer.bytes());
  *head.as<DescriptionSize>() = head.size_bytes() - sizeof(DescriptionSize);

  loop_.locked([&] {
    StreamSender<Buffer>& sender = streams_[peer].sender;
    if (sender.empty()) sending_.push_back(peer);
    const auto push = [&](Buffer& buffer) {
      const Bytes bytes = buffer.bytes();
      sender.push(bytes, std::move(buffer));
    };
    push(head);
    std::ranges::for_each(arrays, push);
    flushed_.store(false, std::memory_order_relaxed);
    poll();  // Send now: releasing the lock turns the loop, which would read first.
  });
}

bool PacketStreams::poll() {
  loop_.assert_held();
  if (sending_.empty() || channel_.failure()) return false;
  bool progressed = false;
  std::erase_if(sending_, [&](MemberIndex member) {
    const auto send = [&](const Buffer&, Bytes first, Bytes second) {
      if (!channel_.has_room(member, first.size() + second.size())) return false;
      channel_.send(member, MessageKind::packet, Urgency::lazy, first, second);
      return true;
    };
    // A buffer's owner may run a user's code, so it is released outside the loop's lock.
    const auto release = [&](Buffer& sent) {
      if (sent.owner()) loop_.defer([owner = std::move(sent)] {});
    };
    StreamSender<Buffer>& sender = streams_[member].sender;
    progressed |= sender.pump(kFragmentation, send, release);
    return sender.empty();
  });
  flushed_.store(sending_.empty(), std::memory_order_release);
  return progressed;
}

void PacketStreams::expect_head(Stream& stream, Stream::Awaited awaited, size_t size_bytes) const {
  stream.awaited = awaited;
  stream.head = buffers_.take(size_bytes);
  stream.receiver.post(stream.head.bytes());
}

void PacketStreams::on_packet_bytes(MemberIndex member, Bytes bytes) {
  loop_.assert_held();
  auto& receiver = streams_[member].receiver;
  try {
    receiver.receive(bytes, [&](std::monostate) {
      while (receiver.empty()) advance(member);
    });
  } catch (const std::exception& error) {
    channel_.fail(Failure::from(error));  // A failed channel delivers no further bytes.
  }
}

// The awaited part of a packet is complete, so this posts the buffers for the next part.
void PacketStreams::advance(MemberIndex member) {
  Stream& stream = streams_[member];
  if (stream.awaited == Stream::Awaited::size) {
    const DescriptionSize size_bytes = *stream.head.as<DescriptionSize>();
    Reader::require(size_bytes != 0 && size_bytes <= 2 * kMaxSentTextBytes);
    expect_head(stream, Stream::Awaited::description, size_bytes);
  } else if (stream.awaited == Stream::Awaited::description) {
    std::vector<Buffer> arrays = decode(stream.head.bytes(), stream.packet, buffers_);
    detect_bulk(arrays);
    for (const Buffer& array : arrays) stream.receiver.post(array.bytes());
    stream.awaited = Stream::Awaited::arrays;
  } else {
    arrived_.put(
        [&](auto& packets) { packets.emplace_back(member, std::exchange(stream.packet, {})); });
    expect_head(stream, Stream::Awaited::size, sizeof(DescriptionSize));
  }
}

bool PacketStreams::deliver(StepProtocol& protocol) {
  // Read the errors before the inbox. A member's last packets arrive before the news that it has
  // gone, so in this order a member that has ended the step and left is not blamed.
  std::vector<Rank> gone;
  bool failed = false;
  if (has_error_ || has_new_error_.load(std::memory_order_relaxed)) {
    const Loop::Lock access(loop_);
    has_new_error_ = false;
    gone = channel_.gone();
    failed = channel_.failure().has_value();
    has_error_ = failed || !gone.empty();
  }
  bool delivered = false;
  const auto deliver_from = [&](MemberIndex member) {
    for (auto& held = held_back_[member]; !held.empty() && protocol.awaits(member);) {
      Packet packet = std::move(held.front());
      held.pop_front();
      protocol.receive(member, std::move(packet));
      delivered = true;
    }
  };
  if (std::exchange(step_is_new_, false)) {
    for (MemberIndex member = 0; member < channel_.size(); ++member) deliver_from(member);
  }
  arrived_.take([&](std::pair<MemberIndex, Packet>& entry) {
    held_back_[entry.first].push_back(std::move(entry.second));
    deliver_from(entry.first);
  });
  if (has_error_) loop_.locked([&] { raise_if_stuck(protocol, gone, failed); });
  return delivered;
}

// Errors matter only while the step needs a peer: until that peer and this rank have both sent
// their last packets.
void PacketStreams::raise_if_stuck(const StepProtocol& protocol, const std::vector<Rank>& gone,
                                   bool failed) {
  const auto is_needed = [&](MemberIndex member) {
    return member != channel_.self() &&
           (protocol.awaits(member) || !protocol.sent_last() || !streams_[member].sender.empty());
  };
  if (std::ranges::any_of(gone, is_needed)) {
    channel_.fail(channel_.blame("a step of " + channel_.title(), gone));
    failed = true;
  }
  for (MemberIndex member = 0; failed && member < channel_.size(); ++member) {
    if (is_needed(member)) channel_.failure()->raise();
  }
}

}  // namespace plait::pipeline
