// Stands in for the UCX transport in a build that has not found UCX's headers. It reports UCX as
// unavailable. No state.

#include "transport/ucx/ucx_transport.h"

namespace plait {

std::optional<std::string> ucx_version() { return std::nullopt; }

bool ucx_sees_rdma() { return false; }

std::unique_ptr<RemoteTransport> open_ucx(Loop& /*loop*/, Poller& /*poller*/,
                                          const RemoteOptions& /*options*/) {
  throw Error(
      "this build of Plait has no UCX; install its headers (1.13 or newer) and build again");
}

}  // namespace plait
