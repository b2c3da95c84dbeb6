#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

// How much memory the host and this process's cgroups allow, swap included. No state.

namespace plait {

// UINT64_MAX if the system does not tell.
uint64_t host_memory_bytes();

struct MemoryLimit {
  uint64_t share_bytes() const { return size_bytes / shares; }

  uint64_t size_bytes;
  size_t shares;       // How many of the allocations count against it.
  std::string cgroup;  // Its folder, or empty for the host's limit.
};

// The limit that leaves the least room for each of several equal allocations on this host. One is
// this process's. `others` has the pid of each further one's process, which may be this one again,
// or 0 if it is unknown. `root` is as for cgroups_of().
MemoryLimit tightest_memory_limit(std::span<const int> others, const std::string& root = "");

}  // namespace plait
