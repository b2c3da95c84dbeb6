// The arithmetic of pooled lookups. No state. The results must be the same bits on every
// instruction set, so CMakeLists.txt compiles this file without fused multiply-adds.

#include "ps/collection/bag_kernels.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "ps/vector_loops.h"

namespace plait::ps {
namespace {

constexpr size_t kAhead = 8;  // Rows between a prefetch and its use.

template <int kForWriting>
PLAIT_LOOP void prefetch(const float* row, size_t dim) {
  constexpr size_t kLineFloats = kCacheLineBytes / sizeof(float);
  for (size_t i = 0; i < std::min<size_t>(dim, 256); i += kLineFloats) {
    __builtin_prefetch(row + i, kForWriting);
  }
}

// Sums `kWidth` columns of the ids from `begin` to `end`, in registers.
template <size_t kWidth>
PLAIT_LOOP void sum_columns(const BagRows& bags, size_t begin, size_t end, size_t column,
                            float divisor, float* __restrict out) {
  std::array<float, kWidth> sums{};
  for (size_t id = begin; id < end; ++id) {
    const float* const row = bags.rows[id] + column;
    const float weight = bags.weights != nullptr ? bags.weights[id] : 1;
#pragma GCC unroll 64
    for (size_t i = 0; i < kWidth; ++i) sums[i] += weight * row[i];
  }
  if (divisor > 1) {
#pragma GCC unroll 64
    for (size_t i = 0; i < kWidth; ++i) sums[i] /= divisor;
  }
#pragma GCC unroll 64
  for (size_t i = 0; i < kWidth; ++i) out[column + i] = sums[i];
}

PLAIT_LOOP void sum_bags(const BagRows& bags, bool mean, float* out, size_t stride) {
  const size_t first = bags.starts[0];
  const size_t ids = bags.starts[bags.bags] - first;
  for (size_t bag = 0; bag < bags.bags; ++bag, out += stride) {
    const size_t begin = bags.starts[bag] - first;
    const size_t end = bags.starts[bag + 1] - first;
    if (bag + kAhead < bags.bags) prefetch<1>(out + kAhead * stride, bags.dim);
    for (size_t id = begin + kAhead; id < std::min(end + kAhead, ids); ++id) {
      prefetch<0>(bags.rows[id], bags.dim);
    }
    const float divisor = mean ? static_cast<float>(end - begin) : 1;
    size_t column = 0;
    for (; column + 64 <= bags.dim; column += 64) {
      sum_columns<64>(bags, begin, end, column, divisor, out);
    }
    for (; column + 16 <= bags.dim; column += 16) {
      sum_columns<16>(bags, begin, end, column, divisor, out);
    }
    for (; column + 4 <= bags.dim; column += 4) {
      sum_columns<4>(bags, begin, end, column, divisor, out);
    }
    for (; column < bags.dim; ++column) sum_columns<1>(bags, begin, end, column, divisor, out);
  }
}

// Of equal values the first wins, as in PyTorch.
PLAIT_LOOP void keep_larger(float* __restrict out, uint32_t* __restrict winners,
                            const float* __restrict row, uint32_t id, size_t dim) {
  for (size_t i = 0; i < dim; ++i) {
    const bool wins = row[i] > out[i];
    winners[i] = wins ? id : winners[i];
    out[i] = wins ? row[i] : out[i];
  }
}

PLAIT_LOOP void max_bags(const BagRows& bags, float* out, size_t stride, uint32_t* winners) {
  for (size_t bag = 0; bag < bags.bags; ++bag, out += stride, winners += bags.dim) {
    const uint32_t begin = bags.starts[bag] - bags.starts[0];
    const uint32_t end = bags.starts[bag + 1] - bags.starts[0];
    std::fill_n(winners, bags.dim, begin);
    if (begin == end) {
      std::fill_n(out, bags.dim, 0.0F);
      continue;
    }
    std::copy_n(bags.rows[begin], bags.dim, out);
    for (uint32_t id = begin + 1; id < end; ++id) {
      keep_larger(out, winners, bags.rows[id], id, bags.dim);
    }
  }
}

// Writes or adds a row, and checks the values that it has written.
template <bool kAdd>
PLAIT_LOOP FiniteCheck write_scaled(float* __restrict to, const float* __restrict from, float scale,
                                    size_t dim) {
  FiniteCheck check;
  for (size_t i = 0; i < dim; ++i) {
    const float value = kAdd ? to[i] + scale * from[i] : scale * from[i];
    to[i] = value;
    check.add(value);
  }
  return check;
}

PLAIT_LOOP bool gather_rows(float* out, const ScaledRow* rows, const uint32_t* picks, size_t count,
                            size_t dim) {
  FiniteCheck check;
  for (size_t i = 0; i < count; ++i, out += dim) {
    if (i + 2 * kAhead < count) prefetch<0>(rows[picks[i + 2 * kAhead]].values, dim);
    if (i + kAhead < count) prefetch<1>(out + kAhead * dim, dim);
    check.add(write_scaled<false>(out, rows[picks[i]].values, rows[picks[i]].scale, dim));
  }
  return check.all_finite();
}

// Sums in 16 lanes whatever the width of the registers, so that the order is always the same.
PLAIT_LOOP float dot_product(const float* a, const float* b, size_t dim) {
  std::array<float, 16> lanes{};
  size_t i = 0;
  for (; i + lanes.size() <= dim; i += lanes.size()) {
    for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] += a[i + lane] * b[i + lane];
  }
  float sum = 0;
  for (const float lane : lanes) sum += lane;
  for (; i < dim; ++i) sum += a[i] * b[i];
  return sum;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a name and an attribute.
#define PLAIT_BAG_KERNELS(Name, attribute)                                                     \
  struct Name {                                                                                \
    attribute static void sum(const BagRows& bags, bool mean, float* out, size_t stride) {     \
      sum_bags(bags, mean, out, stride);                                                       \
    }                                                                                          \
    attribute static void max(const BagRows& bags, float* out, size_t stride, uint32_t* ids) { \
      max_bags(bags, out, stride, ids);                                                        \
    }                                                                                          \
    attribute static bool gather(float* out, const ScaledRow* rows, const uint32_t* picks,     \
                                 size_t count, size_t dim) {                                   \
      return gather_rows(out, rows, picks, count, dim);                                        \
    }                                                                                          \
    attribute static bool add(float* to, ScaledRow row, size_t dim) {                          \
      return write_scaled<true>(to, row.values, row.scale, dim).all_finite();                  \
    }                                                                                          \
    attribute static float dot(const float* a, const float* b, size_t dim) {                   \
      return dot_product(a, b, dim);                                                           \
    }                                                                                          \
  }
// NOLINTEND(bugprone-macro-parentheses)

PLAIT_BAG_KERNELS(Baseline, );
#if defined(__x86_64__)
PLAIT_BAG_KERNELS(Avx2, PLAIT_TARGET_AVX2);
PLAIT_BAG_KERNELS(Avx512, PLAIT_TARGET_AVX512);
#endif

template <typename Set>
constexpr BagKernels kKernels{Set::sum, Set::max, Set::gather, Set::add, Set::dot};

}  // namespace

const BagKernels& BagKernels::for_isa([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::avx512) return kKernels<Avx512>;
  if (isa == Isa::avx2) return kKernels<Avx2>;
#endif
  return kKernels<Baseline>;
}

}  // namespace plait::ps
