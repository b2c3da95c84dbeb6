#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "cluster/topology.h"
#include "collective/algorithms.h"
#include "collective/hosts/lanes.h"
#include "kernels/partials.h"

namespace plait {

// Buffers of equal size, which the segments of a large call use in turn. They are kept between
// calls, and only grow.
class SegmentBuffers {
 public:
  std::byte* operator[](size_t segment) const { return buffers_[segment % count_].get(); }
  // Precedes a call's first segment, since growing loses the contents.
  void reserve(size_t count, size_t size_bytes);

 private:
  std::vector<std::unique_ptr<std::byte[]>> buffers_;
  size_t count_ = 0;  // Those in use.
  size_t size_bytes_ = 0;
};

// One call of a group that spans hosts, on one member, and all that its algorithms work with. The
// members of a host meet in their workspace (shared memory), and each host's first member, its
// leader, exchanges data with the other leaders. It only borrows. Its users hold the event loop's
// lock, which guards what it refers to.
struct HierarchicalCall {
  const Call& call;
  uint32_t sequence;  // As for attempt().
  MemberIndex self;
  int size;  // Of the group.
  const Topology& topology;
  CollectiveContext& context;
  Lanes& lanes;
  SegmentBuffers& staging;
  SegmentBuffers& compressed;

  bool is_leader() const { return topology.leader(topology.own_host()) == self; }
  bool alone_on_host() const { return context.workspace.size() == 1; }
  // For a reduction: the form in which the members' values are combined.
  Partials make_partials() const;
  // Gives `staging` a buffer for each of the segments that run_in_segments() works on at a time.
  void reserve_staging(size_t segments, size_t segment_bytes) const {
    staging.reserve(std::min(segments, lanes.depth() + 1), segment_bytes);
  }

  // Runs `part`, a collective that does some of this call's work, among this host's members, and
  // returns as attempt_on_host() does. The root and the lists of regions of `part` go by
  // Topology::local_index(), where 0 is the leader.
  Coroutine<bool> on_host(Call part) const;
  Coroutine<bool> broadcast_on_host(int local_root, DataType type, Region data) const;
};

// The check that all members, on all hosts, have made the same call. After `agreed` the data has
// yet to move. `done` means that the members agree and that nothing is left to do: the call is a
// barrier, or its data was small enough to travel with the check. With `agreed`, all members have
// also fitted their Lanes to the same round trip.
enum class Agreement : uint8_t { differs, agreed, done };
Coroutine<Agreement> agree_across_hosts(const HierarchicalCall& collective);

// One of these follows Agreement::agreed. Both always return true.
Coroutine<bool> reduce_across_hosts(const HierarchicalCall& collective);
Coroutine<bool> move_across_hosts(const HierarchicalCall& collective);

}  // namespace plait
