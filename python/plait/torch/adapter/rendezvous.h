#pragma once

#include <plait/context.h>

#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace plait::adapter {

// A text that no other process or call has.
std::string unique_text();

// PyTorch's store as Plait's ranks meet through it. Borrows `store`, which needs only what Gloo
// needs: set(), get() and wait().
KeyValueStore meeting_place(c10d::Store& store);

}  // namespace plait::adapter
