#pragma once

// Finds tensors that share memory. Gloo accepts those in many places where Plait's core does not,
// so the adapter replaces them with copies. No state.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace plait::adapter {

// Calls `visit(i, j)` with i < j for the pairs of CPU tensors that may share an element. It skips
// tensors that Plait cannot take. Columns of one matrix, and the like, are known to share none.
void for_each_overlap(at::TensorList tensors, c10::function_ref<void(size_t, size_t)> visit);

// Whether a dimension repeats its elements, as after expand().
bool is_expanded(const at::Tensor& tensor);

// Copies contiguous `values` into `target`. If `target` is expanded, the values for each of its
// elements must have the same bits; otherwise this throws and writes nothing.
void write_back(const at::Tensor& target, const at::Tensor& values);

}  // namespace plait::adapter
