#pragma once

#include <vector>

#include "cluster/topology.h"
#include "plait/ps.h"

namespace plait::ps {

// Which members of a group are servers and which are workers, in ascending order. Every rank
// computes the same lists from the job's options. Immutable after construction.
struct Roles {
  // Throws ArgumentError if the options do not fit the group of `topology`.
  Roles(const JobOptions& options, const Topology& topology);
  Roles() = default;

  std::vector<Rank> servers;
  std::vector<Rank> workers;
  int hosts = 0;
};

}  // namespace plait::ps
