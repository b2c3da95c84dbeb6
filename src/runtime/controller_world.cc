// Forms the workers' group, and lets a new worker wait for its controller. No state.

#include "runtime/controller_world.h"

#include <numeric>

namespace plait {

std::vector<Rank> worker_ranks(const Group& world) {
  std::vector<Rank> ranks(world.size() - 1);
  std::iota(ranks.begin(), ranks.end(), ControllerRpc::kController + 1);
  return ranks;
}

Group form_workers(const Group& world, std::optional<Seconds> timeout) {
  Group workers = world.subgroup(worker_ranks(world), {.name = "workers", .timeout = timeout});
  workers.set_timeout(world.timeout());
  return workers;
}

void prepare_workers(const Group& world, const JoinOffer& offer) {
  GroupHandle& handle = GroupHandle::of(world);
  handle.runtime()->stop_listening_for_newcomers();
  handle.exchange_workers(form_workers(world, Seconds(offer.forming_seconds)));
}

void await_controller(const Group& world, Seconds timeout) {
  Runtime& runtime = *GroupHandle::of(world).runtime();
  ControllerRpc& rpc = runtime.stack().controller_rpc();
  // Only a worker is woken by a request.
  runtime.loop().locked([&] { rpc.set_role(ControllerRpc::Role::worker); });
  const auto report = [] {
    return WaitReport{.subject = "replacing a worker", .missing = {ControllerRpc::kController}};
  };
  const auto failure =
      BlockingWait(runtime.loop(), timeout).until([&] { return rpc.has_request_or_end(); }, report);
  if (failure) failure->raise();
  runtime.loop().locked([&] {
    rpc.set_role(ControllerRpc::Role::none);
    if (!rpc.has_request() && rpc.ending()) rpc.ending()->failure.raise();
  });
}

}  // namespace plait
