#pragma once

#include <atomic>
#include <deque>
#include <variant>
#include <vector>

#include "group/group_core.h"
#include "pipeline/inbox.h"
#include "pipeline/step_protocol.h"
#include "transport/byte_stream.h"

namespace plait::pipeline {

// Carries a pipeline's packets on its group's channel, as one stream of bytes to each peer. For
// each packet a stream has the size of its description, the description, and its large arrays.
// The edges' buffer sizes bound what a rank can be sent, so it accepts everything and sends no
// acknowledgements.
//
// It never blocks. Callers take turns under Driver's mutex, and must not hold the event loop's
// lock. That lock guards the streams, and complete packets pass from the loop to the callers in an
// Inbox.
class PacketStreams final : public PacketSender,
                            private GroupCore::PacketHandler,
                            private Loop::Pollable {
 public:
  // Borrows `group`. No member may send before all members have constructed their PacketStreams.
  explicit PacketStreams(GroupCore& group);
  PacketStreams(const PacketStreams&) = delete;
  PacketStreams& operator=(const PacketStreams&) = delete;
  ~PacketStreams() override;

  void send(MemberIndex peer, Packet packet) override;

  // The loop polls for packets only between these two. Closing drops whatever is still unsent.
  void open_step();
  void close_step() noexcept;
  // Gives `protocol` the packets that have arrived for its current step, and says whether there
  // were any. Throws if the step cannot end because the group has failed.
  bool deliver(StepProtocol& protocol);

  // The ranks of the job for which something is still unsent.
  std::vector<Rank> unflushed_ranks() const;

  // Any thread may call these three without a lock.
  // Whether deliver() has something to do.
  bool has_input() const {
    return !arrived_.empty() || has_new_error_.load(std::memory_order_relaxed);
  }
  // Whether the transport has taken all that was sent, so that the arrays' memory may be reused.
  bool flushed() const { return flushed_.load(std::memory_order_acquire); }
  // Whether any packet so far was so large that it moves only while a thread keeps polling the
  // loop.
  bool carries_bulk() const { return carries_bulk_.load(std::memory_order_relaxed); }

 private:
  // Both directions for one peer.
  struct Stream {
    enum class Awaited : uint8_t { size, description, arrays };

    StreamSender<Buffer> sender;

    Awaited awaited = Awaited::size;
    StreamReceiver<std::monostate> receiver;  // `head` and `packet` own the buffers.
    Buffer head;                              // The size, or the description.
    Packet packet;
  };

  void on_packet_bytes(MemberIndex member, Bytes bytes) override;
  void on_error() override { has_new_error_.store(true, std::memory_order_relaxed); }
  uint64_t steps_begun() const override { return steps_begun_; }
  bool poll() override;
  Topics topics() const override { return in_step_ ? kMessageTopic : 0; }

  void expect_head(Stream& stream, Stream::Awaited awaited, size_t size_bytes) const;
  void advance(MemberIndex member);
  void detect_bulk(const std::vector<Buffer>& arrays);
  void raise_if_stuck(const StepProtocol& protocol, const std::vector<Rank>& gone, bool failed);

  GroupCore& group_;
  Channel& channel_;
  Loop& loop_;
  const BufferPool buffers_;

  // Guarded by Driver's mutex.
  std::vector<std::deque<Packet>> held_back_;  // By member: packets that are for a later step.
  bool step_is_new_ = false;                   // deliver() has yet to look at `held_back_`.
  bool has_error_ = false;                     // A member has gone, or the group has failed.

  // Guarded by the loop's lock.
  std::vector<Stream> streams_;  // By member.
  std::vector<Rank> sending_;    // The members with something unsent.
  bool in_step_ = false;
  uint64_t steps_begun_ = 0;

  Inbox<std::pair<MemberIndex, Packet>> arrived_;
  std::atomic<bool> has_new_error_{false};  // deliver() has yet to update `has_error_`.
  std::atomic<bool> flushed_{true};         // Stored under the loop's lock.
  std::atomic<bool> carries_bulk_{false};
};

}  // namespace plait::pipeline
