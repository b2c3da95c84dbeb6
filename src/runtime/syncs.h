#pragma once

#include "plait/group.h"

// The waits behind Context::rank_sync() and cluster_sync().

namespace plait {

// `world` is that of the context.
void rank_sync(const Group& world, Seconds timeout);
void cluster_sync(const Group& world, Seconds timeout);

}  // namespace plait
