// Raises the soft limit on open files to what a job needs. No state.

#include "runtime/descriptor_limit.h"

#include <sys/resource.h>

#include <algorithm>

namespace plait {

// RLIMIT_NOFILE also caps a user's SCM_RIGHTS descriptors in flight. At the start
// there are up to 5 of those for each pair of ranks on a host, so the usual soft limit of 1,024
// would stop a job at about 20 ranks a host.
void allow_descriptors_for(int ranks) {
  constexpr rlim_t kPerRank = 8;
  constexpr rlim_t kForTheUser = 896;
  const rlim_t neighbours = std::min(ranks, 256);
  const rlim_t wanted = kForTheUser + kPerRank * ranks + 5 * neighbours * (neighbours - 1) / 2;
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return;
  limit.rlim_cur = std::min(wanted, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace plait
