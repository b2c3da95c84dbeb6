#pragma once

#include <span>

#include "base/wait.h"
#include "cluster/process.h"

namespace plait {

// This rank's share of its machine's cores, given the other ranks that run there. It decides the
// size of the thread pool and how waiting threads spin. Immutable once constructed.
struct CpuShare {
  // `neighbours` may hold `self` and ranks of other machines, which do not count.
  CpuShare(const Process& self, std::span<const Process> neighbours);

  int sharers = 1;       // Ranks that may run on this rank's cores, counting it.
  int sharer_index = 0;  // This rank's place among them.
  int threads = 1;       // This rank's share of those cores and of the cgroup's CPU quota.
  SpinPolicy (*spin_policy)() = SpinPolicy::dedicated;
};

}  // namespace plait
