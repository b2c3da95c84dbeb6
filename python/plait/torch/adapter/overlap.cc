// Decides from addresses and strides whether tensors may share elements, and writes results back
// into expanded tensors. No state.

#include "overlap.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>

#include "tensors.h"

namespace plait::adapter {
namespace {

bool repeats_along(const at::Tensor& tensor, int64_t dim) {
  return tensor.stride(dim) == 0 && tensor.size(dim) > 1;
}

// How many bytes the tensor covers from its first element, with addresses taken modulo `period`.
size_t span_modulo(const at::Tensor& tensor, size_t period) {
  size_t span = tensor.itemsize();
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    const size_t stride = tensor.stride(d) * tensor.itemsize();
    if (stride % period != 0) span += (tensor.size(d) - 1) * stride;
  }
  return span;
}

// Whether `second`, which starts `distance` bytes after `first`, lies wholly in the gaps of
// `first`.
bool interleave(const at::Tensor& first, const at::Tensor& second, size_t distance) {
  return std::ranges::any_of(first.strides(), [&](int64_t stride) {
    const size_t period = stride * first.itemsize();
    return period != 0 && distance % period >= span_modulo(first, period) &&
           distance % period + span_modulo(second, period) <= period;
  });
}

}  // namespace

void for_each_overlap(at::TensorList tensors, c10::function_ref<void(size_t, size_t)> visit) {
  if (tensors.size() < 2) return;
  struct Entry {
    Extent extent;
    size_t index;
  };
  c10::SmallVector<Entry, 8> entries;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (why_unsupported(tensor).empty() && tensor.is_cpu()) entries.push_back({Extent(tensor), i});
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) { return entry.extent.begin; });
  for (const Entry* a = entries.begin(); a != entries.end(); ++a) {
    for (const Entry* b = a + 1; b != entries.end() && b->extent.begin < a->extent.end; ++b) {
      if (interleave(tensors[a->index], tensors[b->index], b->extent.begin - a->extent.begin)) {
        continue;
      }
      visit(std::min(a->index, b->index), std::max(a->index, b->index));
    }
  }
}

bool is_expanded(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (repeats_along(tensor, d)) return true;
  }
  return false;
}

void write_back(const at::Tensor& target, const at::Tensor& values) {
  at::Tensor to = target;
  at::Tensor from = values;
  if (is_expanded(target)) {
    for (int64_t d = 0; d < target.dim(); ++d) {
      if (!repeats_along(target, d)) continue;
      to = to.narrow(d, 0, 1);
      from = from.narrow(d, 0, 1);
    }
    const at::Tensor kept = from.expand_as(values).contiguous();
    TORCH_CHECK(std::memcmp(kept.const_data_ptr(), values.const_data_ptr(), values.nbytes()) == 0,
                "plait: an output overlaps itself, and got different values for one element; ",
                "pass a tensor that is not expanded");
  }
  to.copy_(from);
}

}  // namespace plait::adapter
