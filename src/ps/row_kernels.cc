// The arithmetic on one row of a table: optimiser updates, random initial weights and checked
// copies. No state. The results must be the same bits on every instruction set, so CMakeLists.txt
// compiles this file without fused multiply-adds.

#include "ps/row_kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>

namespace plait::ps {
namespace {

// Each loop is inlined into one function for each instruction set, and vectorised there.
#define PLAIT_LOOP [[gnu::always_inline]] inline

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

PLAIT_LOOP void update_row(const UpdateParams& u, float* row, const float* gradient, size_t dim) {
  switch (u.optimizer) {
    case OptimizerKind::sgd:
      return sgd(row, gradient, dim, u.rate * u.scale);
    case OptimizerKind::adagrad:
      return adagrad(u, row, row + dim, gradient, dim);
    case OptimizerKind::rowwise_adagrad:
      row[dim] += sum_of_squares(gradient, dim) * (u.scale * u.scale / static_cast<float>(dim));
      return sgd(row, gradient, dim, u.rate * u.scale / (std::sqrt(row[dim]) + u.eps));
    case OptimizerKind::adam:
      return adam(u, row, row + dim, row + 2 * dim, gradient, dim);
    case OptimizerKind::ftrl:
      return ftrl(u, row, row + dim, row + 2 * dim, gradient, dim);
  }
}

// The finaliser of MurmurHash3.
PLAIT_LOOP uint32_t mix(uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
  return bits ^ (bits >> 16);
}

// Uniform in (-1, 1), and a pure function of the arguments.
PLAIT_LOOP float random_uniform(uint64_t row_seed, uint32_t column) {
  const uint32_t bits = mix(mix(static_cast<uint32_t>(row_seed) + column * 0x9e3779b9U) ^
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

PLAIT_LOOP void initialize_row(const TableSpec& spec, uint64_t row_seed,
                               float* __restrict weights) {
  const uint32_t dim = spec.shape.dim;
  if (spec.distribution == Distribution::normal) {
    const auto mean = static_cast<float>(spec.init_first);
    const auto width = static_cast<float>(spec.init_second * std::numbers::sqrt2);
    for (uint32_t i = 0; i < dim; ++i)
      weights[i] = mean + width * inverse_erf(random_uniform(row_seed, i));
  } else if (spec.distribution == Distribution::uniform) {
    const auto middle = static_cast<float>((spec.init_first + spec.init_second) / 2);
    const auto reach = static_cast<float>((spec.init_second - spec.init_first) / 2);
    for (uint32_t i = 0; i < dim; ++i) weights[i] = middle + reach * random_uniform(row_seed, i);
  } else {
    std::fill_n(weights, dim, 0.0F);
  }
}

// Copies or adds `from` to `to`, and returns whether all results are finite.
template <bool kAdd>
PLAIT_LOOP bool write_checked(float* __restrict to, const float* __restrict from, size_t dim) {
  // Adding 1 to the exponent carries into the sign bit only for infinities and NaNs.
  uint32_t carries = 0;
  for (size_t i = 0; i < dim; ++i) {
    const float value = kAdd ? to[i] + from[i] : from[i];
    to[i] = value;
    carries |= (std::bit_cast<uint32_t>(value) & 0x7f800000U) + 0x00800000U;
  }
  return carries >> 31 == 0;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a name and an attribute.
#define PLAIT_ROW_KERNELS(Name, attribute)                                                       \
  struct Name {                                                                                  \
    attribute static void update(const UpdateParams& u, float* row, const float* from,           \
                                 size_t dim) {                                                   \
      update_row(u, row, from, dim);                                                             \
    }                                                                                            \
    attribute static void initialize(const TableSpec& spec, uint64_t row_seed, float* weights) { \
      initialize_row(spec, row_seed, weights);                                                   \
    }                                                                                            \
    attribute static bool copy(float* to, const float* from, size_t dim) {                       \
      return write_checked<false>(to, from, dim);                                                \
    }                                                                                            \
    attribute static bool add(float* to, const float* from, size_t dim) {                        \
      return write_checked<true>(to, from, dim);                                                 \
    }                                                                                            \
  }
// NOLINTEND(bugprone-macro-parentheses)

PLAIT_ROW_KERNELS(Baseline, );
#if defined(__x86_64__)
PLAIT_ROW_KERNELS(Avx2, [[gnu::target("avx2")]]);
PLAIT_ROW_KERNELS(Avx512, [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]]);
#endif

template <typename Set>
constexpr RowKernels kKernels{Set::update, Set::initialize, Set::copy, Set::add};

}  // namespace

UpdateParams UpdateParams::of(const TableSpec& spec, double lr, uint64_t number,
                              double gradient_scale) {
  const auto count = static_cast<double>(number);
  const auto make = [&](float rate, float eps, float first, float second) {
    const auto scale = static_cast<float>(gradient_scale);
    return UpdateParams{spec.shape.optimizer, scale, rate, eps, first, second};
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
