#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plait/export.h"

namespace plait {

// What this build of Plait uses on this machine. For people to read; `plait doctor` prints it.
struct Features {
  // Of the kernels: "baseline", "avx2" or "avx512".
  std::string instruction_set;
  // The optional libraries that the build found, each a name and a version: "UCX 1.18.0".
  std::vector<std::string> libraries;
};

// Throws ArgumentError if a PLAIT_ variable is malformed.
PLAIT_API Features features();

namespace detail {

// The tightest cgroup limit on this process's CPU time, in cores. Nothing if there is none or it
// cannot be read. For `plait run` and `plait doctor`.
PLAIT_API std::optional<double> cpu_quota_cores();

}  // namespace detail

}  // namespace plait
