#pragma once

#include <array>

#include "kernels/compressor.h"
#include "kernels/partials.h"
#include "kernels/reduce.h"

// The tables of kernels, one for each instruction set. They are constant.

namespace plait {

// By ReduceOp. Null where the operation is not defined for the type.
using ReduceRow = std::array<ReduceKernel, kReduceOpCount>;

// Between values and partial results; see Partials.
struct Conversion {
  PrepareKernel prepare;
  FinishKernel finish;
};

struct TypeKernels {
  ReduceRow reductions;
  Conversion conversion = {};  // Null except for the floating types.
  // By Compression. Null except for float32 and float64.
  std::array<CompressionKernels, kCompressionCount> compressions = {};
};
// By DataType.
using Kernels = std::array<TypeKernels, kDataTypeCount>;

extern const Kernels kBaselineKernels;
#if defined(__x86_64__)
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
#endif

const Kernels& kernels_for(Isa isa);

}  // namespace plait
