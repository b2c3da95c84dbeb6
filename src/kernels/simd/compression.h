// Vector kernels for the lossy compressions; see Compressor. No state.
//
// A block's codes are packed into 32-bit words. With w words in a block, word j holds the codes of
// the elements j, j + w, j + 2w and so on, from its lowest bits up. So nothing moves between lanes,
// and the layout is the same for every vector width.

#pragma once

#include <array>

#include "kernels/compressor.h"
#include "kernels/simd/formats.h"
#include "kernels/simd/vector.h"

namespace plait {
namespace {

constexpr size_t kFloatLanes = kVectorBytes / sizeof(float);
constexpr size_t kBlockVectors = kCompressedBlockCount / kFloatLanes;
using FloatBlock = Floats[kBlockVectors];
using UnsignedWords = Vector<uint32_t>;

PLAIT_INLINE Words is_finite(Floats values) {
  return (bits_of(values) & INT32_MAX) < kFloatInfinity;
}

PLAIT_INLINE bool all_set(Words mask) {
  int32_t all = -1;
  for (size_t lane = 0; lane < kFloatLanes; ++lane) all &= mask[lane];
  return all != 0;
}

// A code says how the values of one block become integers of kBits bits, and back. It is made from
// the block or from the header that write() has left before the block's words.
struct BFloat16Code {
  static constexpr size_t kBits = 16;
  static constexpr size_t kHeaderBytes = 0;

  PLAIT_INLINE static BFloat16Code fit(const FloatBlock& /*block*/) { return {}; }
  PLAIT_INLINE static BFloat16Code read(const void* /*header*/) { return {}; }
  PLAIT_INLINE static void write(void* /*header*/) {}

  // Rounds to nearest even, but never from a finite value up to infinity.
  PLAIT_INLINE static Words encode(Floats values) {
    constexpr int32_t kLargest = 0x7f7f;
    const Words magnitude = magnitude_bits(values);
    Words code = (magnitude + 0x7fff + (magnitude >> 16 & 1)) >> 16;
    code = (is_finite(values) & (code > kLargest)) ? splat<Words>(kLargest) : code;
    return is_nan(values) ? splat<Words>(0x7fc0) : code | (bits_of(values) >> 31 & ~0x7fff);
  }
  PLAIT_INLINE static Floats decode(Words code) {
    return bits_as<Floats>(bits_as<UnsignedWords>(code) << 16);
  }
};

// Multiples of a scale, which gives the block's largest finite magnitude the code kLargest.
struct Int8Code {
  static constexpr size_t kBits = 8;
  static constexpr size_t kHeaderBytes = sizeof(float);
  static constexpr int32_t kLargest = 126;
  static constexpr int32_t kInfinity = 127;  // With either sign.
  static constexpr int32_t kNan = -128;

  PLAIT_INLINE static Int8Code fit(const FloatBlock& block) {
    Words lanes{};  // The bits of magnitudes order as the magnitudes do.
    for (const Floats values : block) {
      const Words magnitude = bits_of(values) & INT32_MAX & is_finite(values);
      lanes = magnitude > lanes ? magnitude : lanes;
    }
    int32_t largest = 0;
    for (size_t lane = 0; lane < kFloatLanes; ++lane) {
      if (lanes[lane] > largest) largest = lanes[lane];
    }
    const float scale = bits_as<float>(largest) / kLargest;
    if (scale == 0) return {__FLT_DENORM_MIN__};
    const bool overflows = scale * kLargest > __FLT_MAX__;
    return {overflows ? bits_as<float>(bits_as<int32_t>(scale) - 1) : scale};
  }
  PLAIT_INLINE static Int8Code read(const void* header) { return {load<float>(header, 0)}; }
  PLAIT_INLINE void write(void* header) const { store(header, 0, scale); }

  PLAIT_INLINE Words encode(Floats values) const {
    // Adding this rounds to an integer, and leaves that in the low bits.
    constexpr float kRounder = 3 << 22;
    const Words finite = is_finite(values);
    const auto ratios = bits_as<Floats>(bits_of(values) & finite) / scale;
    Words code = bits_of(ratios + kRounder) - bits_as<int32_t>(kRounder);
    // A subnormal scale is too coarse to keep the ratios within range.
    code = code > kLargest ? splat<Words>(kLargest) : code;
    code = code < -kLargest ? splat<Words>(-kLargest) : code;
    const Words infinite = values < 0 ? splat<Words>(-kInfinity) : splat<Words>(kInfinity);
    return finite ? code : is_nan(values) ? splat<Words>(kNan) : infinite;
  }
  PLAIT_INLINE Floats decode(Words code) const {
    const Words is_number = (code >= -kLargest) & (code <= kLargest);
    const Floats factor = is_number ? splat<Floats>(scale) : splat<Floats>(__builtin_inff());
    const Floats values = __builtin_convertvector(code, Floats) * factor;
    return code == kNan ? splat<Floats>(__builtin_nanf("")) : values;
  }

  float scale;
};

// `T` is the type of the uncompressed elements: float or double.
template <typename Code, typename T>
struct BlockCodec {
  using Elements = Vector<T, kFloatLanes * sizeof(T)>;
  static constexpr size_t kCodesPerWord = 32 / Code::kBits;
  static constexpr size_t kWordVectors = kBlockVectors / kCodesPerWord;
  static constexpr size_t kBlockBytes = Code::kHeaderBytes + kWordVectors * kVectorBytes;

  static bool compress(const void* from, float* residual, void* to, size_t count) {
    bool finite = true;
    const auto* values = static_cast<const char*>(from);
    auto* block = static_cast<char*>(to);
    for (; count >= kCompressedBlockCount; count -= kCompressedBlockCount) {
      finite &= compress_block(values, residual, block);
      values += kCompressedBlockCount * sizeof(T);
      block += kBlockBytes;
      if (residual != nullptr) residual += kCompressedBlockCount;
    }
    if (count == 0) return finite;
    T last[kCompressedBlockCount] = {};
    float last_residual[kCompressedBlockCount] = {};
    __builtin_memcpy(last, values, count * sizeof(T));
    if (residual == nullptr) return compress_block(last, nullptr, block) && finite;
    __builtin_memcpy(last_residual, residual, count * sizeof(float));
    finite &= compress_block(last, last_residual, block);
    __builtin_memcpy(residual, last_residual, count * sizeof(float));
    return finite;
  }

  template <bool adds>
  static bool decompress(const void* from, void* to, size_t count) {
    bool finite = true;
    const auto* block = static_cast<const char*>(from);
    auto* values = static_cast<char*>(to);
    for (; count >= kCompressedBlockCount; count -= kCompressedBlockCount) {
      finite &= decompress_block<adds>(block, values);
      values += kCompressedBlockCount * sizeof(T);
      block += kBlockBytes;
    }
    if (count == 0) return finite;
    T last[kCompressedBlockCount] = {};
    __builtin_memcpy(last, values, count * sizeof(T));
    finite &= decompress_block<adds>(block, last);
    __builtin_memcpy(values, last, count * sizeof(T));
    return finite;
  }

 private:
  [[gnu::noinline]] static bool compress_block(const void* from, float* residual, void* to) {
    Words finite = ~Words{};
    FloatBlock block;
    for (size_t i = 0; i < kBlockVectors; ++i) {
      Elements elements;
      __builtin_memcpy(&elements, static_cast<const char*>(from) + i * sizeof(elements),
                       sizeof(elements));
      block[i] = __builtin_convertvector(elements, Floats);
      finite &= is_finite(block[i]);
      if (residual == nullptr) continue;
      const Floats sums = block[i] + load<Floats>(residual, i * kVectorBytes);
      block[i] = is_finite(sums) ? sums : block[i];
    }
    const Code code = Code::fit(block);
    code.write(to);
    for (size_t i = 0; i < kWordVectors; ++i) {
      UnsignedWords words{};
#pragma GCC unroll 4
      for (size_t part = 0; part < kCodesPerWord; ++part) {
        const size_t index = part * kWordVectors + i;
        const Words codes = code.encode(block[index]);
        words |= (bits_as<UnsignedWords>(codes) & ((1U << Code::kBits) - 1)) << part * Code::kBits;
        if (residual == nullptr) continue;
        const Floats lost = block[index] - code.decode(codes);
        store(residual, index * kVectorBytes, bits_of(lost) & is_finite(lost));
      }
      store(to, Code::kHeaderBytes + i * kVectorBytes, words);
    }
    return all_set(finite);
  }

  template <bool adds>
  [[gnu::noinline]] static bool decompress_block(const void* from, void* to) {
    Words finite = ~Words{};
    const Code code = Code::read(from);
    for (size_t i = 0; i < kWordVectors; ++i) {
      const auto words = load<UnsignedWords>(from, Code::kHeaderBytes + i * kVectorBytes);
#pragma GCC unroll 4
      for (size_t part = 0; part < kCodesPerWord; ++part) {
        const auto highest = bits_as<Words>(words << (32 - (part + 1) * Code::kBits));
        const Floats decoded = code.decode(highest >> (32 - Code::kBits));
        finite &= is_finite(decoded);
        Elements elements = __builtin_convertvector(decoded, Elements);
        char* const target = static_cast<char*>(to) + (part * kWordVectors + i) * sizeof(elements);
        if constexpr (adds) {
          Elements before;
          __builtin_memcpy(&before, target, sizeof(before));
          elements += before;
          const auto nan = elements != elements;  // NOLINT(misc-redundant-expression)
          elements = nan ? static_cast<T>(__builtin_nanf("")) - Elements{} : elements;
        }
        __builtin_memcpy(target, &elements, sizeof(elements));
      }
    }
    return all_set(finite);
  }
};

template <typename Code, typename T>
constexpr CompressionKernels kCompression = {BlockCodec<Code, T>::kBlockBytes,
                                             BlockCodec<Code, T>::compress,
                                             BlockCodec<Code, T>::template decompress<false>,
                                             BlockCodec<Code, T>::template decompress<true>};

// By Compression.
template <typename T>
constexpr std::array<CompressionKernels, kCompressionCount> kCompressions = {
    CompressionKernels{}, kCompression<BFloat16Code, T>, kCompression<Int8Code, T>};

}  // namespace
}  // namespace plait
