#pragma once

// What the guard needs because of how Gloo fails.

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace plait::adapter {

// Gloo ends the process, from its own thread, when it receives more than it expects. This installs
// a terminate handler that keeps the rank alive until the others have its side of the mismatch.
// Call it once.
void explain_before_terminating();

// Gloo's abort() does nothing. But a wait that times out closes all connections of its context,
// which fails the calls on them. There is a context for each network interface, chosen by the tag.
void close_gloo_connections(c10d::Backend& backend);

}  // namespace plait::adapter
