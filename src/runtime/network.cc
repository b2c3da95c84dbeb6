// Opens a process's transports: shared memory always, and TCP behind a Router if ranks may be on
// other hosts. open_fabric() decides whether the Router gets UCX (the "fabric") too. Callers hold
// the event loop's lock.

#include "runtime/network.h"

#include <atomic>
#include <utility>

#include "base/failure.h"
#include "base/text.h"
#include "transport/ucx/ucx_transport.h"

namespace plait {
namespace {

// The UCX transport, or null. `wanted` (PLAIT_TRANSPORT) decides if it is set. Otherwise UCX opens
// if the job may span hosts and has an RDMA device. Two ranks use TCP unless both have UCX.
std::unique_ptr<RemoteTransport> open_fabric(Loop& loop, Poller& poller,
                                             const RemoteOptions& options,
                                             std::optional<TransportKind> wanted,
                                             bool expects_one_host) {
  if (options.wants_tls) return nullptr;  // UCX has no encryption.
  if (wanted) return wanted == TransportKind::ucx ? open_ucx(loop, poller, options) : nullptr;
  if (expects_one_host) return nullptr;
  try {
    return ucx_sees_rdma() ? open_ucx(loop, poller, options) : nullptr;
  } catch (const Error& error) {
    static std::atomic<bool> warned{false};
    if (!warned.exchange(true)) {
      warn(
          str_format("this host's RDMA device cannot be used ({}), so this rank uses TCP; check "
                     "`ucx_info -d` and `ulimit -l`, or set PLAIT_TRANSPORT=tcp",
                     Failure::from(error).text));
    }
    return nullptr;
  }
}

}  // namespace

Network::Network(Loop& loop, Poller& poller, const SharedDoorbell& doorbell,
                 std::shared_ptr<Arena> arena, const Settings& settings, Bootstrap& bootstrap,
                 Process& self) {
  loop.assert_held();
  auto shm = std::make_unique<ShmTransport>(loop, poller, doorbell, std::move(arena),
                                            std::move(bootstrap.listener), bootstrap.address,
                                            bootstrap.key.derive("shared memory"));
  shm_ = shm.get();
  transport_ = std::move(shm);
  self.address = bootstrap.address;
  self.host_id = bootstrap.host_id;
  if (!bootstrap.tcp) return;
  auto router = std::make_unique<Router>(std::move(transport_));
  const RemoteOptions options{bootstrap.key, settings.host_timeout, settings.tls};
  auto tcp = std::make_unique<TcpTransport>(loop, poller, options, std::move(*bootstrap.tcp));
  tcp_ = tcp.get();
  self.network_address = tcp->address();
  router->add(std::move(tcp));
  if (auto fabric =
          open_fabric(loop, poller, options, settings.transport, bootstrap.expects_one_host())) {
    fabric_ = fabric.get();
    self.fabric_address = fabric->address();
    router->add(std::move(fabric));
  }
  transport_ = std::move(router);
}

void Network::listen() {
  if (tcp_ != nullptr) tcp_->listen();
}

void Network::stay_local() {
  if (tcp_ != nullptr) tcp_->close();
  if (fabric_ != nullptr) fabric_->close();
}

}  // namespace plait
