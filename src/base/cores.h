#pragma once

#include <optional>
#include <string>
#include <vector>

// How many CPUs this process may use, by its affinity mask and its cgroup quota. No state.

namespace plait {

// The CPUs in the calling thread's affinity mask, ascending. Never empty.
std::vector<int> allowed_cores();

// The tightest cgroup (v1 or v2) CPU limit on this process, in cores. Nothing if there is none or
// it cannot be read. `root` is put before /proc and the mount points, for tests.
std::optional<double> cpu_quota(const std::string& root = "");

// Confines the calling thread to `core`, and says whether the system allowed it.
bool pin_to_core(int core);

}  // namespace plait
