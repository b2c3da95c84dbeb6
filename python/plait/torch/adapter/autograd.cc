// Tells autograd that a collective has overwritten tensors, by bumping their version counters or
// cutting their history. No state.

#include "autograd.h"

#include <c10/core/GradMode.h>

namespace plait::adapter {
namespace {

// Records an in-place overwrite, so that no gradient reaches the old values. Returns false for a
// leaf, and for a view that autograd does not allow to be changed.
bool cut_history(const at::Tensor& tensor) {
  try {
    if (tensor.is_leaf()) return false;
    tensor.copy_(tensor.detach());  // Touches no memory, since both sides are the same elements.
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

void tell_autograd(Autograd change, at::TensorList outputs) {
  if (change == Autograd::unaware) return;
  const bool cuts = change == Autograd::replaced && c10::GradMode::is_enabled();
  for (const at::Tensor& tensor : outputs) {
    if (!tensor.defined() || tensor.is_inference()) continue;
    if (cuts && tensor.requires_grad() && cut_history(tensor)) continue;
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace plait::adapter
