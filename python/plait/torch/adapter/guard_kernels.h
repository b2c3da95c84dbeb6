#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

namespace plait::adapter {

// Has every c10d operator pass through the current GuardSession, if there is one. Call it once.
// Returns the operators on process groups that the guard does not know, and so does not watch.
std::vector<std::string> install_guard_kernels();

// The calling thread's calls between these two are a batch, whose one Work is `work`. The result
// replaces that Work, unless it is null.
void begin_batch();
c10::intrusive_ptr<c10d::Work> end_batch(c10d::Work* work);

// Hides the calling thread's calls from the guard, while a backend only simulates them.
void suspend_guard(bool suspend);

}  // namespace plait::adapter
