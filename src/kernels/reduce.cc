// Looks up a reduction kernel in the constant table of an instruction set. No mutable state.

#include "kernels/reduce.h"

#include "kernels/simd/table.h"

namespace plait {

const Kernels& kernels_for([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::avx512) return kAvx512Kernels;
  if (isa == Isa::avx2) return kAvx2Kernels;
#endif
  return kBaselineKernels;
}

ReduceKernel find_reduce_kernel(DataType type, ReduceOp op, Isa isa) {
  const auto row = static_cast<size_t>(type);
  const auto column = static_cast<size_t>(op);
  if (row >= kDataTypeCount || column >= kReduceOpCount) return nullptr;
  return kernels_for(isa)[row].reductions[column];
}

}  // namespace plait
