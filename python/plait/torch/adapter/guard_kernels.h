#pragma once

#include <string>
#include <vector>

namespace plait::adapter {

// Has every c10d operator pass through the current GuardSession, if there is one. Call it once.
// Returns the operators on process groups that the guard does not know, and so does not watch.
std::vector<std::string> install_guard_kernels();

}  // namespace plait::adapter
