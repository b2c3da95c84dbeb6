#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/blocking_wait.h"
#include "runtime/group_handle.h"

// What the runtime's own calls share with the controller and its workers: cluster_sync() issues a
// request, and a Context that replaces a worker joins the controller's next world. These functions
// block the calling thread, which must not hold the loop's lock.

namespace plait {

// All ranks but the controller's.
std::vector<Rank> worker_ranks(const Group& world);
// Waits for the other workers, and returns their group.
Group form_workers(const Group& world, std::optional<Seconds> timeout = std::nullopt);

// For every worker of a world that has formed from a controller's `offer`: leaves newcomers to the
// controller, and forms the workers' group for GroupHandle::exchange_workers().
void prepare_workers(const Group& world, const JoinOffer& offer);
// For a new worker: waits for the first request, which says that the controller uses this world.
// Throws if the controller closes the world instead.
void await_controller(const Group& world, Seconds timeout);

// Calls `issue` under the loop's lock, once no replacement has paused the controller, and returns
// its request. It may return null while a backlog of `workers` is full, and is then called again.
// The result is null if the controller has moved on from `world`.
template <typename Issue>
std::shared_ptr<PendingRpc> issue_when_possible(const GroupHandle& world, BlockingWait& wait,
                                                const char* subject,
                                                const std::vector<Rank>& workers,
                                                const Issue& issue) {
  using Phase = ControllerRpc::Phase;
  const ControllerRpc& rpc = world.runtime()->stack().controller_rpc();
  const auto report = [&] {
    return world.require_open_contexts(rpc.describe_wait(subject, rpc.full(workers)));
  };
  while (true) {
    const uint64_t seen = rpc.room_epoch();
    std::shared_ptr<PendingRpc> pending;
    const Phase phase = wait.loop().locked([&] {
      if (rpc.phase() != Phase::paused && rpc.phase() != Phase::moved) pending = issue();
      return rpc.phase();
    });
    if (pending || phase == Phase::moved) return pending;
    const auto failure = wait.until([&] { return rpc.room_epoch() != seen; }, report);
    if (failure) failure->raise();
  }
}

}  // namespace plait
