#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plait/controller.h"
#include "runtime/group_handle.h"

// How a controller replaces dead workers. As in Group::grow(), the job moves to the world of a new
// Runtime. Here every survivor keeps its rank, and newcomers get those of the dead. The controller
//
//   1. waits until a newcomer has applied for each dead worker;
//   2. pauses its other threads' requests, and sends the survivors a `ping`, so that all earlier
//      requests have their responses;
//   3. sends an offer to the newcomers, and to the survivors in a `prepare`. All form the new world
//      and the workers' group, and the survivors respond;
//   4. sends the survivors a `commit` in the old world, and the newcomers a `ping` in the new one.
//
// The controller alone decides, so no quorum is needed, and step 4 waits for nobody. If anything
// fails before it, the controller sends `cancel` and closes the new world. The old world is then as
// it was, and the newcomers apply again.

namespace plait {

// Those of `workers` that have died, left or become unreachable. Needs the loop's lock.
std::vector<Rank> dead_among(const GroupHandle& world, const std::vector<Rank>& workers);
// "rank 2 (host b, pid 912) died". Needs the loop's lock.
std::string describe_dead(const GroupHandle& world, const std::vector<Rank>& dead);

// Controller::replace(). It redirects `world`. `is_closed` is called under the loop's lock.
std::vector<Rank> replace_workers(const Group& world, const ReplaceOptions& options,
                                  const std::function<bool()>& is_closed);

}  // namespace plait
