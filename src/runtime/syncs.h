#pragma once

#include "runtime/runtime.h"

// The waits behind Context::rank_sync() and cluster_sync().

namespace plait {

void rank_sync(Runtime& runtime, Seconds timeout);
void cluster_sync(Runtime& runtime, Seconds timeout);

}  // namespace plait
