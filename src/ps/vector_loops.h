#pragma once

#include <bit>
#include <cstdint>

// What row_kernels.cc and collection/bag_kernels.cc share. The compiler vectorises their loops:
// each loop is inlined into one function for each instruction set. No state.

#define PLAIT_LOOP [[gnu::always_inline]] inline

#if defined(__x86_64__)
#define PLAIT_TARGET_AVX2 [[gnu::target("avx2")]]
#define PLAIT_TARGET_AVX512 [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]]
#endif

namespace plait::ps {

// Finds infinities and NaNs without a branch, so that the loop around it still vectorises. Adding 1
// to the exponent carries into the sign bit only for those values.
class FiniteCheck {
 public:
  PLAIT_LOOP void add(float value) {
    carries_ |= (std::bit_cast<uint32_t>(value) & 0x7f800000U) + 0x00800000U;
  }
  PLAIT_LOOP void add(FiniteCheck other) { carries_ |= other.carries_; }
  PLAIT_LOOP bool all_finite() const { return carries_ >> 31 == 0; }

 private:
  uint32_t carries_ = 0;
};

}  // namespace plait::ps
