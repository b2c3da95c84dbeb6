// What CallBuilder accepts and refuses, and the fingerprints and extents of the calls that it
// builds.

#include <gmock/gmock.h>

#include "collective/call_builder.h"
#include "plait/error.h"

namespace plait {
namespace {

// Builds calls for rank 1 of 3, on slices of one array of floats.
class CallBuilderTest : public testing::Test {
 protected:
  Array floats(size_t start, size_t count) { return std::span(memory).subspan(start, count); }
  Array strided(int64_t count, int64_t stride_bytes) {
    return {memory.data(), DataType::float32, std::array{count}, std::array{stride_bytes}};
  }

  template <typename Fill>
  static Call build(Operation operation, const Fill& fill, Rank self = 1) {
    Call call(operation);
    CallBuilder builder(call, self, 3);
    fill(builder);
    return call;
  }
  static std::string refusal(const std::function<void(CallBuilder&)>& fill) {
    try {
      build(Operation::barrier, fill);
    } catch (const ArgumentError& error) {
      return error.what();
    }
    return "accepted";
  }

  std::array<float, 64> memory{};
};

#define EXPECT_REFUSAL(call, text) \
  EXPECT_THAT(refusal([&](CallBuilder& builder) { builder.call; }), testing::EndsWith(text))

TEST_F(CallBuilderTest, RefusesABadRootOrReduction) {
  EXPECT_REFUSAL(broadcast(floats(0, 4), 3), "root is 3, but the group has ranks 0 to 2");
  EXPECT_REFUSAL(broadcast(floats(0, 4), -1), "root is -1, but the group has ranks 0 to 2");
  EXPECT_REFUSAL(all_reduce(floats(0, 4), ReduceOp::bor), "op bor is not defined for float32");
}

TEST_F(CallBuilderTest, RefusesArraysThatItCannotUse) {
  const Array null(static_cast<void*>(nullptr), 4, DataType::float32);
  EXPECT_REFUSAL(all_reduce(null, {}), "data is a null pointer");
  EXPECT_REFUSAL(all_reduce(floats(0, 4).set_read_only(), {}), "data is read-only");
  EXPECT_REFUSAL(all_reduce(strided(4, 0), {}), "its elements overlap one another");
  // Rank 1 only reads these.
  EXPECT_REFUSAL(reduce(floats(0, 4).set_read_only(), 0, {}), "accepted");
  EXPECT_REFUSAL(broadcast(strided(4, 0), 1), "accepted");
}

TEST_F(CallBuilderTest, RefusesPartsThatDoNotFitTheGroup) {
  const Array input = floats(32, 2);
  EXPECT_REFUSAL(all_gather(floats(0, 7), input),
                 "output has 7 elements, which do not divide among 3 ranks");
  EXPECT_REFUSAL(all_gather(std::vector{floats(0, 2), floats(2, 2)}, input),
                 "output has 2 parts, but the group has 3 ranks");
  EXPECT_REFUSAL(all_gather(Parts(floats(0, 6), {4, 2}), input),
                 "output has 2 counts, but the group has 3 ranks");
  EXPECT_REFUSAL(all_gather(Parts(floats(0, 6), {1, 2, 2}), input), "add up to its 6 elements");
  EXPECT_REFUSAL(all_gather(Parts(floats(0, 6), {3, 2, 2}), input), "add up to its 6 elements");
  EXPECT_REFUSAL(all_gather(floats(0, 9), input), "has 2 elements in input, but 3 in output");
  EXPECT_REFUSAL(all_gather(Array(memory.data(), 6, DataType::int32), input),
                 "output is int32, but input is float32");
}

TEST_F(CallBuilderTest, AllowsAnOverlapOnlyOfTheOwnPart) {
  EXPECT_REFUSAL(all_gather(floats(0, 6), floats(2, 2)), "accepted");
  EXPECT_REFUSAL(all_gather(floats(0, 6), floats(0, 2)), "output overlaps input");
  EXPECT_REFUSAL(all_gather(floats(0, 6), floats(5, 2)), "output overlaps input");
  EXPECT_REFUSAL(all_to_all(floats(0, 6), floats(0, 6)), "output overlaps input");
}

TEST_F(CallBuilderTest, WorksOnAPackedCopyOfAStridedArray) {
  memory = {1, -1, 2, -1, 3};
  const Call call =
      build(Operation::all_reduce, [&](CallBuilder& b) { b.all_reduce(strided(3, 8), {}); });
  call.pack_inputs();
  const std::span packed(reinterpret_cast<float*>(call.data.data), call.data.count);
  EXPECT_THAT(packed, testing::ElementsAre(1, 2, 3));
  packed[1] = 20;
  EXPECT_EQ(memory[2], 2);
  call.unpack_outputs();
  EXPECT_THAT(std::span(memory).first(5), testing::ElementsAre(1, -1, 20, -1, 3));
}

TEST_F(CallBuilderTest, TheFingerprintAndTheDescriptionHoldTheArguments) {
  Call call =
      build(Operation::reduce, [&](CallBuilder& b) { b.reduce(floats(0, 5), 2, ReduceOp::max); });
  const Fingerprint expected{Operation::reduce, DataType::float32, ReduceOp::max, 0, 0, 41, 2};
  EXPECT_TRUE(call.fingerprint(41) == expected);
  EXPECT_EQ(call.extent(1).count, 5U);
  EXPECT_EQ(call.size_bytes(), 20U);
  EXPECT_EQ(call.describe(), "reduce(float32[5], max, root 2)");
  EXPECT_EQ(describe(expected, 5), call.describe());

  call.refusal = "no";
  EXPECT_EQ(call.describe(), "reduce, refused: no");
  EXPECT_EQ(describe(call.fingerprint(41), 5), "reduce, refused");
  // As if its owner were rewriting it.
  EXPECT_EQ(describe(std::bit_cast<Fingerprint>(std::array{-1, -1, -1}), 5), "unknown");
}

TEST_F(CallBuilderTest, BalancesCancelOnlyIfEveryPartHasTheExpectedSize) {
  using Counts = std::array<std::vector<size_t>, 3>;
  const auto whole = [&](size_t start, const std::vector<size_t>& counts) {
    return Parts(floats(start, counts[0] + counts[1] + counts[2]), counts);
  };
  const auto total_balance = [&](const Counts& sent, const Counts& expected) {
    uint64_t sum = 0;
    for (Rank self = 0; self < 3; ++self) {
      const auto fill = [&](CallBuilder& builder) {
        builder.all_to_all(whole(32, expected[self]), whole(0, sent[self]));
      };
      sum += build(Operation::all_to_all, fill, self).extent(self).balance;
    }
    return sum;
  };
  const Counts sent{{{1, 2, 0}, {4, 5, 6}, {7, 8, 9}}};
  EXPECT_EQ(total_balance(sent, {{{1, 4, 7}, {2, 5, 8}, {0, 6, 9}}}), 0U);
  // Rank 0 expects the right total, from the wrong senders.
  EXPECT_NE(total_balance(sent, {{{1, 7, 4}, {2, 5, 8}, {0, 6, 9}}}), 0U);
  EXPECT_NE(total_balance(sent, {{{1, 4, 7}, {2, 5, 8}, {1, 6, 9}}}), 0U);
}

}  // namespace
}  // namespace plait
