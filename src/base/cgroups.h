#pragma once

#include <string>
#include <string_view>
#include <vector>

// Finds the control groups whose limits apply to a process. No state.

namespace plait {

struct Cgroup {
  enum class Version { v1, v2 };

  bool operator==(const Cgroup&) const = default;

  Version version;
  std::string folder;
};

// The cgroups of `process` that may have `controller`, such as "cpu", and their ancestors.
// `process` is a pid or "self". Empty if they cannot be read. `root` is put before /proc and the
// mount points, for tests.
std::vector<Cgroup> cgroups_of(const std::string& process, std::string_view controller,
                               const std::string& root);

}  // namespace plait
