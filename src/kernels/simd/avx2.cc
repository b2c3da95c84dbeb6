// The constant table of all reduction and conversion kernels, compiled with AVX2 and F16C. No
// mutable state.

#include "kernels/simd/make_table.h"

constinit const plait::Kernels plait::kAvx2Kernels = make_table();
