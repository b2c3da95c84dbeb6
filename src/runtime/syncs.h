#pragma once

#include "runtime/runtime.h"

// The waits behind Context::rank_sync() and cluster_sync().

namespace plait {

void rank_sync(Runtime& runtime, Seconds timeout);
// While it waits, `check_late` gets the late ranks now and then, under the loop's lock. What that
// throws ends the call as an interrupt does.
using CheckLate = std::function<void(const std::vector<Rank>&)>;
void cluster_sync(Runtime& runtime, Seconds timeout, const CheckLate& check_late);

}  // namespace plait
