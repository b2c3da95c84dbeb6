// Chooses the kernels for a reduction in stages: values become partial results in a type wide
// enough to accumulate in, those are combined, and the total becomes values again. A Partials is
// immutable.

#include "kernels/partials.h"

#include <array>
#include <cstring>

#include "kernels/simd/table.h"
#include "kernels/standard_float_mode.h"

namespace plait {
namespace {

// The partial result of an integer average. A 64-bit value is summed as two 32-bit halves, so that
// the sums cannot overflow.
template <typename T>
using Total = std::array<int64_t, sizeof(T) == 8 ? 2 : 1>;

template <typename T>
void prepare_integers(const void* from, void* to, size_t count, double /*factor*/) {
  for (size_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, static_cast<const std::byte*>(from) + i * sizeof(T), sizeof(T));
    Total<T> total{};
    if constexpr (sizeof(T) == 8) {
      total = {static_cast<uint32_t>(value), static_cast<int64_t>(value >> 32)};
    } else {
      total = {value};
    }
    std::memcpy(static_cast<std::byte*>(to) + i * sizeof(total), &total, sizeof(total));
  }
}

template <typename T>
void finish_integers(const void* from, void* to, size_t count, int divisor) {
  for (size_t i = 0; i < count; ++i) {
    Total<T> total;
    std::memcpy(&total, static_cast<const std::byte*>(from) + i * sizeof(total), sizeof(total));
    T value;
    if constexpr (sizeof(T) == 8) {
      value = static_cast<T>((total[1] * (__int128_t{1} << 32) + total[0]) / divisor);
    } else {
      value = static_cast<T>(total[0] / divisor);
    }
    std::memcpy(static_cast<std::byte*>(to) + i * sizeof(T), &value, sizeof(T));
  }
}

template <typename T>
constexpr Conversion kIntegers = {prepare_integers<T>, finish_integers<T>};

// In the order of DataType, from int8 to uint64.
constexpr std::array kIntegerAverages = {
    kIntegers<int8_t>,  kIntegers<uint8_t>,  kIntegers<int16_t>, kIntegers<uint16_t>,
    kIntegers<int32_t>, kIntegers<uint32_t>, kIntegers<int64_t>, kIntegers<uint64_t>};

DataType accumulated_as(DataType type) {
  if (type == DataType::complex32) return DataType::complex64;
  return size_bytes(type) < sizeof(float) ? DataType::float32 : type;
}

void move_bytes(const std::byte* from, std::byte* to, size_t size) {
  if (size != 0 && from != to) std::memmove(to, from, size);
}

}  // namespace

Partials::Partials(DataType type, ReduceOp op)
    : type_(type), op_(op), value_bytes_(size_bytes(type)), partial_bytes_(value_bytes_) {}

Partials Partials::of_pair(DataType type, Reduction reduction, Isa isa) {
  // Neither rank knows the other's factor.
  if (reduction.op == ReduceOp::premul_sum) return {type, reduction, /*ranks=*/2, isa};
  Partials values(type, reduction.op);
  values.combine_ = find_reduce_kernel(type, reduction.op, isa);
  return values;
}

Partials::Partials(DataType type, Reduction reduction, int ranks, Isa isa)
    : Partials(type, reduction.op) {
  const bool averages = op_ == ReduceOp::avg;
  const bool weighs = op_ == ReduceOp::premul_sum;
  if (averages) divisor_ = ranks;
  if (weighs) factor_ = reduction.factor;
  if (averages || weighs) op_ = ReduceOp::sum;

  const Conversion floating = kernels_for(isa)[static_cast<size_t>(type)].conversion;
  if (floating.prepare != nullptr && (op_ == ReduceOp::sum || op_ == ReduceOp::product)) {
    type_ = accumulated_as(type);
    partial_bytes_ = size_bytes(type_);
    if (type_ != type || weighs) prepare_ = floating.prepare;
    if (type_ != type || averages) finish_ = floating.finish;
  } else if (averages) {
    const Conversion integer =
        kIntegerAverages.at(static_cast<size_t>(type) - static_cast<size_t>(DataType::int8));
    type_ = DataType::int64;
    partial_bytes_ = value_bytes_ == 8 ? sizeof(Total<int64_t>) : sizeof(int64_t);
    prepare_ = integer.prepare;
    finish_ = integer.finish;
  }
  combine_ = find_reduce_kernel(type_, op_, isa);
}

void Partials::prepare(const std::byte* values, std::byte* partials, size_t count) const {
  const StandardFloatMode mode;
  if (prepare_ != nullptr) return prepare_(values, partials, count, factor_);
  move_bytes(values, partials, count * value_bytes_);
}

void Partials::combine(std::span<const void* const> inputs, void* output, size_t size) const {
  const StandardFloatMode mode;
  if (size != 0) combine_({inputs, std::span(&output, 1), size / size_bytes(type_)});
}

void Partials::finish(const std::byte* partials, std::byte* values, size_t count) const {
  const StandardFloatMode mode;
  if (finish_ != nullptr) return finish_(partials, values, count, divisor_);
  move_bytes(partials, values, count * value_bytes_);
}

}  // namespace plait
