// The lossy Compressor, and the lossless trimming of partial sums.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "kernels/compressor.h"
#include "kernels/trim.h"

namespace plait {
namespace {

using FloatLimits = std::numeric_limits<float>;
using ByteVector = std::vector<std::byte>;

template <typename T>
std::byte* memory_of(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

template <typename T>
ByteVector copy_of(std::vector<T>& values) {
  return {memory_of(values), memory_of(values) + values.size() * sizeof(T)};
}

// Mostly normal values of one magnitude, with some of any bit pattern.
std::vector<float> random_floats(std::mt19937& random, size_t count) {
  constexpr std::array kSpecial = {FloatLimits::infinity(),   -FloatLimits::infinity(),
                                   FloatLimits::quiet_NaN(),  FloatLimits::max(),
                                   FloatLimits::denorm_min(), -0.0F};
  std::normal_distribution<float> normal;
  const int exponent = static_cast<int>(random() % 270) - 148;
  std::vector<float> values(count);
  for (float& value : values) {
    value = std::ldexp(normal(random), exponent);
    if (random() % 500 == 0) value = std::bit_cast<float>(static_cast<uint32_t>(random()));
    if (random() % 500 == 0) value = kSpecial[random() % kSpecial.size()];
  }
  return values;
}

std::vector<float> round_trip(const Compressor& compressor, std::vector<float> values,
                              float* residual = nullptr) {
  ByteVector compressed(compressor.compressed_bytes(values.size()));
  compressor.compress(memory_of(values), residual, compressed.data(), values.size());
  compressor.decompress(compressed.data(), memory_of(values), values.size());
  return values;
}

class Compressions : public testing::TestWithParam<Compression> {
 protected:
  const Compressor compressor{GetParam(), DataType::float32, best_isa()};
  std::mt19937 random{11};
};

TEST_P(Compressions, LoseAtMostHalfAStepAndKeepWhatIsNotFinite) {
  for (int trial = 0; trial < 2000; ++trial) {
    const std::vector<float> values = random_floats(random, 1 + random() % kCompressedBlockCount);
    const std::vector<float> result = round_trip(compressor, values);
    double largest = 0;
    for (const float value : values) {
      if (std::isfinite(value)) largest = std::max<double>(largest, std::abs(value));
    }
    for (size_t i = 0; i < values.size(); ++i) {
      if (std::isnan(values[i])) {
        ASSERT_TRUE(std::isnan(result[i]));
      } else if (std::isinf(values[i])) {
        ASSERT_EQ(result[i], values[i]);
      } else {
        const double step =
            GetParam() == Compression::int8 ? largest / 126 : std::abs(values[i]) / 128.0;
        ASSERT_NEAR(result[i], values[i], 0.5001 * step + 1e-40);
      }
    }
  }
}

TEST_P(Compressions, FeedTheirErrorBackSoThatItDoesNotGrow) {
  constexpr int kCalls = 500;
  std::vector<float> values(700, 1e-3F + 1e-6F);  // In int8 these round to zero.
  values[0] = values[300] = values[600] = 1;
  values[1] = FloatLimits::quiet_NaN();
  std::vector<float> residual(values.size());
  std::vector<double> totals(values.size());
  for (int call = 0; call < kCalls; ++call) {
    const std::vector<float> result = round_trip(compressor, values, residual.data());
    for (size_t i = 0; i < values.size(); ++i) totals[i] += result[i];
  }
  EXPECT_EQ(residual[1], 0);
  for (size_t i = 2; i < values.size(); ++i) {
    ASSERT_NEAR(totals[i] + residual[i], kCalls * double{values[i]}, 1e-5);
    ASSERT_LE(std::abs(residual[i]), 0.004);
  }
}

// All that the three kernels write.
template <typename T>
std::vector<ByteVector> outputs_of(const Compressor& compressor, const std::vector<float>& input) {
  std::vector<T> values(input.begin(), input.end());
  std::vector<float> residual(input.rbegin(), input.rend());
  ByteVector compressed(compressor.compressed_bytes(values.size()));
  compressor.compress(memory_of(values), residual.data(), compressed.data(), values.size());
  std::vector<T> sums = values;
  compressor.accumulate(compressed.data(), memory_of(sums), values.size());
  compressor.decompress(compressed.data(), memory_of(values), values.size());
  return {compressed, copy_of(residual), copy_of(sums), copy_of(values)};
}

TEST_P(Compressions, GiveTheSameBitsOnEveryInstructionSet) {
  for (int trial = 0; trial < 200; ++trial) {
    const std::vector<float> values = random_floats(random, 1 + random() % 1000);
    const auto on = [&](Isa isa) {
      return std::pair(outputs_of<float>({GetParam(), DataType::float32, isa}, values),
                       outputs_of<double>({GetParam(), DataType::float64, isa}, values));
    };
    for (const Isa isa : {Isa::avx2, Isa::avx512}) {
      ASSERT_EQ(on(std::min(isa, best_isa())), on(Isa::baseline));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Compressions, testing::Values(Compression::bfloat16, Compression::int8));

TEST(Trimming, RestoresEveryBitAndRefusesOtherSizes) {
  std::mt19937 random(12);
  for (const uint32_t one_exception_in : {1, 5, 200}) {
    std::vector<uint32_t> words(5000 + random() % 300);
    for (uint32_t& word : words) word = random() & (random() % one_exception_in == 0 ? ~0U : ~255U);
    const ByteVector floats = copy_of(words);
    ByteVector trimmed(floats.size());
    trimmed.resize(trim_floats(floats, trimmed));
    ASSERT_EQ(trimmed.empty(), one_exception_in == 1);
    if (trimmed.empty()) continue;
    EXPECT_LT(trimmed.size(), words.size() * (one_exception_in == 5 ? 3.9 : 3.1));
    ByteVector restored(floats.size());
    ASSERT_TRUE(restore_floats(trimmed, restored));
    EXPECT_EQ(restored, floats);
    for (size_t size = 0; size < trimmed.size(); size += 1 + random() % 50) {
      ASSERT_FALSE(restore_floats(std::span(trimmed).first(size), restored));
    }
  }
}

}  // namespace
}  // namespace plait
