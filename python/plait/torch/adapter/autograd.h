#pragma once

#include <ATen/core/Tensor.h>

namespace plait::adapter {

// What autograd learns of a call's outputs. Each call tells it what the same call tells it on Gloo:
// telling less would give wrong gradients, and telling more would fail programs that work there.
enum class Autograd {
  unaware,
  // A backward pass that needs the old values raises its error about an in-place change.
  modified,
  // As well, no gradient flows from the new values to whatever made the old ones.
  replaced,
};

void tell_autograd(Autograd change, at::TensorList outputs);

}  // namespace plait::adapter
