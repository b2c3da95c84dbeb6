#pragma once

// Lets Plait's ranks find each other through PyTorch's store. No state.

#include <plait/context.h>

#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace plait::adapter {

// A random string, different for each process and call.
std::string unique_id();

// Borrows `store`, which needs only the methods that Gloo needs: set(), get() and wait().
KeyValueStore key_value_store(c10d::Store& store);

}  // namespace plait::adapter
