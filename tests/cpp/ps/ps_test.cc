// Runs the parameter server's tables, protocol and file readers in C++, so that the sanitizers see
// them. tests/python/ps covers their behaviour in full.

#include "plait/ps.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <numeric>
#include <random>

#include "ps/checkpoint/manifest.h"
#include "ps/store/shard.h"
#include "runtime/ranks.h"

namespace plait::ps {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<Key> first_keys(size_t count) {
  std::vector<Key> keys(count);
  std::iota(keys.begin(), keys.end(), 0);
  return keys;
}

std::vector<float> floats_of(const Array& rows) {
  const auto* const first = static_cast<const float*>(rows.data());
  return {first, first + rows.count()};
}

TableOptions counter(int64_t dim) { return {.dim = dim, .optimizer = SGD{1}, .init = Zeros{}}; }

class Ps : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directory(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  const Path folder = Path(testing::TempDir()) / ("plait-ps-" + to_hex(random_id()));
};

TEST_F(Ps, RowsMatchAMapThroughInsertsAndErases) {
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

TEST_F(Ps, KeysWithOneTagKeepTheirOwnRows) {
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

TEST_F(Ps, ThePoolsSizeChangesNoBit) {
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

TEST_F(Ps, ADeferredUpdateChangesNoBit) {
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

TEST_F(Ps, WorkersTrainSaveAndLoadInEveryModeAndLayout) {
  on_ranks(3, [&](const Group& world) {
    for (const JobOptions& options : std::vector<JobOptions>{
             {.servers = 1},
             {.servers = 2, .workers = 1, .layout = Layout::interleaved, .mode = Mode::async},
             {.layout = Layout::colocated},
             {.layout = Layout::colocated, .mode = Mode::stale}}) {
      const Job job(world, options);
      if (!job.is_worker()) continue;  // Closing serves.
      const Table table = job.table("items", counter(128));
      std::vector<Key> keys = first_keys(1500);
      const std::vector<float> gradients(keys.size() * 128, 3);
      const Prefetch upcoming = table.prefetch(keys);
      for (int step = 0; step < 2; ++step) {
        table.push(keys, gradients);
        table.push(keys, gradients);
        job.step();
        job.save(folder, {.delta = step > 0});
      }
      const float expected = -12.0F * (options.mode == Mode::sync ? 1 : job.num_workers());
      EXPECT_EQ(table.evict({.min_count = 100}), keys.size());
      job.load(folder);
      EXPECT_THAT(floats_of(upcoming.wait()), Each(expected));
      EXPECT_THAT([&] { table.push(keys, std::span(gradients).subspan(1)); },
                  ThrowsMessage<ArgumentError>(HasSubstr("need 192000 gradient values")));
    }
  });
}

TEST_F(Ps, AnExceptionAbortsTheJob) {
  on_ranks(2, [](const Group& world) {
    const auto run = [&] {
      const Job job(world);
      job.barrier();
      if (job.is_worker()) throw Error("the program failed");
      job.serve();
    };
    EXPECT_THAT(run, ThrowsMessage<Error>(HasSubstr(world.rank() == 0 ? "aborted" : "program")));
  });
}

// Flips a bit in each byte of a file in turn, and counts how often `read` throws. With `seal`, the
// file's last four bytes are set to the matching checksum each time.
int count_refusals(const Path& path, bool seal, const std::function<void()>& read) {
  std::string good(std::filesystem::file_size(path), '\0');
  std::ifstream(path).read(good.data(), std::ssize(good));
  int refusals = 0;
  for (size_t place = 0; place < good.size(); ++place) {
    std::string bad = good;
    bad[place] = static_cast<char>(bad[place] ^ (1 << place % 8));
    const uint32_t checksum = crc32c(0, std::as_bytes(std::span(bad).first(bad.size() - 4)));
    if (seal) bad.replace(bad.size() - 4, 4, reinterpret_cast<const char*>(&checksum), 4);
    std::fstream(path) << bad;
    try {
      read();
    } catch (const Error&) {
      ++refusals;
    }
  }
  std::fstream(path) << good;
  return refusals;
}

TEST_F(Ps, AnExportHasAValidHeaderEvenIfTheTablesNameIsNotUtf8) {
  const Context context({.rank = 0, .size = 1});
  const Job job(context.world(), {.layout = Layout::colocated});
  const Table table = job.table("caf\xe9", counter(2));
  table.pull(first_keys(1));
  table.export_safetensors(folder / "exported");
  std::string text;
  std::ifstream file(folder / "exported");
  std::getline(file.ignore(8), text, '\0');
  EXPECT_EQ(text,
            "{\"__metadata__\":{\"table\":\"caf\uFFFD\"},"
            R"("keys":{"dtype":"I64","shape":[1],"data_offsets":[0,8]},)"
            R"("weights":{"dtype":"F32","shape":[1,2],"data_offsets":[8,16]}}       )");
  table.import_safetensors(folder / "exported");
}

TEST_F(Ps, AManifestThatListsATableTwiceIsRefused) {
  const Context context({.rank = 0, .size = 1});
  const Job job(context.world(), {.layout = Layout::colocated});
  job.table("items", counter(2)).pull(first_keys(3));
  job.save(folder);
  Manifest manifest = Manifest::read(FileSystem::real(), folder / kManifestName);
  manifest.tables.push_back(manifest.tables.front());
  std::filesystem::remove(folder / kManifestName);
  File::create(FileSystem::real(), folder / kManifestName).write(0, manifest.encode());
  EXPECT_THAT([&] { job.load(folder); }, ThrowsMessage<Error>(HasSubstr("make no sense")));
}

TEST_F(Ps, NoChangedByteOfAFileDoesHarm) {
  const Context context({.rank = 0, .size = 1});
  const Job job(context.world(), {.layout = Layout::colocated});
  const Table table = job.table("items", {.dim = 2, .optimizer = Adam{}, .admit_after = 2});
  table.pull(first_keys(5));
  const std::vector<float> rows = floats_of(table.pull(first_keys(3)));
  job.save(folder);
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const auto load = [&] { job.load(folder); };
    EXPECT_EQ(count_refusals(entry.path(), false, load), entry.file_size());
    if (entry.path().extension() == ".rows") continue;
    EXPECT_GT(count_refusals(entry.path(), true, load), 60);
  }
  const Path exported = folder / "exported";
  table.export_safetensors(exported);
  EXPECT_GT(count_refusals(exported, false, [&] { table.import_safetensors(exported); }), 100);
  job.load(folder);
  EXPECT_EQ(floats_of(table.pull(first_keys(3))), rows);
}

}  // namespace
}  // namespace plait::ps
