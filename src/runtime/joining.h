#pragma once

#include "plait/context.h"

// The ways in which a Context gets its world. Each world is the first group of a new Share.

namespace plait {

// On the runtime of `options.share` if all ranks agree to that, and else on a new one.
Group join_job(const ContextOptions& options);

// On the runtime of `group`, with its members.
Group join_within(const Group& group, const GroupOptions& options);

}  // namespace plait
