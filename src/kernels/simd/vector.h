// SIMD vector types as wide as the instruction set that this file is compiled for, with their
// loads, stores and casts. No state.
//
// The headers of this folder are compiled once for each instruction set. All that they define is in
// an unnamed namespace, and they call no library function that is not inlined. Otherwise the linker
// could hand an AVX copy to baseline code; a test checks the objects' symbols for that.

#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define PLAIT_INLINE [[gnu::always_inline]] inline

namespace plait {
namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <typename T, size_t size_bytes>
struct VectorOf {
  using Type [[gnu::vector_size(size_bytes)]] = T;
};
template <typename T, size_t size_bytes = kVectorBytes>
using Vector = VectorOf<T, size_bytes>::Type;

template <typename V>
using LaneOf = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

using Floats = Vector<float>;
using Words = Vector<int32_t>;

template <typename To, typename From>
PLAIT_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

// The lanes as integers of their width.
template <typename V>
PLAIT_INLINE auto bits_of(V lanes) {
  return bits_as<decltype(lanes < V{})>(lanes);
}

template <typename V>
PLAIT_INLINE V splat(LaneOf<V> value) {
  return value - V{};  // Unlike a sum, this keeps the sign of a zero.
}

template <typename V>
PLAIT_INLINE auto is_nan(V lanes) {
  return lanes != lanes;  // NOLINT(misc-redundant-expression)
}

template <typename T>
PLAIT_INLINE T load(const void* base, size_t offset) {
  T value;
  __builtin_memcpy(&value, static_cast<const char*>(base) + offset, sizeof(T));
  return value;
}

template <typename T>
PLAIT_INLINE void store(void* base, size_t offset, T value) {
  __builtin_memcpy(static_cast<char*>(base) + offset, &value, sizeof(T));
}

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// Loads 1, 2, 4, 8 or 16 bytes, at most the size of V, into the first lanes and zeroes the others.
template <typename V>
PLAIT_INLINE V load_partial(const void* base, size_t offset, size_t size_bytes) {
  using Quads = Vector<uint64_t, sizeof(V)>;
  if (size_bytes == 8) return bits_as<V>(Quads{load<uint64_t>(base, offset)});
  if constexpr (sizeof(V) >= 16) {
    if (size_bytes == 16) {
      return bits_as<V>(Quads{load<uint64_t>(base, offset), load<uint64_t>(base, offset + 8)});
    }
  }
  const uint64_t low = size_bytes == 4   ? load<uint32_t>(base, offset)
                       : size_bytes == 2 ? load<uint16_t>(base, offset)
                                         : load<uint8_t>(base, offset);
  return bits_as<V>(Quads{low});
}

template <typename V>
PLAIT_INLINE void store_partial(void* base, size_t offset, size_t size_bytes, V lanes) {
  const auto quads = bits_as<Vector<uint64_t, sizeof(V)>>(lanes);
  const uint64_t low = quads[0];
  if (size_bytes >= 8) {
    store(base, offset, low);
    if constexpr (sizeof(V) >= 16) {
      if (size_bytes == 16) store<uint64_t>(base, offset + 8, quads[1]);
    }
  } else if (size_bytes == 4) {
    store(base, offset, static_cast<uint32_t>(low));
  } else if (size_bytes == 2) {
    store(base, offset, static_cast<uint16_t>(low));
  } else {
    store(base, offset, static_cast<uint8_t>(low));
  }
}

}  // namespace
}  // namespace plait
