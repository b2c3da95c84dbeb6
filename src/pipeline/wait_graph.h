#pragma once

#include <map>
#include <string>
#include <vector>

#include "pipeline/actor_scheduler.h"

namespace plait::pipeline {

// A snapshot of which of this rank's pipeline nodes waits for which other node, for warnings,
// timeouts and reports of deadlocks. Immutable once constructed. It borrows the plan.
class WaitGraph {
 public:
  WaitGraph(const Plan& plan, const ActorScheduler& scheduler);

  // The other members of the group that run awaited nodes. May hold a member twice.
  const std::vector<Rank>& awaited_peers() const { return awaited_peers_; }

  // The first eight waits, each on a new line, as in '"a" waits for a message from "b"'.
  std::string describe_some() const;
  // One cycle of waits, in the same form. Only for a deadlock: there must be a wait, and every
  // awaited node must wait as well.
  std::string describe_cycle() const;

 private:
  struct Wait {
    uint32_t edge;
    uint32_t awaited;  // The node at the edge's other end.
    int64_t messages;  // How many the waiting node needs, if the edge is its input.
  };

  std::string describe(uint32_t node) const;

  const Plan& plan_;
  std::map<uint32_t, Wait> waits_;  // By the waiting node.
  std::vector<Rank> awaited_peers_;
};

}  // namespace plait::pipeline
