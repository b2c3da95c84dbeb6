// Stands in for pmix.cc in a build that has not found PMIx's header. It reports PMIx as
// unavailable, so that Bootstrap tries the other ways to find rank 0. No state.

#include "rendezvous/rendezvous.h"

namespace plait {

std::unique_ptr<Rendezvous> pmix_rendezvous(BootstrapWaiter& /*waiter*/, uint64_t /*generation*/) {
  return nullptr;
}

Launch ask_pmix_for_launch(BootstrapWaiter& /*waiter*/) {
  throw ArgumentError(str_format(
      "PMIX_RANK is set, but only PMIx can tell the job's size: {}; or set RANK and WORLD_SIZE, "
      "and across hosts PLAIT_LEADER and PLAIT_SECRET",
      pmix_remedy()));
}

std::optional<std::string> pmix_version() { return std::nullopt; }

const char* pmix_remedy() { return "install libpmix-dev or pmix-devel and build Plait again"; }

}  // namespace plait
