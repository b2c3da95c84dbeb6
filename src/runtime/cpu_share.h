#pragma once

#include <span>

#include "base/wait.h"
#include "cluster/process.h"

namespace plait {

// Fills in what the system knows of the calling process: its pid, host, cores and quota.
void describe_this_process(Process& process);

// How a rank fits on its host beside the others.
struct Placement {
  // `neighbours` may hold `self` and ranks of other hosts, which do not count.
  Placement(const Process& self, std::span<const Process> neighbours);

  int sharers = 1;       // Ranks that may run on this rank's cores, counting it.
  int sharer_index = 0;  // This rank's place among them.
  int threads = 1;       // Its share of those cores and of the quota.
  SpinPolicy (*spin_policy)() = SpinPolicy::dedicated;
};

}  // namespace plait
