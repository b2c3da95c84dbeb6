#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "collective/group_core.h"
#include "pipeline/inbox.h"
#include "pipeline/packet.h"

namespace plait::pipeline {

// Carries packets on a group's channel. To each peer they form one stream of bytes: the size of a
// description, the description, and its large arrays. Credits bound what a rank can be sent, so it
// takes all that comes, and nothing waits for an answer.
//
// One thread at a time may call it, without the loop's lock. It never blocks.
class GroupPost final : public Post, private GroupCore::Tenant, private Loop::Client {
 public:
  using Deliver = std::function<void(Rank, Packet)>;

  // No member may send before all have been constructed.
  GroupPost(GroupCore& group, Deliver deliver);
  GroupPost(const GroupPost&) = delete;
  GroupPost& operator=(const GroupPost&) = delete;
  ~GroupPost() override;

  void send(Rank peer, Packet packet) override;

  // Between these, each peer's packets are delivered up to its last of the step.
  void open_step();
  void close_step() noexcept;
  // Delivers what has come. Throws if the step cannot end, since the group has failed.
  void deliver();

  // Those that have yet to take what was sent, in the world.
  std::vector<Rank> unflushed_ranks() const;

  // These three are for any thread.
  bool has_news() const { return !arrived_.empty() || troubled_.load(std::memory_order_relaxed); }
  // Whether all that was sent has left its memory.
  bool flushed() const { return flushed_.load(std::memory_order_acquire); }
  // Whether packets have been too long to move while nobody turns the loop.
  bool carries_bulk() const { return carries_bulk_.load(std::memory_order_relaxed); }

 private:
  // Guarded by the loop's lock.
  struct Line {
    enum class Awaited : uint8_t { size, description, arrays };

    std::deque<Buffer> unsent;

    Awaited awaited = Awaited::size;
    std::deque<Buffer> unfilled;
    Buffer head;  // The size, or the description.
    Packet packet;
  };
  struct Peer {
    std::deque<Packet> waiting;  // For a later step.
    bool heard_last = true;
    bool told_last = true;
  };

  void on_packet_bytes(Rank member, Bytes bytes) override;
  void on_trouble() override;
  uint64_t steps_begun() const override { return steps_begun_; }
  bool poll() override;
  Topics topics() const override;

  bool stream(Rank member);
  void await_head(Line& line, Line::Awaited awaited, size_t size_bytes) const;
  void advance(Rank member);
  void note_size(const std::vector<Buffer>& arrays);
  void hand_out(Rank member);
  bool needs(Rank member) const;

  GroupCore& group_;
  Channel& channel_;
  Loop& loop_;
  const Deliver deliver_;
  const Buffers buffers_;

  std::vector<Peer> peers_;
  bool has_waiting_ = false;

  std::vector<Line> lines_;
  std::vector<Rank> sending_;  // Members with something unsent. Guarded by the loop's lock.
  bool in_step_ = false;       // Likewise.
  uint64_t steps_begun_ = 0;   // Likewise.

  Inbox<std::pair<Rank, Packet>> arrived_;
  std::atomic<bool> troubled_{false};  // A member has gone or the group has failed, of late.
  bool had_trouble_ = false;
  std::atomic<bool> flushed_{true};  // Stored under the loop's lock.
  std::atomic<bool> carries_bulk_{false};
};

}  // namespace plait::pipeline
