#pragma once

#include <vector>

#include "plait/types.h"

// Finds the ranks that wait for one another. No state.

namespace plait::guard {

// For each rank, those that it waits for. Empty if it does not wait.
using WaitGraph = std::vector<std::vector<Rank>>;

struct Deadlock {
  std::vector<Rank> cycle;  // Each waits for the next. The lowest comes first.
  std::vector<Rank> ranks;  // All that those wait for, directly or not, with themselves.
};

// Only cycles from which no chain of waits leads to a rank that does not wait. A backend may need
// just some of the ranks that a call lacks, so such a rank could still end the cycle.
std::vector<Deadlock> find_deadlocks(const WaitGraph& graph);

}  // namespace plait::guard
