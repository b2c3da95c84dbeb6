#pragma once

#include <chrono>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "plait/export.h"

namespace plait {

// A process's position, from 0: in a group or in the world, as each function says.
using Rank = int;

using Seconds = std::chrono::duration<double>;

// Named as in PyTorch. The values travel between ranks: append, never reorder.
enum class DataType : uint8_t {
  bool_,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  complex32,
  complex64,
  complex128,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  // Bits that Plait moves but cannot reduce, such as packed and quantised types.
  bits8,
  bits16,
  bits32,
};
inline constexpr size_t kDataTypeCount = static_cast<size_t>(DataType::bits32) + 1;

enum class ReduceOp : uint8_t {
  sum,
  avg,  // Integers round toward zero.
  product,
  min,  // min and max propagate NaN.
  max,
  band,
  bor,
  bxor,
  premul_sum,  // The sum of each rank's values times that rank's factor.
};
inline constexpr size_t kReduceOpCount = static_cast<size_t>(ReduceOp::premul_sum) + 1;

struct Reduction {
  // NOLINTNEXTLINE(google-explicit-constructor): callers write all_reduce(x, ReduceOp::max).
  Reduction(ReduceOp reduce_op = ReduceOp::sum, double premul_factor = 1.0)
      : op(reduce_op), factor(premul_factor) {}

  ReduceOp op;
  double factor;  // Read by premul_sum only. Ranks may differ in it.
};

// How a reduction shrinks, with loss, what it sends between hosts. int8 has a scale for each block
// of 256 elements.
enum class Compression : uint8_t { none, bfloat16, int8 };
inline constexpr size_t kCompressionCount = static_cast<size_t>(Compression::int8) + 1;

PLAIT_API size_t size_bytes(DataType type);

// "float32", "bool", "sum": the spellings that Python and the error messages use.
PLAIT_API std::string_view name(DataType type);
PLAIT_API std::string_view name(ReduceOp op);
PLAIT_API std::string_view name(Compression compression);
PLAIT_API std::optional<DataType> parse_data_type(std::string_view text);
PLAIT_API std::optional<ReduceOp> parse_reduce_op(std::string_view text);
// Knows "bfloat16" and "int8".
PLAIT_API std::optional<Compression> parse_compression(std::string_view text);

template <typename T>
constexpr DataType data_type_of() {
  using Plain = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<Plain, bool>) {
    return DataType::bool_;
  } else if constexpr (std::is_integral_v<Plain>) {
    constexpr bool kSigned = std::is_signed_v<Plain>;
    if (sizeof(T) == 1) return kSigned ? DataType::int8 : DataType::uint8;
    if (sizeof(T) == 2) return kSigned ? DataType::int16 : DataType::uint16;
    if (sizeof(T) == 4) return kSigned ? DataType::int32 : DataType::uint32;
    return kSigned ? DataType::int64 : DataType::uint64;
  } else if constexpr (std::is_same_v<Plain, std::byte>) {
    return DataType::uint8;
  } else if constexpr (std::is_same_v<Plain, float>) {
    return DataType::float32;
  } else if constexpr (std::is_same_v<Plain, double>) {
    return DataType::float64;
  } else if constexpr (std::is_same_v<Plain, std::complex<float>>) {
    return DataType::complex64;
  } else {
    static_assert(std::is_same_v<Plain, std::complex<double>>, "name the DataType yourself");
    return DataType::complex128;
  }
}

}  // namespace plait
