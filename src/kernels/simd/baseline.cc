// The constant table of all reduction and conversion kernels, compiled for the instruction set that
// every processor has: SSE2 on x86-64, NEON on Arm. No mutable state.

#include "kernels/simd/make_table.h"

constinit const plait::Kernels plait::kBaselineKernels = make_table();
