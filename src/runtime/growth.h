#pragma once

#include <vector>

#include "runtime/group_handle.h"

// The members' side of growing a job, for the layers that admit newcomers of their own kind.

namespace plait {

// Group::grow(), whose newcomers are told their `purpose`.
Group grow(const Group& group, const GroupOptions& options, JoinPurpose purpose);

// The addresses that this member prefers in a grown job. Newcomers have `reached` the job at those.
std::vector<Ip> preferred_ips(const Roster& roster, const std::vector<Ip>& reached);

}  // namespace plait
