#pragma once

#include "runtime/runtime.h"

// The waits behind Context::rank_sync() and cluster_sync().

namespace plait {

void rank_sync(Runtime& runtime, Seconds timeout);
void cluster_sync(Runtime& runtime, Seconds timeout);

// The report of a wait for this rank's own instructions and calls.
WaitReport awaiting_own_work(const char* subject, Runtime& runtime);

}  // namespace plait
