// The arithmetic on one row of a table: optimiser updates, random initial weights, conversions to
// and from bfloat16, and checked copies. No state. The results must be the same bits on every
// instruction set, so CMakeLists.txt compiles this file without fused multiply-adds.

#include "ps/row_kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <span>

#include "ps/vector_loops.h"

namespace plait::ps {
namespace {

// Sums in 16 SIMD lanes whatever the width of the registers, so that the order is always the same.
PLAIT_LOOP float sum_of_squares(const float* values, size_t count) {
  using Eight = float __attribute__((vector_size(32)));
  Eight low{};
  Eight high{};
  size_t i = 0;
  for (; i + 16 <= count; i += 16) {
    Eight first;
    Eight second;
    std::memcpy(&first, values + i, sizeof(Eight));
    std::memcpy(&second, values + i + 8, sizeof(Eight));
    low += first * first;
    high += second * second;
  }
  low += high;
  float sum = ((low[0] + low[4]) + (low[2] + low[6])) + ((low[1] + low[5]) + (low[3] + low[7]));
  for (; i < count; ++i) sum += values[i] * values[i];
  return sum;
}

PLAIT_LOOP void sgd(float* __restrict weights, const float* __restrict gradient, size_t dim,
                    float rate) {
  for (size_t i = 0; i < dim; ++i) weights[i] -= rate * gradient[i];
}

PLAIT_LOOP void adagrad(UpdateParams u, float* __restrict weights, float* __restrict sums,
                        const float* __restrict gradient, size_t dim) {
  for (size_t i = 0; i < dim; ++i) {
    const float g = gradient[i] * u.scale;
    sums[i] += g * g;
    weights[i] -= u.rate * (g / (std::sqrt(sums[i]) + u.eps));
  }
}

PLAIT_LOOP void adam(UpdateParams u, float* __restrict weights, float* __restrict means,
                     float* __restrict squares, const float* __restrict gradient, size_t dim) {
  for (size_t i = 0; i < dim; ++i) {
    const float g = gradient[i] * u.scale;
    means[i] += (g - means[i]) * u.first;
    squares[i] += (g * g - squares[i]) * u.second;
    weights[i] -= u.rate * (means[i] / (std::sqrt(squares[i]) + u.eps));
  }
}

// McMahan et al., "Ad click prediction: a view from the trenches", algorithm 1.
PLAIT_LOOP void ftrl(UpdateParams u, float* __restrict weights, float* __restrict z,
                     float* __restrict n, const float* __restrict gradient, size_t dim) {
  for (size_t i = 0; i < dim; ++i) {
    const float g = gradient[i] * u.scale;
    const float old_root = std::sqrt(n[i]);
    n[i] += g * g;
    const float root = std::sqrt(n[i]);
    z[i] += g - (root - old_root) * u.rate * weights[i];
    const float shrunk = std::copysign(u.first, z[i]) - z[i];
    const float weight = shrunk / ((u.eps + root) * u.rate + u.second);
    weights[i] = std::abs(z[i]) > u.first ? weight : 0.0F;
  }
}

// Row-wise Adagrad: adds a gradient's `squares` to the row's `sum`, and returns its rate for sgd().
PLAIT_LOOP float rowwise_rate(const UpdateParams& u, float& sum, float squares, size_t dim) {
  sum += squares * (u.scale * u.scale / static_cast<float>(dim));
  return u.rate * u.scale / (std::sqrt(sum) + u.eps);
}

PLAIT_LOOP void update_row(const UpdateParams& u, float* row, const float* gradient, size_t dim) {
  switch (u.optimizer) {
    case OptimizerKind::sgd:
      return sgd(row, gradient, dim, u.rate * u.scale);
    case OptimizerKind::adagrad:
      return adagrad(u, row, row + dim, gradient, dim);
    case OptimizerKind::rowwise_adagrad:
      return sgd(row, gradient, dim, rowwise_rate(u, row[dim], sum_of_squares(gradient, dim), dim));
    case OptimizerKind::adam:
      return adam(u, row, row + dim, row + 2 * dim, gradient, dim);
    case OptimizerKind::ftrl:
      return ftrl(u, row, row + dim, row + 2 * dim, gradient, dim);
  }
}

constexpr uint32_t kGoldenRatio = 0x9e3779b9U;

// The finaliser of MurmurHash3.
PLAIT_LOOP uint32_t mix(uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
  return bits ^ (bits >> 16);
}

// The upper half of a float32. Rows are arrays of floats, hence may_alias.
using BFloat16Bits [[gnu::may_alias]] = uint16_t;

// Adds `increment`, which is below 2^16, to the lower half of a float32, and drops that half. From
// the largest bfloat16 on it only drops, so that nothing becomes infinite and NaNs stay NaNs.
PLAIT_LOOP uint32_t round_to_upper_half(float value, uint32_t increment) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool has_room = static_cast<int32_t>(bits & 0x7fffffffU) < 0x7f7f0000;
  return (bits + (has_room ? increment : 0)) >> 16;
}

// Ties go to the even neighbour.
PLAIT_LOOP uint32_t nearest_bfloat16(float value) {
  return round_to_upper_half(value, 0x7fffU + (std::bit_cast<uint32_t>(value) >> 16 & 1));
}

PLAIT_LOOP void widen(const BFloat16Bits* __restrict from, float* __restrict to, size_t count) {
  for (size_t i = 0; i < count; ++i) to[i] = std::bit_cast<float>(uint32_t{from[i]} << 16);
}

PLAIT_LOOP void narrow(const float* __restrict from, BFloat16Bits* __restrict to, size_t count) {
  for (size_t i = 0; i < count; ++i) to[i] = nearest_bfloat16(from[i]);
}

// A uniform increment carries into the upper half with a probability in proportion to the lower
// half, so the expected result is the float32. `first` is the column of `from[0]`.
PLAIT_LOOP void narrow_stochastically(const float* __restrict from, BFloat16Bits* __restrict to,
                                      size_t count, uint64_t seed, size_t first) {
  uint32_t counter = static_cast<uint32_t>(seed) + static_cast<uint32_t>(first) * kGoldenRatio;
  for (size_t i = 0; i < count; ++i, counter += kGoldenRatio) {
    to[i] = round_to_upper_half(from[i], mix(counter) >> 16);
  }
}

// bfloat16 weights and decayed gradients pass through the stack in blocks of this many columns. It
// fixes the order of a sum, so changing it changes results.
constexpr size_t kBlockColumns = 256;

// Some consecutive columns of a row, in the form that the optimisers' loops take.
template <bool kBFloat16>
struct ColumnBlock {
  // Widens the weights, and adds their decay to the gradient.
  PLAIT_LOOP void load(const UpdateParams& u, float* row, const float* row_gradient, size_t first,
                       size_t count) {
    weights = kBFloat16 ? widened.data() : row + first;
    gradient = row_gradient + first;
    if (kBFloat16) widen(reinterpret_cast<BFloat16Bits*>(row) + first, widened.data(), count);
    if (u.decay != 0) {
      add_decay(u, weights, gradient, decayed.data(), count);
      gradient = decayed.data();
    }
  }
  PLAIT_LOOP static void add_decay(UpdateParams u, const float* __restrict from_weights,
                                   const float* __restrict from, float* __restrict to,
                                   size_t count) {
    for (size_t i = 0; i < count; ++i) to[i] = from[i] * u.scale + u.decay * from_weights[i];
  }

  float* weights;
  const float* gradient;
  alignas(64) std::array<float, kBlockColumns> widened, decayed;
};

// update_row() with weight decay, or for bfloat16 weights.
template <bool kBFloat16>
PLAIT_LOOP void update_in_blocks(const UpdateParams& given, float* row, const float* gradient,
                                 size_t dim, uint64_t rounding_seed) {
  UpdateParams u = given;
  if (u.decay != 0) u.scale = 1;  // A decayed gradient is scaled already.
  float* const state = row + (kBFloat16 ? (dim + 1) / 2 : dim);
  ColumnBlock<kBFloat16> block;
  float rate = u.rate * u.scale;
  if (u.optimizer == OptimizerKind::rowwise_adagrad) {
    float sum = u.decay == 0 ? sum_of_squares(gradient, dim) : 0;
    for (size_t first = 0; u.decay != 0 && first < dim; first += kBlockColumns) {
      const size_t count = std::min(kBlockColumns, dim - first);
      block.load(given, row, gradient, first, count);
      sum += sum_of_squares(block.gradient, count);
    }
    rate = rowwise_rate(u, *state, sum, dim);
  }
  for (size_t first = 0; first < dim; first += kBlockColumns) {
    const size_t count = std::min(kBlockColumns, dim - first);
    block.load(given, row, gradient, first, count);
    if (u.shrink != 1) {
      for (float& weight : std::span(block.weights, count)) weight *= u.shrink;
    }
    if (u.optimizer == OptimizerKind::adagrad) {
      adagrad(u, block.weights, state + first, block.gradient, count);
    } else if (u.optimizer == OptimizerKind::adam) {
      adam(u, block.weights, state + first, state + dim + first, block.gradient, count);
    } else if (u.optimizer == OptimizerKind::ftrl) {
      ftrl(u, block.weights, state + first, state + dim + first, block.gradient, count);
    } else {
      sgd(block.weights, block.gradient, count, rate);
    }
    if (kBFloat16) {
      narrow_stochastically(block.weights, reinterpret_cast<BFloat16Bits*>(row) + first, count,
                            rounding_seed, first);
    }
  }
}

PLAIT_LOOP void update_any_row(const UpdateParams& u, float* row, const float* gradient, size_t dim,
                               uint64_t rounding_seed) {
  if (u.weight_type == WeightType::bfloat16) {
    return update_in_blocks<true>(u, row, gradient, dim, rounding_seed);
  }
  update_in_blocks<false>(u, row, gradient, dim, rounding_seed);
}

// Uniform in (-1, 1), and a pure function of the arguments.
PLAIT_LOOP float random_uniform(uint64_t row_seed, uint32_t column) {
  const uint32_t bits = mix(mix(static_cast<uint32_t>(row_seed) + column * kGoldenRatio) ^
                            static_cast<uint32_t>(row_seed >> 32));
  return static_cast<float>((static_cast<int32_t>(bits) >> 7) | 1) * 0x1p-24F;
}

// The C library's logarithm may differ between hosts, and is not vectorised.
PLAIT_LOOP float logarithm(float value) {
  constexpr int32_t kRootOfHalf = 0x3f3504f3;
  const int32_t exponent = (std::bit_cast<int32_t>(value) - kRootOfHalf) >> 23;
  const auto mantissa = std::bit_cast<float>(std::bit_cast<int32_t>(value) - exponent * (1 << 23));
  const float s = (mantissa - 1) / (mantissa + 1);
  const float t = s * s;
  return static_cast<float>(exponent) * std::numbers::ln2_v<float> +
         s * (2 + t * (2.0F / 3 + t * (2.0F / 5 + t * (2.0F / 7))));
}

// The polynomials of Giles, "Approximating the erfinv function".
PLAIT_LOOP float inverse_erf(float x) {
  const float w = -logarithm((1 - x) * (1 + x));
  const float c = w - 2.5F;
  float centre = ((2.81022636e-08F * c + 3.43273939e-07F) * c - 3.5233877e-06F) * c;
  centre = (((centre - 4.39150654e-06F) * c + 0.00021858087F) * c - 0.00125372503F) * c;
  centre = ((centre - 0.00417768164F) * c + 0.246640727F) * c + 1.50140941F;
  const float t = std::sqrt(std::abs(w)) - 3;
  float tail = ((-0.000200214257F * t + 0.000100950558F) * t + 0.00134934322F) * t;
  tail = (((tail - 0.00367342844F) * t + 0.00573950773F) * t - 0.0076224613F) * t;
  tail = ((tail + 0.00943887047F) * t + 1.00167406F) * t + 2.83297682F;
  return (w < 5 ? centre : tail) * x;
}

// Draws the initial weights of `count` columns from `first` on.
PLAIT_LOOP void draw_weights(const TableSpec& spec, uint64_t row_seed, uint32_t first,
                             uint32_t count, float* __restrict weights) {
  if (spec.distribution == Distribution::normal) {
    const auto mean = static_cast<float>(spec.init_first);
    const auto width = static_cast<float>(spec.init_second * std::numbers::sqrt2);
    for (uint32_t i = 0; i < count; ++i)
      weights[i] = mean + width * inverse_erf(random_uniform(row_seed, first + i));
  } else if (spec.distribution == Distribution::uniform) {
    const auto middle = static_cast<float>((spec.init_first + spec.init_second) / 2);
    const auto reach = static_cast<float>((spec.init_second - spec.init_first) / 2);
    for (uint32_t i = 0; i < count; ++i)
      weights[i] = middle + reach * random_uniform(row_seed, first + i);
  } else {
    std::fill_n(weights, count, 0.0F);
  }
}

PLAIT_LOOP void initialize_weights(const TableSpec& spec, uint64_t row_seed, float* weights) {
  draw_weights(spec, row_seed, 0, spec.shape.dim, weights);
  if (spec.shape.weight_type == WeightType::float32) return;
  for (float& weight : std::span(weights, spec.shape.dim)) {
    weight = std::bit_cast<float>(nearest_bfloat16(weight) << 16);
  }
}

// Zeroes what follows an odd number of bfloat16s, since checkpoints hold those bytes too.
PLAIT_LOOP void clear_padding(BFloat16Bits* weights, size_t dim) {
  if (dim % 2 != 0) weights[dim] = 0;
}

PLAIT_LOOP void initialize_bfloat16(const TableSpec& spec, uint64_t row_seed, float* row) {
  auto* const stored = reinterpret_cast<BFloat16Bits*>(row);
  alignas(64) std::array<float, kBlockColumns> block;
  for (size_t first = 0; first < spec.shape.dim; first += kBlockColumns) {
    const size_t count = std::min(kBlockColumns, spec.shape.dim - first);
    draw_weights(spec, row_seed, first, count, block.data());
    narrow(block.data(), stored + first, count);
  }
  clear_padding(stored, spec.shape.dim);
}

PLAIT_LOOP void read_row(const TableShape& shape, const float* row, float* weights) {
  if (shape.weight_type == WeightType::float32) {
    std::memcpy(weights, row, shape.dim * sizeof(float));
  } else {
    widen(reinterpret_cast<const BFloat16Bits*>(row), weights, shape.dim);
  }
}

PLAIT_LOOP void write_row(const TableShape& shape, const float* weights, float* row) {
  if (shape.weight_type == WeightType::float32) {
    std::memcpy(row, weights, shape.dim * sizeof(float));
  } else {
    narrow(weights, reinterpret_cast<BFloat16Bits*>(row), shape.dim);
    clear_padding(reinterpret_cast<BFloat16Bits*>(row), shape.dim);
  }
}

// Copies or adds `from` to `to`, and returns whether all results are finite.
template <bool kAdd>
PLAIT_LOOP bool write_checked(float* __restrict to, const float* __restrict from, size_t dim) {
  FiniteCheck check;
  for (size_t i = 0; i < dim; ++i) {
    const float value = kAdd ? to[i] + from[i] : from[i];
    to[i] = value;
    check.add(value);
  }
  return check.all_finite();
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a name and an attribute.
#define PLAIT_ROW_KERNELS(Name, attribute)                                                        \
  struct Name {                                                                                   \
    attribute static void update(const UpdateParams& u, float* row, const float* from,            \
                                 size_t dim) {                                                    \
      update_row(u, row, from, dim);                                                              \
    }                                                                                             \
    attribute static void update_any(const UpdateParams& u, float* row, const float* from,        \
                                     size_t dim, uint64_t seed) {                                 \
      update_any_row(u, row, from, dim, seed);                                                    \
    }                                                                                             \
    attribute static void initialize(const TableSpec& spec, uint64_t row_seed, float* weights) {  \
      initialize_weights(spec, row_seed, weights);                                                \
    }                                                                                             \
    attribute static void initialize_stored(const TableSpec& spec, uint64_t row_seed,             \
                                            float* row) {                                         \
      if (spec.shape.weight_type == WeightType::float32) return initialize(spec, row_seed, row);  \
      initialize_bfloat16(spec, row_seed, row);                                                   \
    }                                                                                             \
    attribute static void read_weights(const TableShape& shape, const float* row, float* to) {    \
      read_row(shape, row, to);                                                                   \
    }                                                                                             \
    attribute static void write_weights(const TableShape& shape, const float* from, float* row) { \
      write_row(shape, from, row);                                                                \
    }                                                                                             \
    attribute static bool copy(float* to, const float* from, size_t dim) {                        \
      return write_checked<false>(to, from, dim);                                                 \
    }                                                                                             \
    attribute static bool add(float* to, const float* from, size_t dim) {                         \
      return write_checked<true>(to, from, dim);                                                  \
    }                                                                                             \
  }
// NOLINTEND(bugprone-macro-parentheses)

PLAIT_ROW_KERNELS(Baseline, );
#if defined(__x86_64__)
PLAIT_ROW_KERNELS(Avx2, PLAIT_TARGET_AVX2);
PLAIT_ROW_KERNELS(Avx512, PLAIT_TARGET_AVX512);
#endif

template <typename Set>
constexpr RowKernels kKernels{
    Set::update,       Set::update_any,    Set::initialize, Set::initialize_stored,
    Set::read_weights, Set::write_weights, Set::copy,       Set::add};

}  // namespace

UpdateParams UpdateParams::of(const TableSpec& spec, double lr, uint64_t number,
                              double gradient_scale) {
  const auto count = static_cast<double>(number);
  const auto make = [&](float rate, float eps, float first, float second) {
    const auto scale = static_cast<float>(gradient_scale);
    UpdateParams u{spec.shape.optimizer, scale, rate, eps, first, second};
    if (spec.decoupled_weight_decay) {
      u.shrink = static_cast<float>(1 - lr * spec.weight_decay);
    } else {
      u.decay = static_cast<float>(spec.weight_decay);
    }
    u.weight_type = spec.shape.weight_type;
    u.plain = u.weight_type == WeightType::float32 && spec.weight_decay == 0;
    u.number = number;
    return u;
  };
  if (spec.shape.optimizer == OptimizerKind::ftrl)
    return make(1 / lr, spec.beta1, spec.l1, spec.l2);
  if (spec.shape.optimizer != OptimizerKind::adam) {
    return make(lr / (1 + (count - 1) * spec.lr_decay), spec.eps, /*first=*/0, /*second=*/0);
  }
  return make(lr * std::sqrt(1 - std::pow(spec.beta2, count)) / (1 - std::pow(spec.beta1, count)),
              spec.eps, 1 - spec.beta1, 1 - spec.beta2);
}

const RowKernels& RowKernels::for_isa([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::avx512) return kKernels<Avx512>;
  if (isa == Isa::avx2) return kKernels<Avx2>;
#endif
  return kKernels<Baseline>;
}

}  // namespace plait::ps
