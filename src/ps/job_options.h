#pragma once

#include <string>

#include "ps/roles.h"
#include "ps/shard_map.h"

// What follows from a user's JobOptions, apart from the roles (see roles.h). No state.

namespace plait::ps {

// The text that a job's ranks compare, to check that they were given the same options.
std::string describe_options(const JobOptions& options);

// Throws ArgumentError if the staleness, the replicas or `min_workers` do not fit the job.
Policy policy_of(const JobOptions& options, const Roles& roles);

}  // namespace plait::ps
