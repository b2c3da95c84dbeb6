// Chooses a collective's algorithm. A group that spans hosts leaves the choice to its Hierarchy; on
// one host the call's operation decides. A run is an "attempt" because it returns false, with no
// output touched, if the members have not all made the same call. They find that out by comparing
// fingerprints (operation, type, root and so on) and extents (sizes); see call.h.
//
// These functions change the context's workspace, the memory that a host's members share, and take
// no lock. Only the thread that runs the context's one current call may use it; see algorithms.h.

#include "collective/algorithms.h"

#include "collective/hosts/hierarchy.h"

namespace plait {
namespace {

// Takes one step, in which each member publishes its fingerprint and waits for all the others', and
// returns whether they agree. That is all of a barrier. A refused call (one that this member cannot
// run, as with invalid arguments) takes the step too, so that the others get a mismatch instead of
// waiting.
Coroutine<bool> check_only(Workspace& workspace) {
  co_await workspace.step();
  co_return workspace.agreed();
}

}  // namespace

Coroutine<bool> attempt(CollectiveContext& context, const Call& call, uint32_t sequence) {
  if (context.hierarchy != nullptr) return context.hierarchy->attempt(context, call, sequence);
  return attempt_on_host(context, call, sequence);
}

Coroutine<bool> attempt_on_host(CollectiveContext& context, const Call& call, uint32_t sequence) {
  context.workspace.begin(call.fingerprint(sequence), call.extent(context.workspace.self()));
  if (!call.refusal.empty() || call.operation == Operation::barrier) {
    return check_only(context.workspace);
  }
  return reduces(call.operation) ? run_reduction(context, call) : run_movement(context, call);
}

}  // namespace plait
