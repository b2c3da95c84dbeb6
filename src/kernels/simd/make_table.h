// Builds, at compile time, the table that gives the kernel for each data type and operation. Each
// instruction set's source file includes this once. No state.

#pragma once

#include "kernels/simd/compression.h"
#include "kernels/simd/conversions.h"
#include "kernels/simd/formats.h"
#include "kernels/simd/loops.h"
#include "kernels/simd/operations.h"
#include "kernels/simd/table.h"

namespace plait {
namespace {

template <typename Entries, typename Enum>
consteval auto& at(Entries& entries, Enum index) {
  return entries[static_cast<size_t>(index)];
}

consteval TypeKernels bool_kernels() {
  ReduceRow row{};
  for (const ReduceOp op : {ReduceOp::sum, ReduceOp::max, ReduceOp::bor}) {
    at(row, op) = compact_kernel<Bool, Or, 1>;
  }
  for (const ReduceOp op : {ReduceOp::product, ReduceOp::min, ReduceOp::band}) {
    at(row, op) = compact_kernel<Bool, And, 1>;
  }
  at(row, ReduceOp::bxor) = compact_kernel<Bool, Xor, 1>;
  return {row};
}

template <typename T>
consteval TypeKernels integer_kernels() {
  using Wrapping = Native<std::make_unsigned_t<T>>;
  using Bytes = Native<uint8_t>;
  ReduceRow row{};
  at(row, ReduceOp::sum) = compact_kernel<Wrapping, Sum, sizeof(T)>;
  at(row, ReduceOp::avg) = integer_average_kernel<T>;
  at(row, ReduceOp::product) = compact_kernel<Wrapping, Product, sizeof(T)>;
  at(row, ReduceOp::min) = compact_kernel<Native<T>, Min, sizeof(T)>;
  at(row, ReduceOp::max) = compact_kernel<Native<T>, Max, sizeof(T)>;
  at(row, ReduceOp::band) = compact_kernel<Bytes, And, sizeof(T)>;
  at(row, ReduceOp::bor) = compact_kernel<Bytes, Or, sizeof(T)>;
  at(row, ReduceOp::bxor) = compact_kernel<Bytes, Xor, sizeof(T)>;
  return {row};
}

// sum, avg and premul_sum. They treat the two parts of a complex number as two real numbers.
template <typename Format, size_t element_bytes>
consteval ReduceRow linear_row() {
  ReduceRow row{};
  if constexpr (element_bytes > 1) {
    at(row, ReduceOp::sum) = unrolled_kernel<Format, Sum, element_bytes>;
    at(row, ReduceOp::avg) = unrolled_kernel<Format, Average, element_bytes>;
  } else {
    at(row, ReduceOp::sum) = compact_kernel<Format, Sum, element_bytes>;
    at(row, ReduceOp::avg) = compact_kernel<Format, Average, element_bytes>;
  }
  at(row, ReduceOp::premul_sum) = compact_kernel<Format, WeightedSum, element_bytes>;
  return row;
}

template <typename Format, size_t element_bytes>
consteval TypeKernels real_kernels() {
  ReduceRow row = linear_row<Format, element_bytes>();
  at(row, ReduceOp::product) = compact_kernel<Format, Product, element_bytes>;
  at(row, ReduceOp::min) = compact_kernel<Format, Min, element_bytes>;
  at(row, ReduceOp::max) = compact_kernel<Format, Max, element_bytes>;
  return {row, kConversion<Format>};
}

template <typename Format, size_t element_bytes>
consteval TypeKernels complex_kernels() {
  ReduceRow row = linear_row<Format, element_bytes>();
  at(row, ReduceOp::product) = compact_kernel<Format, ComplexProduct, element_bytes>;
  return {row, kConversion<Format, 2>};
}

consteval Kernels make_table() {
  Kernels table{};
  at(table, DataType::bool_) = bool_kernels();
  at(table, DataType::int8) = integer_kernels<int8_t>();
  at(table, DataType::uint8) = integer_kernels<uint8_t>();
  at(table, DataType::int16) = integer_kernels<int16_t>();
  at(table, DataType::uint16) = integer_kernels<uint16_t>();
  at(table, DataType::int32) = integer_kernels<int32_t>();
  at(table, DataType::uint32) = integer_kernels<uint32_t>();
  at(table, DataType::int64) = integer_kernels<int64_t>();
  at(table, DataType::uint64) = integer_kernels<uint64_t>();
  at(table, DataType::float16) = real_kernels<Float16, 2>();
  at(table, DataType::bfloat16) = real_kernels<BFloat16, 2>();
  at(table, DataType::float32) = real_kernels<Native<float>, 4>();
  at(table, DataType::float64) = real_kernels<Native<double>, 8>();
  at(table, DataType::complex32) = complex_kernels<Float16, 4>();
  at(table, DataType::complex64) = complex_kernels<Native<float>, 8>();
  at(table, DataType::complex128) = complex_kernels<Native<double>, 16>();
  at(table, DataType::float8_e4m3fn) = real_kernels<Float8E4M3, 1>();
  at(table, DataType::float8_e4m3fnuz) = real_kernels<Float8E4M3Uz, 1>();
  at(table, DataType::float8_e5m2) = real_kernels<Float8E5M2, 1>();
  at(table, DataType::float8_e5m2fnuz) = real_kernels<Float8E5M2Uz, 1>();
  at(table, DataType::float8_e8m0fnu) = real_kernels<Float8E8M0, 1>();
  at(table, DataType::float32).compressions = kCompressions<float>;
  at(table, DataType::float64).compressions = kCompressions<double>;
  return table;
}

}  // namespace
}  // namespace plait
