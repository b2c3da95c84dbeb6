#pragma once

#include <memory>

#include "cluster/process.h"
#include "rendezvous/bootstrap.h"
#include "runtime/settings.h"
#include "transport/router.h"
#include "transport/shm/shm_transport.h"
#include "transport/tcp/tcp_transport.h"

namespace plait {

// Opens and owns a process's transports and presents them as one Transport. There is always shared
// memory, and TCP if `Bootstrap` has bound a port. UCX joins TCP if PLAIT_TRANSPORT asks for it, or
// by default if the job may span hosts and UCX can use an RDMA device; but never with PLAIT_TLS.
//
// It has no lock of its own: callers hold the event loop's lock.
class Network {
 public:
  // Moves the listening sockets out of `bootstrap`, and fills in the host id of `self` and its
  // address on each transport. Borrows `loop`, `poller` and `doorbell`.
  Network(Loop& loop, Poller& poller, const SharedDoorbell& doorbell, std::shared_ptr<Arena> arena,
          const Settings& settings, Bootstrap& bootstrap, Process& self);

  // Both references are valid for as long as the Network lives.
  Transport& transport() const { return *transport_; }
  ShmTransport& shared_memory() const { return *shm_; }

  // A rank that expects all others on its own host only reserves its TCP port. This starts to
  // accept on that port, for when a late rank may be on another host after all. Does nothing
  // without TCP.
  void listen();
  // Closes the sockets and connections of TCP and UCX, once the job is known to be on one host. The
  // transport objects remain, so no reference becomes invalid.
  void stay_local();

 private:
  // Shared memory alone, or else a Router that owns all transports.
  std::unique_ptr<Transport> transport_;
  // These three point into `transport_`. The last two are null if they were not opened.
  ShmTransport* shm_ = nullptr;
  TcpTransport* tcp_ = nullptr;
  RemoteTransport* fabric_ = nullptr;  // UCX.
};

}  // namespace plait
