#pragma once

#include "cluster/process.h"

namespace plait {

// Fills in what the system knows of the calling process: its pid, host, cores and quota.
void describe_this_process(Process& process);

}  // namespace plait
