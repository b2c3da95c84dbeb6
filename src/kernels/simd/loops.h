// The loops of the reduction kernels, as templates over a Format (formats.h) and an Op
// (operations.h). No state. Each makes one pass over memory, and reads a position of all inputs
// before it writes that position of any output, so an output may be an input.

#pragma once

#include "base/arithmetic.h"
#include "kernels/reduce.h"
#include "kernels/simd/vector.h"

namespace plait {
namespace {

// A copy of ReduceArgs that stores cannot alias, so that it stays in registers.
struct Operands {
  PLAIT_INLINE static Operands of(const ReduceArgs& args) {
    return {args.inputs.data(), args.inputs.size(), args.outputs.data(), args.outputs.size(),
            args.factors};
  }

  const void* const* inputs;
  size_t input_count;
  void* const* outputs;
  size_t output_count;
  const double* factors;
};

// Reduces `width` stored vectors. It loads them with read(input, i), and stores the results with
// write(output, i, vector).
template <typename Format, typename Op, size_t width, typename Read, typename Write>
PLAIT_INLINE void reduce_step(const Operands& operands, Read read, Write write) {
  constexpr size_t kParts = Format::kParts;
  const auto term = [&](size_t input, size_t i) __attribute__((always_inline)) {
    const auto stored = read(operands.inputs[input], i / kParts);
    return Op::weigh(Format::decode(stored, i % kParts), operands.factors, input);
  };
  typename Format::Lanes totals[width * kParts];
#pragma GCC unroll 16
  for (size_t i = 0; i < width * kParts; ++i) totals[i] = term(0, i);
  for (size_t input = 1; input < operands.input_count; ++input) {
#pragma GCC unroll 16
    for (size_t i = 0; i < width * kParts; ++i) totals[i] = Op::combine(totals[i], term(input, i));
  }
#pragma GCC unroll 16
  for (auto& total : totals) total = Op::finish(total, operands.input_count);

  typename Format::Stored results[width];
#pragma GCC unroll 16
  for (size_t i = 0; i < width; ++i) results[i] = Format::encode(totals + i * kParts);
  for (size_t output = 0; output < operands.output_count; ++output) {
    void* const target = operands.outputs[output];
#pragma GCC unroll 16
    for (size_t i = 0; i < width; ++i) write(target, i, results[i]);
  }
}

// Reduces from `offset` while `width` vectors fit before `end`, and returns where it stopped.
template <typename Format, typename Op, size_t width>
PLAIT_INLINE size_t reduce_vectors(const Operands& operands, size_t offset, size_t end) {
  using Stored = Format::Stored;
  for (; offset + width * sizeof(Stored) <= end; offset += width * sizeof(Stored)) {
    reduce_step<Format, Op, width>(
        operands,
        [offset](const void* input, size_t i) __attribute__((always_inline)) {
          return load<Stored>(input, offset + i * sizeof(Stored));
        },
        [offset](void* output, size_t i, Stored result)
            __attribute__((always_inline)) { store(output, offset + i * sizeof(Stored), result); });
  }
  return offset;
}

// Reduces the bytes from `offset` to `end`. The tail that fills no vector goes through the same
// arithmetic, in loads whose sizes are powers of two and so hold whole elements.
template <typename Format, typename Op>
[[gnu::noinline]] void reduce_range(const ReduceArgs& args, size_t offset, size_t end) {
  using Stored = Format::Stored;
  const Operands operands = Operands::of(args);
  offset = reduce_vectors<Format, Op, 1>(operands, offset, end);
  while (offset < end) {
    const size_t rest = end - offset;
    const size_t size_bytes = rest >= 16 ? 16 : rest & -rest;
    reduce_step<Format, Op, 1>(
        operands,
        [offset, size_bytes](const void* input, size_t) __attribute__((always_inline)) {
          return load_partial<Stored>(input, offset, size_bytes);
        },
        [offset, size_bytes](void* output, size_t, Stored result)
            __attribute__((always_inline)) { store_partial(output, offset, size_bytes, result); });
    offset += size_bytes;
  }
}

// reduce_vectors() for two inputs. With constant counts the pointers stay in registers and the
// inner loops vanish.
template <typename Format, typename Op, size_t width, size_t output_count>
PLAIT_INLINE size_t reduce_pair(const Operands& operands, size_t end) {
  const void* const inputs[] = {operands.inputs[0], operands.inputs[1]};
  void* const outputs[] = {operands.outputs[0], operands.outputs[output_count - 1]};
  const Operands pair{inputs, 2, outputs, output_count, operands.factors};
  // Long arrays come from memory. Walking both halves at once keeps twice as many misses in flight.
  constexpr size_t kLongBytes = 512 << 10;
  const size_t half = end >= kLongBytes ? end / (2 * kCacheLineBytes) * kCacheLineBytes : 0;
  for (size_t offset = 0; offset < half; offset += kCacheLineBytes) {
    reduce_vectors<Format, Op, width>(pair, offset, offset + kCacheLineBytes);
    reduce_vectors<Format, Op, width>(pair, half + offset, half + offset + kCacheLineBytes);
  }
  return reduce_vectors<Format, Op, width>(pair, 2 * half, end);
}

// Reduces the first `end` bytes, a cache line of each input at a time.
template <typename Format, typename Op>
[[gnu::noinline]] void reduce_lines(const ReduceArgs& args, size_t end) {
  constexpr size_t kWidth = kCacheLineBytes / sizeof(typename Format::Stored);
  const Operands operands = Operands::of(args);
  size_t offset = 0;
  if (operands.input_count == 2 && operands.output_count == 1) {
    offset = reduce_pair<Format, Op, kWidth, 1>(operands, end);
  } else if (operands.input_count == 2 && operands.output_count == 2) {
    offset = reduce_pair<Format, Op, kWidth, 2>(operands, end);
  } else {
    offset = reduce_vectors<Format, Op, kWidth>(operands, 0, end);
  }
  if (offset < end) reduce_range<Format, Op>(args, offset, end);
}

template <typename Format, typename Op, size_t element_bytes>
void compact_kernel(const ReduceArgs& args) {
  reduce_range<Format, Op>(args, 0, args.count * element_bytes);
}

// Faster, but several times the code of compact_kernel. So it is used only for the floating sums
// and averages that training spends its time in.
template <typename Format, typename Op, size_t element_bytes>
void unrolled_kernel(const ReduceArgs& args) {
  const size_t end = args.count * element_bytes;
  if (end < kCacheLineBytes) return reduce_range<Format, Op>(args, 0, end);
  reduce_lines<Format, Op>(args, end);
}

// Scalar, because vectors have neither 128-bit sums nor integer division.
template <typename T>
void integer_average_kernel(const ReduceArgs& args) {
  using Wide = std::conditional_t<sizeof(T) == 8, __int128_t, int64_t>;
  const Operands operands = Operands::of(args);
  const size_t end = args.count * sizeof(T);
  for (size_t offset = 0; offset < end; offset += sizeof(T)) {
    Wide total = 0;
    for (size_t i = 0; i < operands.input_count; ++i) total += load<T>(operands.inputs[i], offset);
    const auto average = static_cast<T>(total / static_cast<Wide>(operands.input_count));
    for (size_t i = 0; i < operands.output_count; ++i) store(operands.outputs[i], offset, average);
  }
}

}  // namespace
}  // namespace plait
