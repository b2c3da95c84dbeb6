// Divides the cores and the CPU quota of a machine among its ranks. No state.

#include "runtime/cpu_share.h"

#include <algorithm>
#include <bit>
#include <vector>

namespace plait {
namespace {

using CoreMask = std::vector<uint8_t>;

int count_cores(const CoreMask& mask) {
  int count = 0;
  for (const uint8_t byte : mask) count += std::popcount(byte);
  return count;
}

bool intersect(const CoreMask& a, const CoreMask& b) {
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    if ((a[i] & b[i]) != 0) return true;
  }
  return false;
}

bool share_cores(const Process& a, const Process& b) {
  return a.machine == b.machine && (a.machine != 0 || a.host_name == b.host_name);
}

}  // namespace

CpuShare::CpuShare(const Process& self, std::span<const Process> neighbours) {
  CoreMask shared = self.core_mask;
  int under_quota = 1;  // Ranks with an equal quota are taken to be in one cgroup.
  for (const Process& other : neighbours) {
    if (other.rank == self.rank || !share_cores(self, other)) continue;
    if (other.cpu_quota == self.cpu_quota) ++under_quota;
    if (!intersect(self.core_mask, other.core_mask)) continue;
    ++sharers;
    if (other.rank < self.rank) ++sharer_index;
    shared.resize(std::max(shared.size(), other.core_mask.size()));
    for (size_t i = 0; i < other.core_mask.size(); ++i) shared[i] |= other.core_mask[i];
  }
  const int cores = count_cores(shared);
  threads = std::min(count_cores(self.core_mask), cores / sharers);
  if (sharers > cores) spin_policy = SpinPolicy::crowded;
  if (self.cpu_quota > 0) {
    const double share = self.cpu_quota / under_quota;
    threads = std::min(threads, static_cast<int>(share));
    // A quota binds only where it is tighter than the cores are.
    if (share < 1 && share * sharers < cores) spin_policy = SpinPolicy::none;
  }
  threads = std::max(threads, 1);
}

}  // namespace plait
