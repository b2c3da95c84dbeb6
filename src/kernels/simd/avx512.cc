// The constant table of all reduction and conversion kernels, compiled with AVX-512. No mutable
// state.

#include "kernels/simd/make_table.h"

constinit const plait::Kernels plait::kAvx512Kernels = make_table();
