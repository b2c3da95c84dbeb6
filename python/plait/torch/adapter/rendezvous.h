#pragma once

// Lets Plait's ranks find each other through PyTorch's store. No state.

#include <plait/context.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace plait::adapter {

// Borrows `store`, which needs only the methods that Gloo needs: set(), get() and wait().
KeyValueStore key_value_store(c10d::Store& store);

}  // namespace plait::adapter
