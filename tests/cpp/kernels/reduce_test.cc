#include "kernels/reduce.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "base/text.h"
#include "kernels/partials.h"
#include "kernels/reference.h"

namespace plait {
namespace {

using reference::Bytes;
using enum DataType;
using enum ReduceOp;

constexpr Isa kIsas[] = {Isa::baseline, Isa::avx2, Isa::avx512};
constexpr uint8_t kFiller = 0xa5;

struct Case {
  DataType type;
  ReduceOp op;
  std::vector<Bytes> inputs;
  std::vector<double> factors = {};
  size_t output_count = 1;
  bool in_place = false;  // The last inputs serve as outputs.
  size_t misalignment = 0;
};

// Each buffer ends with its allocation, or has filler behind it that must survive.
testing::AssertionResult matches(const Case& test, Isa isa, const Bytes& expected) {
  const size_t size = expected.size();
  const size_t padding = test.misalignment % 2 * 64;
  const auto padded = [&](const Bytes& content) {
    Bytes buffer(test.misalignment + size + padding, kFiller);
    std::ranges::copy(content, buffer.begin() + test.misalignment);
    return buffer;
  };
  const size_t reused = test.in_place ? std::min(test.output_count, test.inputs.size()) : 0;
  const size_t first_output = test.inputs.size() - reused;
  std::vector<Bytes> buffers;
  std::vector<void*> pointers;
  for (size_t i = 0; i < first_output + test.output_count; ++i) {
    buffers.push_back(padded(i < test.inputs.size() ? test.inputs[i] : Bytes()));
    pointers.push_back(buffers.back().data() + test.misalignment);
  }
  const std::vector<const void*> inputs(pointers.begin(), pointers.begin() + test.inputs.size());
  const size_t count = size / size_bytes(test.type);
  find_reduce_kernel(test.type, test.op, isa)(
      {inputs, std::span(pointers).subspan(first_output), count, test.factors.data()});

  for (size_t i = 0; i < buffers.size(); ++i) {
    const Bytes wanted = padded(i < first_output ? test.inputs[i] : expected);
    if (buffers[i] == wanted) continue;
    const auto [got, want] = std::ranges::mismatch(buffers[i], wanted);
    return testing::AssertionFailure()
           << str_format("{} {} of {} x {}[{}]: byte {} of buffer {} is {}, not {}", name(isa),
                         name(test.op), inputs.size(), name(test.type), count,
                         got - buffers[i].begin() - test.misalignment, i, +*got, +*want);
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult gives(const Case& test, const Bytes& expected) {
  for (const Isa isa : kIsas) {
    if (!supported(isa)) continue;
    if (auto result = matches(test, isa, expected); !result) return result;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult matches_reference(const Case& test) {
  return gives(test, reference::reduce(test.type, test.op, test.inputs, test.factors));
}

template <typename T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto* start = reinterpret_cast<const uint8_t*>(values.data());
  return {start, start + values.size() * sizeof(T)};
}

std::vector<std::pair<DataType, ReduceOp>> meaningful_pairs() {
  std::vector<std::pair<DataType, ReduceOp>> pairs;
  for (size_t i = 0; i < kDataTypeCount * kReduceOpCount; ++i) {
    const auto type = static_cast<DataType>(i / kReduceOpCount);
    const auto op = static_cast<ReduceOp>(i % kReduceOpCount);
    if (reference::is_meaningful(type, op)) pairs.emplace_back(type, op);
  }
  return pairs;
}

// Random inputs of three styles: any bits; bytes that make zeros, limits, infinities and NaNs; or
// floats of similar size.
Bytes random_bytes(std::mt19937& random, size_t size, size_t flavour) {
  constexpr uint8_t kEdges[] = {0, 0, 0, 0, 0x80, 0x7f, 0xff, 0xf0, 0x7c, 1};
  Bytes bytes(size);
  for (size_t i = 0; i < size; ++i) {
    const auto any = static_cast<uint8_t>(random());
    const uint8_t near_one = i % 2 ? (any & 0x80) | 0x3f : any | 0xc0;
    bytes[i] = flavour == 0 ? any : flavour == 1 ? kEdges[any % std::size(kEdges)] : near_one;
  }
  return bytes;
}

Case random_case(std::mt19937& random, DataType type, ReduceOp op, size_t input_count,
                 size_t count) {
  Case test{type, op, {}};
  const size_t flavour = random() % 3;
  for (size_t i = 0; i < input_count; ++i) {
    test.inputs.push_back(random_bytes(random, count * size_bytes(type), flavour));
    test.factors.push_back(std::uniform_real_distribution(-2.0, 2.0)(random));
  }
  test.output_count = 1 + random() % 3;
  test.in_place = random() % 2;
  test.misalignment = random() % 64;
  return test;
}

TEST(Isa, NamesParseAndTheBestIsSupported) {
  for (const Isa isa : kIsas) EXPECT_EQ(parse_isa(name(isa)), isa);
  EXPECT_EQ(parse_isa("sse9"), std::nullopt);
  EXPECT_TRUE(supported(Isa::baseline));
  EXPECT_TRUE(supported(best_isa()));
  RecordProperty("best_isa", std::string(name(best_isa())));
}

TEST(Reduce, HasKernelsForExactlyTheMeaningfulPairs) {
  for (size_t i = 0; i < kDataTypeCount * kReduceOpCount; ++i) {
    const auto type = static_cast<DataType>(i / kReduceOpCount);
    const auto op = static_cast<ReduceOp>(i % kReduceOpCount);
    for (const Isa isa : kIsas) {
      EXPECT_EQ(find_reduce_kernel(type, op, isa) != nullptr, reference::is_meaningful(type, op))
          << name(type) << ' ' << name(op);
    }
  }
}

TEST(Reduce, MatchesTheReferenceAtEveryShortCount) {
  std::mt19937 random(1);
  for (const auto& [type, op] : meaningful_pairs()) {
    for (size_t count = 0; count * size_bytes(type) <= 200; ++count) {
      ASSERT_TRUE(matches_reference(random_case(random, type, op, 2, count)));
    }
  }
}

TEST(Partials, CombinedOneByOneGiveTheBitsOfOneReduction) {
  std::mt19937 random(7);
  const auto bytes = [](Bytes& buffer) { return reinterpret_cast<std::byte*>(buffer.data()); };
  for (const auto& [type, op] : meaningful_pairs()) {
    for (int trial = 0; trial < 60; ++trial) {
      const Isa isa = std::min(kIsas[trial % 3], best_isa());
      const size_t count = 1 + random() % 150;
      const int ranks = 2 + trial % 4;
      Case test = random_case(random, type, op, ranks, count);
      const Bytes expected = reference::reduce(type, op, test.inputs, test.factors);
      const Partials all(type, op, ranks, isa);
      Bytes total(count * all.partial_bytes());
      Bytes next = total;
      for (int rank = 0; rank < ranks; ++rank) {
        Partials(type, {op, test.factors[rank]}, ranks, isa)
            .prepare(bytes(test.inputs[rank]), bytes(rank == 0 ? total : next), count);
        const void* const inputs[] = {total.data(), next.data()};
        if (rank > 0) all.combine(inputs, total.data(), total.size());
      }
      all.finish(bytes(total), bytes(total), count);
      total.resize(expected.size());
      ASSERT_EQ(total, expected) << name(isa) << ' ' << name(op) << ' ' << name(type);
    }
  }
}

TEST(Partials, OfAPairAreTheValuesUnlessTheyAreWeighed) {
  for (const auto& [type, op] : meaningful_pairs()) {
    const Partials pair = Partials::of_pair(type, op, best_isa());
    EXPECT_EQ(pair.prepares_in_place(), op != ReduceOp::premul_sum) << name(op) << name(type);
  }
}

TEST(Reduce, MatchesTheReferenceOnLongPairs) {
  std::mt19937 random(8);
  for (const DataType type : {DataType::bfloat16, DataType::float32}) {
    const size_t count = ((512 << 10) + 100) / size_bytes(type);
    ASSERT_TRUE(matches_reference(random_case(random, type, ReduceOp::avg, 2, count)));
  }
}

TEST(Reduce, MatchesTheReferenceWithAnyNumberOfInputs) {
  std::mt19937 random(2);
  for (const auto& [type, op] : meaningful_pairs()) {
    for (const size_t input_count : {1, 2, 2, 2, 2, 3, 3, 4, 5, 7, 8}) {
      ASSERT_TRUE(matches_reference(random_case(random, type, op, input_count, random() % 600)));
    }
    ASSERT_TRUE(matches_reference(random_case(random, type, op, 1024, 80 / size_bytes(type))));
  }
}

TEST(Reduce, MatchesTheReferenceOnAllPairsOfBytes) {
  std::vector<Bytes> inputs(2);
  for (uint32_t i = 0; i < 1 << 16; ++i) {
    inputs[0].push_back(static_cast<uint8_t>(i));
    inputs[1].push_back(static_cast<uint8_t>(i >> 8));
  }
  for (const auto& [type, op] : meaningful_pairs()) {
    if (size_bytes(type) != 1) continue;
    EXPECT_TRUE(matches_reference({type, op, inputs, {0.3, -1.25}}));
  }
}

TEST(Reduce, MatchesTheReferenceOnEveryHalfValue) {
  std::mt19937 random(3);
  std::vector<uint16_t> all, next, shuffled;
  for (uint32_t code = 0; code < 1 << 16; ++code) {
    all.push_back(static_cast<uint16_t>(code));
    next.push_back(static_cast<uint16_t>(code + 1));  // The average of neighbours is a tie.
  }
  shuffled = all;
  std::ranges::shuffle(shuffled, random);
  for (const auto& [type, op] : meaningful_pairs()) {
    if (type != float16 && type != bfloat16) continue;
    for (const auto& partner : {next, shuffled}) {
      EXPECT_TRUE(matches_reference({type, op, {bytes_of(all), bytes_of(partner)}, {0.3, 1.25}}));
    }
  }
}

// The codes are those of torch.tensor(values).to(type).
TEST(Reduce, TheReferenceConvertsAsPyTorchDoes) {
  const float values[] = {0.3F, -1.0625F, 1.5F, -1e-30F, 0.001F, 464.0F, 61440.0F, -1e30F};
  const std::pair<DataType, std::vector<uint32_t>> conversions[] = {
      {float16, {0x34cd, 0xbc40, 0x3e00, 0x8000, 0x1419, 0x5f40, 0x7b80, 0xfc00}},
      {bfloat16, {0x3e9a, 0xbf88, 0x3fc0, 0x8da2, 0x3a83, 0x43e8, 0x4770, 0xf14a}},
      {float8_e4m3fn, {0x2a, 0xb8, 0x3c, 0x80, 0x1, 0x7e, 0x7e, 0xfe}},
      {float8_e4m3fnuz, {0x32, 0xc0, 0x44, 0x0, 0x1, 0x80, 0x80, 0x80}},
      {float8_e5m2, {0x35, 0xbc, 0x3e, 0x80, 0x14, 0x5f, 0x7c, 0xfc}},
      {float8_e5m2fnuz, {0x39, 0xc0, 0x42, 0x0, 0x18, 0x63, 0x80, 0x80}},
      {float8_e8m0fnu, {0x7d, 0x7f, 0x80, 0x1b, 0x75, 0x88, 0x8f, 0xe3}},
  };
  for (const auto& [type, codes] : conversions) {
    for (size_t i = 0; i < codes.size(); ++i) {
      EXPECT_EQ(reference::narrow(type, values[i]), codes[i]) << name(type) << ' ' << values[i];
    }
  }
}

TEST(Reduce, HalfTypesRoundOnce) {
  // 256 + 1 is a tie that rounds back to 256 in bfloat16.
  const Bytes big = bytes_of<uint16_t>({0x4380});
  const Bytes one = bytes_of<uint16_t>({0x3f80});
  EXPECT_TRUE(gives({bfloat16, sum, {big, one}}, big));
  EXPECT_TRUE(gives({bfloat16, sum, {big, one, one}}, bytes_of<uint16_t>({0x4381})));
}

TEST(Reduce, SumsInInputOrder) {
  const auto number = [](float value) { return bytes_of<float>({value}); };
  EXPECT_TRUE(gives({float32, sum, {number(1), number(1e10), number(-1e10)}}, number(0)));
  EXPECT_TRUE(gives({float32, sum, {number(1e10), number(-1e10), number(1)}}, number(1)));
}

TEST(Reduce, MinAndMaxPropagateNanAndOrderZeros) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const std::vector inputs = {bytes_of<float>({0.0F, -0.0F, -nan, 1}),
                              bytes_of<float>({-0.0F, 0.0F, 1, std::nanf("7")})};
  EXPECT_TRUE(gives({float32, min, inputs}, bytes_of<float>({-0.0F, -0.0F, nan, nan})));
  EXPECT_TRUE(gives({float32, max, inputs}, bytes_of<float>({0.0F, 0.0F, nan, nan})));
}

TEST(Reduce, IntegerAverageIsExactAndRoundsTowardZero) {
  const std::vector inputs = {bytes_of<int64_t>({INT64_MAX, INT64_MIN, -3}),
                              bytes_of<int64_t>({INT64_MAX, INT64_MIN, 0})};
  EXPECT_TRUE(gives({int64, avg, inputs}, bytes_of<int64_t>({INT64_MAX, INT64_MIN, -1})));
}

}  // namespace
}  // namespace plait
