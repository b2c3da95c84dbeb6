// Vector kernels that convert floating values to and from the type that they accumulate in, such as
// bfloat16 to float32, keeping the order of the elements. Partials uses them. No state.

#pragma once

#include "kernels/simd/table.h"
#include "kernels/simd/vector.h"

namespace plait {
namespace {

// A format with two parts (see formats.h) decodes its even and its odd elements into separate
// vectors. zip() gives the first or second half of all elements in their order, and unzip() undoes
// that.
template <size_t half, typename V, size_t... lane>
PLAIT_INLINE V zip(V even, V odd, std::index_sequence<lane...> /*lanes*/) {
  constexpr size_t kLanes = sizeof...(lane);
  return __builtin_shufflevector(even, odd, (half * kLanes / 2 + lane / 2 + lane % 2 * kLanes)...);
}

template <size_t part, typename V, size_t... lane>
PLAIT_INLINE V unzip(V low, V high, std::index_sequence<lane...> /*lanes*/) {
  return __builtin_shufflevector(low, high, (2 * lane + part)...);
}

// `Format` is one of formats.h. `reals` is the number of real values in an element: 2 for a complex
// type, and else 1.
template <typename Format, size_t reals>
struct Converter {
  using Stored = Format::Stored;
  using Lanes = Format::Lanes;
  using Lane = LaneOf<Lanes>;
  static constexpr size_t kLanes = sizeof(Lanes) / sizeof(Lane);
  static constexpr size_t kPerVector = kLanes * Format::kParts;
  struct Wide {
    Lanes parts[Format::kParts];
  };

  static void prepare(const void* from, void* to, size_t count, double factor) {
    convert<Stored, Wide>(from, to, count, [factor](Stored stored) __attribute__((always_inline)) {
      const Lanes first = Format::decode(stored, 0) * static_cast<Lane>(factor);
      if constexpr (Format::kParts == 1) {
        return Wide{first};
      } else {
        const Lanes second = Format::decode(stored, 1) * static_cast<Lane>(factor);
        return Wide{zip<0>(first, second, std::make_index_sequence<kLanes>()),
                    zip<1>(first, second, std::make_index_sequence<kLanes>())};
      }
    });
  }

  static void finish(const void* from, void* to, size_t count, int divisor) {
    convert<Wide, Stored>(from, to, count, [divisor](Wide wide) __attribute__((always_inline)) {
      if constexpr (Format::kParts == 2) {
        wide = {unzip<0>(wide.parts[0], wide.parts[1], std::make_index_sequence<kLanes>()),
                unzip<1>(wide.parts[0], wide.parts[1], std::make_index_sequence<kLanes>())};
      }
      if (divisor != 1) {
        for (Lanes& part : wide.parts) part /= static_cast<Lane>(divisor);
      }
      return Format::encode(wide.parts);
    });
  }

  template <typename From, typename To, typename Step>
  PLAIT_INLINE static void convert(const void* from, void* to, size_t count, Step step) {
    const size_t vectors = count * reals / kPerVector;
    for (size_t i = 0; i < vectors; ++i) {
      store<To>(to, i * sizeof(To), step(load<From>(from, i * sizeof(From))));
    }
    const size_t rest = count * reals % kPerVector;
    if (rest == 0) return;
    From last{};
    __builtin_memcpy(&last, static_cast<const char*>(from) + vectors * sizeof(From),
                     rest * sizeof(From) / kPerVector);
    const To result = step(last);
    __builtin_memcpy(static_cast<char*>(to) + vectors * sizeof(To), &result,
                     rest * sizeof(To) / kPerVector);
  }
};

template <typename Format, size_t reals = 1>
constexpr Conversion kConversion = {Converter<Format, reals>::prepare,
                                    Converter<Format, reals>::finish};

}  // namespace
}  // namespace plait
