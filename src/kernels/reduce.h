#pragma once

#include <cstddef>
#include <span>

#include "kernels/isa.h"
#include "plait/types.h"

// The element-wise reduction kernels, by data type, operation and instruction set. They have no
// state, so any thread may call them.

namespace plait {

// At least one input and one output, of `count` elements each and at any alignment. An output may
// be exactly one of the inputs, but must not overlap one in any other way.
struct ReduceArgs {
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  size_t count;
  const double* factors = nullptr;  // One for each input; read by premul_sum only.
};

// Combines the inputs in their order and writes the result to every output. The result's bits do
// not depend on the instruction set, the count, the alignment or an element's position. Call it
// while a StandardFloatMode (standard_float_mode.h) lives.
//
// - Types narrower than float32 accumulate in float32 and round once, as PyTorch converts.
// - All NaN results of a type have the same bits. min and max propagate NaN, and order -0 below +0.
// - Integer sums and products wrap; avg is exact and rounds toward zero.
// - For bool any non-zero byte is true; sum and max are or, product and min are and.
using ReduceKernel = void (*)(const ReduceArgs&);

// Null where `op` means nothing for `type`. The kernel may be called only if supported(isa).
ReduceKernel find_reduce_kernel(DataType type, ReduceOp op, Isa isa);

}  // namespace plait
