#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

#include "base/arithmetic.h"
#include "collective/call_summary.h"

namespace plait {

// One member's view of a combining-tree barrier in shared memory, for the steps of a Workspace with
// many members. A member counts itself in at its leaf. The last to arrive at a node sums up the
// calls below it, and goes on to the parent; the last of all opens the barrier. So a member polls
// one flag and touches at most fan_in * log(members) others. Once it has arrived it is not needed
// again, so it may be asleep or descheduled.
//
// The object has no lock. Only the thread that runs the current call uses it.
class ArrivalTree {
 public:
  static size_t size_bytes(int members, int fan_in) {
    size_t nodes = 0;
    for (size_t width = members; width > 1; nodes += width) width = divide_up(width, fan_in);
    return (1 + nodes) * sizeof(Node);
  }

  // Borrows `memory`, which has size_bytes() and is zero when the first member starts. `members`
  // and `fan_in` are at least 2.
  ArrivalTree(std::byte* memory, MemberIndex self, int members, int fan_in)
      : result_(*reinterpret_cast<Node*>(memory)),
        self_(self),
        members_(members),
        fan_in_(fan_in) {}

  // Steps count from 1, and a member arrives at one only after the previous one is open.
  // `call_of(member)` summarises the call of a member that has arrived. Returns whether this member
  // has opened the barrier.
  template <typename CallOf>
  bool arrive(uint32_t step, CallOf call_of) const {
    const Node* below = nullptr;  // The previous level. Below the leaves are the members.
    Node* level = &result_ + 1;
    size_t index = self_;
    for (size_t width = members_; width > 1; level += width) {
      index /= fan_in_;
      const size_t first = index * fan_in_;
      const auto children = static_cast<uint32_t>(std::min(fan_in_, width - first));
      Node& node = level[index];
      if (node.count.fetch_add(1, std::memory_order_acq_rel) + 1 != step * children) return false;
      const auto child = [&](size_t i) {
        return below != nullptr ? below[i].summary : call_of(static_cast<Rank>(i));
      };
      node.summary = child(first);
      for (size_t i = 1; i < children; ++i) node.summary.add(child(first + i));
      below = level;
      width = divide_up(width, fan_in_);
    }
    result_.summary = (level - 1)->summary;
    result_.count.store(step, std::memory_order_release);
    return true;
  }

  // Whether all members have arrived at `step`. It acquires what they wrote before.
  bool is_open(uint32_t step) const {
    return result_.count.load(std::memory_order_acquire) == step;
  }
  // Of all members. Valid from is_open() until this member's next arrive().
  const CallSummary& summary() const { return result_.summary; }

 private:
  struct alignas(kFalseSharingBytes) Node {
    std::atomic<uint32_t> count;  // Of all arrivals so far; it may wrap around.
    CallSummary summary;          // Written by the last to arrive.
  };

  // Its count is the last step that is open. The levels of the tree follow it, the leaves first.
  Node& result_;
  const size_t self_;
  const size_t members_;
  const size_t fan_in_;
};

}  // namespace plait
