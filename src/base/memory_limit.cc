// Reads the host's memory size and the memory limits of cgroups (v1 or v2). No state: every call
// asks the system again.

#include "base/memory_limit.h"

#include <sys/sysinfo.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "base/cgroups.h"
#include "base/environment.h"

namespace plait {
namespace {

uint64_t host_swap_bytes() {
  struct sysinfo host{};
  return ::sysinfo(&host) == 0 ? uint64_t{host.totalswap} * host.mem_unit : 0;
}

// The limit that a cgroup sets itself, with the swap that it may use.
uint64_t memory_limit_of(const Cgroup& cgroup) {
  const auto read = [&](const char* name) -> uint64_t {
    std::string text;
    std::ifstream(cgroup.folder + '/' + name) >> text;
    return environment::parse<int64_t>(text).value_or(INT64_MAX);  // No limit is written as "max".
  };
  if (cgroup.version == Cgroup::Version::v2) {
    return read("memory.max") + std::min(read("memory.swap.max"), host_swap_bytes());
  }
  return std::min(read("memory.limit_in_bytes") + host_swap_bytes(),
                  read("memory.memsw.limit_in_bytes"));
}

}  // namespace

uint64_t host_memory_bytes() {
  struct sysinfo host{};
  if (::sysinfo(&host) != 0) return UINT64_MAX;
  return (uint64_t{host.totalram} + host.totalswap) * host.mem_unit;
}

MemoryLimit tightest_memory_limit(std::span<const int> others, const std::string& root) {
  std::vector<Cgroup> memberships;  // A cgroup is here once for each other allocation in it.
  for (const int pid : others) {
    const std::vector<Cgroup> cgroups = cgroups_of(std::to_string(pid), "memory", root);
    memberships.insert(memberships.end(), cgroups.begin(), cgroups.end());
  }
  MemoryLimit tightest{host_memory_bytes(), 1 + others.size(), ""};
  for (const Cgroup& cgroup : cgroups_of("self", "memory", root)) {
    const size_t shares = 1 + std::ranges::count(memberships, cgroup);
    const MemoryLimit limit{memory_limit_of(cgroup), shares, cgroup.folder};
    if (limit.share_bytes() < tightest.share_bytes()) tightest = limit;
  }
  return tightest;
}

}  // namespace plait
