#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "runtime/launch.h"
#include "runtime/routes/vigil.h"

namespace plait {

// A way for rank 0's ticket to reach the other ranks. Its calls block, and watch the vigil.
class Route {
 public:
  virtual ~Route() = default;
  // On rank 0. The offer may end with the route.
  virtual void offer(const std::string& ticket) = 0;
  // On the others. Waits until there is a ticket.
  virtual std::string fetch() = 0;
  // Whether fetch() may return what an earlier run has left, and is worth calling again.
  virtual bool keeps_old_tickets() const { return false; }
};

// All borrow `vigil`. `round` is equal on the ranks of one context, and tells it from the contexts
// that they had before, and from those of other jobs that use the same route.

std::unique_ptr<Route> broadcast_route(Vigil& vigil,
                                       std::function<std::string(const std::string&)> broadcast);
// Rank 0 answers on an abstract Unix socket.
std::unique_ptr<Route> local_route(Vigil& vigil, const std::string& socket_name);
std::unique_ptr<Route> file_route(Vigil& vigil, const std::string& path, uint64_t round);
// Rank 0 answers those who know the secret on a TCP port.
std::unique_ptr<Route> leader_route(Vigil& vigil, const HostPort& leader, const std::string& secret,
                                    uint64_t round);
// Both of those two, for a job whose launcher tells only rank 0's host. Ranks of that host use the
// Unix socket. Unless `has_other_hosts`, the port opens only if the start takes over a second.
std::unique_ptr<Route> master_route(Vigil& vigil, const std::string& socket_name,
                                    const HostPort& leader, const std::string& secret,
                                    uint64_t round, bool has_other_hosts);
// Through the key-value store of torchrun's agent.
std::unique_ptr<Route> store_route(Vigil& vigil, const HostPort& store, const std::string& key);
// Through MPICH's mpirun, or srun --mpi=pmi2.
std::unique_ptr<Route> pmi_route(Vigil& vigil, const PmiAddress& address, uint64_t round);
// Through Open MPI's mpirun, or srun --mpi=pmix. Null if the library cannot be loaded.
std::unique_ptr<Route> pmix_route(Vigil& vigil, uint64_t round);

// For the launchers that put no size in the environment. Both throw Error if they cannot ask.
Launch ask_pmi_for_launch(Vigil& vigil);
Launch ask_pmix_for_launch(Vigil& vigil);

// Such as "PMIx 5.0.8", if the library can be loaded.
std::optional<std::string> pmix_version();

// Under which rank 0 publishes the ticket with a process manager.
inline std::string ticket_key(uint64_t round) { return concat("plait-ticket-", round); }

}  // namespace plait
