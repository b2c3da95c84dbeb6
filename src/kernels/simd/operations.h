// The arithmetic of each ReduceOp, on vectors. No state. For inputs x0 to xn an operation computes
// finish(combine(...combine(weigh(x0), weigh(x1))..., weigh(xn))).

#pragma once

#include "kernels/simd/vector.h"

namespace plait {
namespace {

// The defaults: no weights, and no final step.
struct Operation {
  PLAIT_INLINE static auto weigh(auto lanes, const double* /*factors*/, size_t /*input*/) {
    return lanes;
  }
  PLAIT_INLINE static auto finish(auto lanes, size_t /*input_count*/) { return lanes; }
};

struct Sum : Operation {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a + b; }
};

struct Average : Sum {
  template <typename V>
  PLAIT_INLINE static V finish(V lanes, size_t input_count) {
    return lanes / static_cast<LaneOf<V>>(static_cast<int32_t>(input_count));
  }
};

struct WeightedSum : Sum {
  template <typename V>
  PLAIT_INLINE static V weigh(V lanes, const double* factors, size_t input) {
    return lanes * static_cast<LaneOf<V>>(factors[input]);
  }
};

struct Product : Operation {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a * b; }
};

// Even lanes are real parts and odd lanes imaginary ones.
struct ComplexProduct : Operation {
  template <typename V>
  PLAIT_INLINE static V combine(V a, V b) {
    return multiply(a, b, std::make_index_sequence<sizeof(V) / sizeof(LaneOf<V>)>());
  }

 private:
  template <typename V, size_t... lane>
  PLAIT_INLINE static V multiply(V a, V b, std::index_sequence<lane...> /*lanes*/) {
    const V real = __builtin_shufflevector(a, a, (lane - lane % 2)...);
    const V imaginary = __builtin_shufflevector(a, a, (lane | 1)...);
    const V b_times_i = __builtin_shufflevector(b, b, (lane ^ 1)...) * V{(lane % 2 ? 1 : -1)...};
    return real * b + imaginary * b_times_i;
  }
};

struct Min : Operation {
  template <typename V>
  PLAIT_INLINE static V combine(V a, V b) {
    const V least = a < b ? a : b;
    if constexpr (std::is_floating_point_v<LaneOf<V>>) {
      // Comparing in the other order gives another result only for a NaN or for zeros of both
      // signs. The bitwise or of the two results keeps the NaN or the -0.
      return bits_as<V>(bits_of(least) | bits_of(b < a ? b : a));
    }
    return least;
  }
};

struct Max : Operation {
  template <typename V>
  PLAIT_INLINE static V combine(V a, V b) {
    if constexpr (std::is_floating_point_v<LaneOf<V>>) return -Min::combine(-a, -b);
    return a > b ? a : b;
  }
};

struct And : Operation {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a & b; }
};

struct Or : Operation {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a | b; }
};

struct Xor : Operation {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a ^ b; }
};

}  // namespace
}  // namespace plait
