#pragma once

#include <ATen/core/Tensor.h>

namespace plait::adapter {

// What autograd is told about a call's outputs. Each call reports what it would report on Gloo:
// less would give wrong gradients, and more would break programs that work there. No state.
enum class Autograd {
  unaware,
  // A backward pass that needs the old values raises its error about an in-place change.
  modified,
  // In addition, no gradient flows from the new values to whatever made the old ones.
  replaced,
};

void tell_autograd(Autograd change, at::TensorList outputs);

}  // namespace plait::adapter
