#pragma once

#include <memory>
#include <optional>
#include <string>

#include "transport/remote_transport.h"

// The entry points of the transport between hosts over UCX, for RDMA fabrics. UCX is loaded when
// one of them needs it, so Plait runs where it is not installed. ucx_version() and ucx_sees_rdma()
// are thread-safe. The transport's callers hold the event loop's lock.

namespace plait {

// Such as "1.13.1". Nothing if this build has no UCX, or it cannot be loaded.
std::optional<std::string> ucx_version();

// Whether UCX can use an RDMA device. Loads nothing unless the kernel lists such a device. Throws
// Error if UCX loads but cannot start.
bool ucx_sees_rdma();

// Needs the loop's lock, and a poller that has started. Throws Error if UCX cannot be used.
std::unique_ptr<RemoteTransport> open_ucx(Loop& loop, Poller& poller, const RemoteOptions& options);

}  // namespace plait
