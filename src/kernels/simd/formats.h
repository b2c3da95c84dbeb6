// The number formats of the reduction kernels. No state. A format says how stored elements become
// SIMD lanes to compute with, and back:
//
//   Stored                 the vector that is loaded and stored
//   Lanes, kParts          the vector to compute with, and how many of them (parts) a Stored holds
//   decode(stored, part)   one part of a Stored
//   encode(parts)          a Stored from all its parts, rounded. Every NaN gets the same bits, as
//                          a NaN's bits depend on the processor and on the order of the operands

#pragma once

#include "kernels/simd/vector.h"

namespace plait {
namespace {

template <typename V>
PLAIT_INLINE V with_one_nan(V lanes) {
  return is_nan(lanes) ? splat<V>(__builtin_nanf("")) : lanes;
}

template <typename T>
struct Native {
  using Stored = Vector<T>;
  using Lanes = Vector<T>;
  static constexpr size_t kParts = 1;

  PLAIT_INLINE static Lanes decode(Stored stored, size_t /*part*/) { return stored; }
  PLAIT_INLINE static Stored encode(const Lanes* parts) {
    if constexpr (std::is_floating_point_v<T>) return with_one_nan(parts[0]);
    return parts[0];
  }
};

struct Bool : Native<int8_t> {
  PLAIT_INLINE static Lanes decode(Stored stored, size_t /*part*/) { return (stored != 0) & 1; }
};

// A bfloat16 is the high half of a float32. So the even elements widen by a shift and the odd ones
// by a mask, and nothing moves between lanes.
struct BFloat16 {
  using Stored = Vector<uint32_t>;
  using Lanes = Floats;
  using Halves = Vector<uint16_t>;
  static constexpr size_t kParts = 2;

  PLAIT_INLINE static Lanes decode(Stored stored, size_t part) {
    return bits_as<Lanes>(part == 0 ? stored << 16 : stored & 0xffff0000);
  }

  // Rounds in 16-bit lanes, which treats both parts at once.
  PLAIT_INLINE static Stored encode(const Lanes* parts) {
    const auto even = bits_as<Stored>(parts[0]);
    const auto odd = bits_as<Stored>(parts[1]);
    const Halves kept = interleave(even >> 16, odd);
    const Halves dropped = interleave(even, odd << 16);
    // Round to nearest even. The top bit of `dropped` says to round up. Where `kept` is even,
    // subtracting 1 clears that bit for an exact tie.
    const Halves rounded = kept + (subtract_to_zero(dropped, ~kept & 1) >> 15);
    // A NaN here is either an unchanged input or a quiet NaN, so its high 16 bits are a NaN too.
    const auto nan = bits_of(kept & 0x7fff) > 0x7f80;
    return bits_as<Stored>(nan ? splat<Halves>(0x7fc0) : rounded);
  }

 private:
  // The low half of each lane of `low` and the high half of each lane of `high`.
  PLAIT_INLINE static Halves interleave(Stored low, Stored high) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return bits_as<Halves>(_mm256_blend_epi16(bits_as<__m256i>(low), bits_as<__m256i>(high), 0xaa));
#else
    return bits_as<Halves>((low & 0xffff) | (high & 0xffff0000));
#endif
  }

  PLAIT_INLINE static Halves subtract_to_zero(Halves a, Halves b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return bits_as<Halves>(_mm256_subs_epu16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
#else
    return (a > b ? a : b) - b;
#endif
  }
};

constexpr int kFloatMantissaBits = 23;
constexpr int32_t kFloatBias = 127;
constexpr int32_t kFloatInfinity = 0x7f800000;

// The bits without the sign. NaN counts as infinity, which leaves room to round without overflow.
PLAIT_INLINE Words magnitude_bits(Floats value) {
  const Words bits = bits_of(value) & INT32_MAX;
  return bits > kFloatInfinity ? splat<Words>(kFloatInfinity) : bits;
}

// A format whose elements are converted by integer arithmetic, one in each 32-bit lane. The codecs
// stay out of line: these types are rare, and inlined they would take long to compile.
template <typename Element, typename Codec>
struct Converted {
  using Stored = Vector<Element, kVectorBytes / 2>;
  using Lanes = Floats;
  static constexpr size_t kParts = 2 / sizeof(Element);

  // Lanes hold 16 stored bits: one element, or an even and an odd one.
  PLAIT_INLINE static Lanes decode(Stored stored, size_t part) {
    const auto words = __builtin_convertvector(bits_as<Halves>(stored), Words);
    return Codec::to_float(kParts == 1 ? words : part == 0 ? words & 0xff : words >> 8);
  }
  PLAIT_INLINE static Stored encode(const Lanes* parts) {
    Words words = Codec::from_float(parts[0]);
    if constexpr (kParts == 2) words |= Codec::from_float(parts[1]) << 8;
    return bits_as<Stored>(__builtin_convertvector(words, Halves));
  }

 private:
  using Halves = Vector<uint16_t, kVectorBytes / 2>;
};

// What a value becomes that is too large for its format.
enum class Overflow : uint8_t {
  infinity,  // As in IEEE 754.
  saturate,  // No infinity; the largest magnitude is NaN.
  nan,       // No infinity; the code of -0 is NaN.
};

// Floats with a sign, subnormals and fewer than 8 bits of exponent.
template <int total_bits, int mantissa_bits, int bias, Overflow overflow, int32_t nan_code>
struct SmallFloatCodec {
  static constexpr int32_t kSign = 1 << (total_bits - 1);
  static constexpr int32_t kFirstNormal = 1 << mantissa_bits;
  static constexpr int32_t kInfinity = kSign - kFirstNormal;
  static constexpr int kDroppedBits = kFloatMantissaBits - mantissa_bits;
  static constexpr int32_t kRebias = (kFloatBias - bias) << kFloatMantissaBits;
  static constexpr float kSmallest = 1.0F / (1 << (bias + mantissa_bits - 1));

  [[gnu::noinline]] static Floats to_float(Words code) {
    const Words magnitude = code & (kSign - 1);
    const Words subnormal = bits_of(__builtin_convertvector(magnitude, Floats) * kSmallest);
    Words bits = magnitude < kFirstNormal ? subnormal : (magnitude << kDroppedBits) + kRebias;
    Words nan = (overflow == Overflow::nan ? code : magnitude) == nan_code;
    if constexpr (overflow == Overflow::infinity) {
      bits = magnitude == kInfinity ? splat<Words>(kFloatInfinity) : bits;
      nan = magnitude > kInfinity;
    }
    return bits_as<Floats>(bits | ((code >= kSign) & INT32_MIN) | nan);
  }

  [[gnu::noinline]] static Words from_float(Floats value) {
    const Words bits = magnitude_bits(value);
    // This float's last place is the format's smallest subnormal, so adding it makes the processor
    // round to a subnormal.
    const auto rounder = splat<Floats>(kSmallest * (1 << kFloatMantissaBits));
    const Words subnormal = bits_of(bits_as<Floats>(bits) + rounder) - bits_of(rounder);
    const Words below_half = ((bits >> kDroppedBits) & 1) + ((1 << (kDroppedBits - 1)) - 1);
    const Words normal = (bits - kRebias + below_half) >> kDroppedBits;
    Words magnitude = bits < kRebias + (1 << kFloatMantissaBits) ? subnormal : normal;
    Words sign = (bits_of(value) < 0) & kSign;
    Words nan = is_nan(value);
    if constexpr (overflow == Overflow::nan) {
      nan |= magnitude >= kSign;
      sign &= magnitude != 0;
    } else {
      constexpr int32_t kLargest = overflow == Overflow::infinity ? kInfinity : kSign - 2;
      magnitude = magnitude > kLargest ? splat<Words>(kLargest) : magnitude;
    }
    return nan ? splat<Words>(nan_code) : magnitude | sign;
  }
};

// Only a float32's exponent: no sign and no zero. Ties round up, and 255 is NaN.
struct ExponentCodec {
  static constexpr int32_t kHalf = 1 << (kFloatMantissaBits - 1);  // As a float, 2^-127.

  [[gnu::noinline]] static Floats to_float(Words code) {
    return bits_as<Floats>((code << kFloatMantissaBits) | (((code == 0) | (code == 255)) & kHalf));
  }

  [[gnu::noinline]] static Words from_float(Floats value) {
    const Words bits = magnitude_bits(value);
    return ((bits + kHalf) >> kFloatMantissaBits) & (bits >= kHalf + kHalf / 2);
  }
};

using Float8E4M3 = Converted<uint8_t, SmallFloatCodec<8, 3, 7, Overflow::saturate, 0x7f>>;
using Float8E4M3Uz = Converted<uint8_t, SmallFloatCodec<8, 3, 8, Overflow::nan, 0x80>>;
using Float8E5M2 = Converted<uint8_t, SmallFloatCodec<8, 2, 15, Overflow::infinity, 0x7f>>;
using Float8E5M2Uz = Converted<uint8_t, SmallFloatCodec<8, 2, 16, Overflow::nan, 0x80>>;
using Float8E8M0 = Converted<uint8_t, ExponentCodec>;

#if defined(__AVX2__)
struct Float16 {
  using Stored = Vector<uint16_t, kVectorBytes / 2>;
  using Lanes = Floats;
  static constexpr size_t kParts = 1;

  PLAIT_INLINE static Lanes decode(Stored stored, size_t /*part*/) {
#if defined(__AVX512F__)
    // The forms without a mask draw a false warning from GCC 12.
    return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(stored));
#else
    return _mm256_cvtph_ps(bits_as<__m128i>(stored));
#endif
  }
  PLAIT_INLINE static Stored encode(const Lanes* parts) {
    const Lanes lanes = with_one_nan(parts[0]);
#if defined(__AVX512F__)
    return bits_as<Stored>(_mm512_maskz_cvtps_ph(0xffff, lanes, _MM_FROUND_TO_NEAREST_INT));
#else
    return bits_as<Stored>(_mm256_cvtps_ph(lanes, _MM_FROUND_TO_NEAREST_INT));
#endif
  }
};
#else
using Float16 = Converted<uint16_t, SmallFloatCodec<16, 10, 15, Overflow::infinity, 0x7e00>>;
#endif

}  // namespace
}  // namespace plait
