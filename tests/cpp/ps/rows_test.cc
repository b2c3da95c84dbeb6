// The rows' arithmetic and storage without a job: the row map, deferred updates, bfloat16 weights,
// weight decay, the memory of dense shards, and the keys of texts.

#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <random>

#include "base/memory_limit.h"
#include "ps/store/shard.h"
#include "tables.h"

namespace plait::ps {
namespace {

TEST(RowMap, RowsMatchAMapThroughInsertsAndErases) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  RowMap rows(1);
  std::map<Key, float> expected;
  std::vector<RowMap::Hint> hints(30'000);
  for (int round = 0; round < 6; ++round) {
    for (int i = 0; i < 20'000; ++i) {
      const Key key = static_cast<Key>(random() % 30'000) << 40;
      if (round % 3 == 2) {
        rows.erase(key);
        expected.erase(key);
      } else if (expected.emplace(key, i).second) {
        rows.insert(key).values()[0] = static_cast<float>(i);
      }
    }
    rows.shrink();
    ASSERT_EQ(rows.size(), expected.size());
    std::vector<Key> keys = first_keys(30'000);
    for (Key& key : keys) key <<= 40;
    const auto check = [&](size_t i, Row* row) {
      ASSERT_EQ(row != nullptr, expected.contains(keys[i]));
      if (row == nullptr) return;
      ASSERT_EQ(row->values()[0], expected[keys[i]]);
    };
    rows.visit(keys, hints.data(), 20, check);  // With the hints of the round before.
    std::ranges::fill(hints, RowMap::kNoHint);
    rows.fill_hints(keys, hints.data());
    rows.visit(keys, hints.data(), 20, check);
  }
}

TEST(RowMap, KeysWithOneTagKeepTheirOwnRows) {
  std::map<uint64_t, Key> key_of_tag;
  std::array<Key, 2> twins{};
  for (Key key = 0; twins[1] == 0; ++key) {
    if (hash_key(key) % 16 != 0) continue;
    const auto [entry, added] = key_of_tag.emplace(hash_key(key) >> 32, key);
    if (!added) twins = {entry->second, key};
  }
  RowMap rows(0);
  const Row* const first = &rows.insert(twins[0]);
  std::array<RowMap::Hint, 2> hints = {RowMap::kNoHint, RowMap::kNoHint};
  rows.fill_hints(twins, hints.data());
  rows.visit(twins, hints.data(), 16,
             [&](size_t i, Row* row) { EXPECT_EQ(row, i == 0 ? first : nullptr); });
  rows.insert(twins[1]);
  hints.fill(RowMap::kNoHint);
  rows.fill_hints(twins, hints.data());
  rows.visit(twins, hints.data(), 16, [&](size_t i, Row* row) { EXPECT_EQ(row, &rows.at(i)); });
  rows.erase(twins[0]);
  EXPECT_EQ(rows.find(twins[0]), nullptr);
  EXPECT_EQ(rows.find(twins[1]), first);
}

TEST(Shard, ThePoolsSizeChangesNoBit) {
  const auto train = [](const Optimizer& optimizer, int threads) {
    Pool pool({.threads = threads});
    const TableSpec spec = TableSpec::from("t", {.dim = 37, .optimizer = optimizer});
    Shard shard("t", spec, {pool, RowKernels::for_isa(best_isa())});
    const std::vector<Key> keys = first_keys(2000);
    std::vector<float> rows(keys.size() * 37);
    for (uint64_t step = 0; step < 3; ++step) {
      EXPECT_EQ(shard.pull(std::span(keys).first(500 * (step + 2)), rows.data(), true, step), 0);
      EXPECT_EQ(shard.push(keys, rows.data(), shard.begin_update(0.5), step), 0);
    }
    return rows;
  };
  for (const Optimizer& each :
       std::vector<Optimizer>{SGD{}, Adagrad{}, RowwiseAdagrad{}, Adam{}, Ftrl{}}) {
    EXPECT_EQ(train(each, 1), train(each, 3));
  }
}

TEST(Shard, ADeferredUpdateChangesNoBit) {
  constexpr size_t kDim = 5;
  Pool pool({.threads = 2});
  const BufferPool buffers(0);
  const TableSpec spec = TableSpec::from("t", {.dim = kDim, .optimizer = Adam{}, .admit_after = 2});
  Shard prompt("t", spec, {pool, RowKernels::for_isa(best_isa())});
  Shard lazy("t", spec, {pool, RowKernels::for_isa(best_isa())});
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<Key> all = first_keys(5000);
  for (uint64_t step = 0; step < 30; ++step) {
    std::ranges::shuffle(all, random);
    const std::span keys = std::span(all).first(1 + random() % 2000);
    std::vector<float> expected(keys.size() * kDim);
    EXPECT_EQ(prompt.pull(keys, expected.data(), true, step), 0);

    const RowChunk chunk(buffers.take(RowChunk::size_bytes(keys.size(), kDim)), keys.size());
    std::ranges::copy(keys, chunk.keys.begin());
    lazy.apply_deferred(random() % 200);
    lazy.apply_deferred_for(keys);
    EXPECT_EQ(lazy.pull(keys, chunk.values, true, step), 0);
    ASSERT_TRUE(std::ranges::equal(std::span(chunk.values, expected.size()), expected)) << step;

    EXPECT_EQ(prompt.push(keys, expected.data(), prompt.begin_update(1), step), 0);
    while (lazy.apply_deferred(300)) continue;
    lazy.defer_push({chunk}, lazy.begin_update(1), step);
  }
}

// One shard of a table, with all keys below `count`.
struct TestShard {
  TestShard(const TableOptions& options, size_t count, Isa isa = best_isa(), int threads = 1)
      : pool({.threads = threads}),
        shard("t", TableSpec::from("t", options), {pool, RowKernels::for_isa(isa)}),
        keys(count),
        size(count * options.dim) {
    std::iota(keys.begin(), keys.end(), 0);
  }

  std::vector<float> pull(bool create = true) {
    std::vector<float> weights(size);
    EXPECT_EQ(shard.pull(keys, weights.data(), create, 0), 0);
    return weights;
  }
  void push(const std::vector<float>& gradients, double scale = 1) {
    EXPECT_EQ(shard.push(keys, gradients.data(), shard.begin_update(scale), 0), 0);
  }
  void assign(const std::vector<float>& weights) {
    EXPECT_EQ(shard.assign(keys, weights.data(), 0), 0);
  }
  // The bits of all rows from their `first` float on.
  std::vector<uint32_t> stored(size_t first = 0) const {
    std::vector<uint32_t> bits;
    for (const Key key : keys) {
      for (size_t i = first; i < shard.spec().shape.row_floats(); ++i) {
        bits.push_back(std::bit_cast<uint32_t>(shard.rows.find(key)->values()[i]));
      }
    }
    return bits;
  }

  Pool pool;
  Shard shard;
  std::vector<Key> keys;
  size_t size;
};

TableOptions in_bfloat16(TableOptions options) {
  options.weight_type = WeightType::bfloat16;
  return options;
}

std::vector<float> random_floats(size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

std::vector<Optimizer> optimizers_with_and_without_decay() {
  return {SGD{0.1},
          SGD{.lr = 0.1, .weight_decay = 0.3},
          Adagrad{.lr = 0.1, .initial_accumulator_value = 0.5},
          Adagrad{.lr = 0.1, .weight_decay = 0.3},
          RowwiseAdagrad{0.1},
          RowwiseAdagrad{.lr = 0.1, .weight_decay = 0.3},
          Adam{0.1},
          Adam{.lr = 0.1, .weight_decay = 0.3},
          Adam{.lr = 0.1, .weight_decay = 0.3, .decoupled_weight_decay = true},
          Ftrl{}};
}

TEST(BFloat16Rows, AnUpdateGivesANeighbourOfTheFloat32ResultAndTheSameState) {
  for (const Optimizer& optimizer : optimizers_with_and_without_decay()) {
    for (const int64_t dim : {1, 37, 256, 531}) {
      const TableOptions options{.dim = dim, .optimizer = optimizer, .init = Normal{0, 1}};
      TestShard narrow(in_bfloat16(options), 5);
      TestShard wide(options, 5);
      const std::vector<float> unstored = narrow.pull(/*create=*/false);
      ASSERT_EQ(narrow.pull(), unstored);
      wide.assign(unstored);
      for (TestShard* each : {&narrow, &wide}) each->push(random_floats(wide.size, 1), 0.5);
      const std::vector<float> rounded = narrow.pull(), exact = wide.pull();
      for (size_t i = 0; i < exact.size(); ++i) {
        const uint32_t below = std::bit_cast<uint32_t>(exact[i]) & 0xffff0000U;
        ASSERT_THAT(std::bit_cast<uint32_t>(rounded[i]), testing::AnyOf(below, below + 0x10000));
      }
      ASSERT_EQ(narrow.stored((dim + 1) / 2), wide.stored(dim));
    }
  }
}

TEST(BFloat16Rows, NeitherInstructionSetsNorThreadsChangeABit) {
  const auto train = [](const TableOptions& options, Isa isa, int threads) {
    TestShard table(options, 70, isa, threads);
    for (uint64_t step = 0; step < 2; ++step) table.push(random_floats(table.size, step), 0.25);
    return table.stored();
  };
  for (const Optimizer& optimizer : optimizers_with_and_without_decay()) {
    const TableOptions wide{.dim = 293, .optimizer = optimizer};
    for (const TableOptions& options : {wide, in_bfloat16(wide)}) {
      const std::vector<uint32_t> expected = train(options, Isa::baseline, 1);
      ASSERT_EQ(train(options, best_isa(), 3), expected);
      ASSERT_EQ(train(options, std::min(best_isa(), Isa::avx2), 1), expected);
    }
  }
}

// Each update is 1/64 of the gap between two bfloat16s, so rounding to nearest would lose all.
TEST(BFloat16Rows, TinyUpdatesAddUpIndependentlyInEachRowAndColumn) {
  constexpr size_t kSide = 300;  // Rows and columns.
  constexpr int kSteps = 64;
  constexpr double kGap = 0x1p-7;
  for (const float start : {1.5F, -1.5F}) {
    TestShard table(in_bfloat16({.dim = kSide, .optimizer = SGD{1}, .init = Normal{start, 0}}),
                    kSide);
    for (int i = 0; i < kSteps; ++i) table.push(std::vector<float>(table.size, -kGap / kSteps));
    const std::vector<float> weights = table.pull();
    std::vector<double> means(2 * kSide);  // Of each row, and then of each column.
    double mean = 0, variance = 0;
    size_t repeats = 0;  // Of a column in the next block of the kernel.
    for (size_t i = 0; i < weights.size(); ++i) {
      const double gaps = (weights[i] - start) / kGap;
      means[i / kSide] += gaps / kSide;
      means[kSide + i % kSide] += gaps / kSide;
      mean += gaps / (kSide * kSide);
      variance += (gaps - 1) * (gaps - 1) / (kSide * kSide);
      repeats += i % kSide >= 256 && weights[i] == weights[i - 256] ? 1 : 0;
    }
    // The moves are binomial. These bounds are 5 standard deviations.
    EXPECT_NEAR(mean, 1, 0.017);
    EXPECT_NEAR(variance, 1 - 1.0 / kSteps, 0.03);
    EXPECT_THAT(means, testing::Each(testing::DoubleNear(1, 0.29)));
    EXPECT_LT(repeats, (kSide - 256) * kSide / 2);
  }
}

TEST(BFloat16Rows, AssignedWeightsRoundToNearestAndNoFiniteOneBecomesInfinite) {
  constexpr float kHuge = std::numeric_limits<float>::max(), kLargest = 0x1.fep127F;
  TestShard table(in_bfloat16({.dim = 5, .optimizer = SGD{1}}), 1);
  table.assign({0x1.01p0F, 0x1.03p0F, -0x1.0101p0F, kHuge, -kHuge});
  ASSERT_THAT(table.pull(), testing::ElementsAre(1, 0x1.04p0F, -0x1.02p0F, kLargest, -kLargest));
  for (int i = 0; i < 50; ++i) table.push({0, 0, 0, kLargest - kHuge, kHuge - kLargest});
  EXPECT_THAT(table.pull(), testing::ElementsAre(1, 0x1.04p0F, -0x1.02p0F, kLargest, -kLargest));
  table.push(
      {0, 0, 0, -kHuge, std::bit_cast<float>(0x7fffffffU)});  // Not finite in float32 either.
  EXPECT_TRUE(std::isinf(table.pull()[3]));
  EXPECT_TRUE(std::isnan(table.pull()[4]));
}

TEST(BFloat16Rows, TheHalfFloatAfterAnOddNumberOfWeightsIsZeroInReusedMemory) {
  const TableSpec spec = TableSpec::from("t", in_bfloat16({.dim = 1, .init = Normal{1, 0}}));
  const RowKernels& kernels = RowKernels::for_isa(best_isa());
  const float one = 1;
  float drawn = -3, assigned = -3;
  kernels.initialize_stored(spec, /*row_seed=*/0, &drawn);
  kernels.write_weights(spec.shape, &one, &assigned);
  EXPECT_EQ(std::bit_cast<uint32_t>(drawn), 0x3f80);
  EXPECT_EQ(std::bit_cast<uint32_t>(assigned), 0x3f80);
}

TEST(DenseShard, IsRefusedIfTheHostCannotHoldItAndItsNeighbours) {
  Pool pool({.threads = 1});
  const TableSpec spec = TableSpec::from("t", {.dim = 1020, .init = Zeros{}, .rows = 1 << 14});
  ShardContext context{pool, RowKernels::for_isa(best_isa())};  // The shard takes 64 MiB.
  EXPECT_EQ(Shard("t", spec, context).rows.size(), 1 << 14);
  context.neighbours.resize(host_memory_bytes() >> 26);
  EXPECT_THAT([&] { Shard("t", spec, context); },
              testing::ThrowsMessage<ArgumentError>(testing::HasSubstr("on the host of server 0")));
}

// These are XXH64's values, from its reference library.
TEST(HashToKey, NeverChanges) {
  EXPECT_EQ(hash_to_key(""), static_cast<Key>(0xef46db3751d8e999));
  EXPECT_EQ(hash_to_key("user-42"), 4142921581652311169);
  EXPECT_EQ(hash_to_key(std::string(79, 'x'), -7), 5326789555125529298);
}

}  // namespace
}  // namespace plait::ps
