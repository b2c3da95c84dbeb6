#pragma once

#include <deque>
#include <vector>

#include "cluster/topology.h"
#include "collective/hosts/leader_streams.h"

namespace plait {

// A member's independent sets of streams to the other members. Each segment that a large call has
// in flight uses a lane of its own, so it can go on while others wait. All lanes share one
// connection to each peer. The number in use and their windows follow the path between the hosts.
// Callers hold the event loop's lock, which guards it.
class Lanes {
 public:
  static constexpr size_t kMaxDepth = 8;

  // Borrows `channel` and `tuning`.
  Lanes(Channel& channel, CallOrder order, const Tuning& tuning)
      : channel_(channel), order_(order), tuning_(tuning), codec_(tuning.isa) {}

  // Makes the lane on first use. Lane 0 also carries the agreement check.
  LeaderStreams& operator[](size_t lane);
  LeaderStreams& of_segment(size_t segment) { return (*this)[segment % depth_]; }

  // The longest round trip to another host's leader, among those that this member is connected to.
  Duration longest_round_trip(const Topology& topology) const;
  // Sets the depth and the windows for a call. All members must pass the same value.
  void fit(Duration round_trip);
  // How many segments may be in flight.
  size_t depth() const { return depth_; }
  // Whether the path between the hosts holds no more than the smallest window.
  bool is_short() const { return window_bytes_ == tuning_.stream_window_bytes; }

  // The members without which the current waits cannot end. It may name one twice.
  std::vector<Rank> awaited() const;
  void on_message(MemberIndex member, MessageKind kind, Reader& body);

 private:
  Channel& channel_;
  const CallOrder order_;
  const Tuning& tuning_;
  FragmentCodec codec_;
  std::deque<LeaderStreams> lanes_;
  size_t depth_ = 1;
  size_t window_bytes_ = tuning_.stream_window_bytes;
};

}  // namespace plait
