// Runs the checkpoints' C++ interface, their file work and their readers, so that the sanitizers
// see them. tests/python/ps covers their behaviour in full.

#include <gmock/gmock.h>

#include <atomic>
#include <fstream>
#include <thread>

#include "plait/ps_checkpoint.h"
#include "ps/checkpoint/chain.h"
#include "ps/checkpoint/crc32c.h"
#include "ps/checkpoint/pending_save.h"
#include "runtime/ranks.h"
#include "tables.h"

namespace plait::ps {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Checkpoints : public FolderTest {
 protected:
  const TableOptions options = counter(3);
};

// The real disk without its syncs. It counts its calls, and fails from call number `fail_at` on.
class FailingDisk final : public FileSystem {
 public:
  std::unique_ptr<Handle> open(const Path& path) override { return next().open(path); }
  std::unique_ptr<Handle> create(const Path& path) override {
    return std::make_unique<Unsynced>(next().create(path));
  }
  bool exists(const Path& path) override { return next().exists(path); }
  void rename(const Path& from, const Path& to) override { next().rename(from, to); }
  void remove(const Path& path) override { next().remove(path); }
  std::vector<std::string> list(const Path& folder) override {
    ++lists;
    return next().list(folder);
  }
  void make_folder(const Path& folder) override { next().make_folder(folder); }
  void sync_folder(const Path&) override { next(); }
  uint64_t random_id() override { return real().random_id(); }

  size_t calls = 0, lists = 0, fail_at = SIZE_MAX;

 private:
  struct Unsynced final : Handle {
    explicit Unsynced(std::unique_ptr<Handle> opened) : file(std::move(opened)) {}
    uint64_t size_bytes() const override { return file->size_bytes(); }
    void read(uint64_t offset, std::span<std::byte> bytes) const override {
      file->read(offset, bytes);
    }
    void write(uint64_t offset, Bytes bytes) override { file->write(offset, bytes); }
    void sync() override {}
    std::unique_ptr<Handle> file;
  };

  FileSystem& next() {
    if (calls++ >= fail_at) throw Error("the disk has failed");
    return real();
  }
};

// Saves one empty table, and `value` as the state.
void save_value(FileSystem& files, const Path& folder, bool delta, const std::string& value) {
  const uint64_t last_id = delta ? read_latest(FileSystem::real(), folder).id : 0;
  PendingSave save(files, folder, {.tables = {{"t", TableSpec::from("t", {.dim = 1})}}}, delta,
                   {last_id});
  save.begin(State{{"value", value}});
  File::create(files, folder / save.plan().tables[0].file_name({save.plan().id}, 0));
  save.commit({{RowFile{}}});
}

TEST_F(Checkpoints, ADeltaDoesTheSameWorkHoweverLongTheChain) {
  FailingDisk disk;
  save_value(disk, folder, /*delta=*/false, "first");
  const auto cost = [&] {
    disk.calls = disk.lists = 0;
    save_value(disk, folder, /*delta=*/true, "later");
    return std::tuple(disk.calls, disk.lists, file_size(folder / kManifestName));
  };
  cost();
  const auto second = cost();
  EXPECT_EQ(std::get<1>(second), 0);
  for (int i = 0; i < 30; ++i) EXPECT_EQ(cost(), second);
  EXPECT_EQ(inspect(folder).deltas, 32);
}

TEST_F(Checkpoints, ASaveThatStopsAtAnyCallIsAtomicAndTheNextRemovesItsFiles) {
  for (const bool delta : {false, true}) {
    for (size_t stop = 0;; ++stop) {
      FailingDisk sound, failing;
      save_value(sound, folder, /*delta=*/false, "older");
      save_value(sound, folder, /*delta=*/true, "old");
      failing.fail_at = stop;
      std::vector<std::string> allowed = {"new"};
      try {
        save_value(failing, folder, delta, "new");
      } catch (const Error&) {
        allowed.emplace_back("old");
      }
      EXPECT_THAT(allowed, testing::Contains(ReadOnlyCheckpoint(folder).state()->at("value")));
      save_value(sound, folder, /*delta=*/true, "next");
      const CheckpointReport report = inspect(folder);
      EXPECT_THAT(report.problems, testing::IsEmpty());
      // Each save has a manifest and a row file, and the last one the state.
      EXPECT_EQ(sound.list(folder).size(), 2 * (report.deltas + 1) + 1) << stop;
      if (failing.calls <= stop) break;
    }
  }
}

TEST_F(Checkpoints, ALoadGivesStateAndTablesOrFailsOnAllWorkers) {
  on_ranks(2, [&](const Group& world) {
    const std::vector<Key> keys = {4};
    State state{{"rank", std::to_string(world.rank())}, {"binary", std::string("\0\xff", 2)}};
    {
      const Job job(world, {.layout = Layout::colocated});
      job.table("t", options).push(keys, std::vector<float>(3, 2));
      job.step();
      job.save(folder, {.state = [&] { return state; }});
    }
    const Job job(world, {.layout = Layout::colocated});
    const auto refuse = [&](const State&) {
      if (world.rank() == 1) throw std::out_of_range("no such layer");
    };
    EXPECT_THAT([&] { job.load(folder, {.restore = refuse}); },
                ThrowsMessage<std::exception>(HasSubstr("no such layer")));
    EXPECT_TRUE(job.tables().empty());
    job.load(folder, {});  // Empty braces must not be ambiguous.
    EXPECT_EQ(job.load(folder, LoadOptions{}),
              (State{{"rank", "0"}, {"binary", state.at("binary")}}));
    EXPECT_THAT(floats_of(job.tables().at("t").pull(keys)), testing::ElementsAre(-2, -2, -2));
  });
}

TEST_F(Checkpoints, PullsSeeWholeVersionsDuringRefreshes) {
  const Context context({.rank = 0, .size = 1});
  const Job job(context.world(), {.layout = Layout::colocated});
  const Table table = job.table("t", options);
  const std::vector<Key> keys = first_keys(20'000);
  job.save(folder);
  const ReadOnlyCheckpoint served(folder, {.follow = true, .interval = Seconds(0.001)});
  std::atomic<bool> done = false;
  std::thread puller([&] {
    while (!done) {
      const std::vector<float> rows = floats_of(served.pull("t", keys));
      ASSERT_EQ(std::ranges::count(rows, rows[0]), rows.size());
    }
  });
  for (int step = 1; step <= 6; ++step) {
    table.push(keys, std::vector<float>(keys.size() * 3, 1));
    job.step();
    if (step == 2) table.evict({.min_count = 1});
    job.save(folder, {.delta = step != 4});
    served.refresh();
    EXPECT_EQ(served.table("t").size, table.size());
  }
  done = true;
  puller.join();
  EXPECT_EQ(std::ranges::count(floats_of(served.pull("t", keys)), -4), 3 * keys.size());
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

TEST_F(Checkpoints, AnExportHasAValidHeaderEvenIfTheTablesNameIsNotUtf8) {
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

TEST_F(Checkpoints, AManifestThatListsATableTwiceIsRefused) {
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

TEST_F(Checkpoints, NoChangedByteOfAFileDoesHarm) {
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

TEST_F(Checkpoints, NoChangedByteOfASealedManifestHarmsTheReaders) {
  const Context context({.rank = 0, .size = 1});
  const Job job(context.world(), {.layout = Layout::colocated});
  const std::vector<Key> keys = {0, 1, 2};
  job.table("sparse", options).pull(std::span(keys).first(2));
  job.table("dense", {.dim = 3, .rows = 3, .weight_type = WeightType::bfloat16});
  job.save(folder);
  job.save(folder, {.delta = true, .state = [] { return State{{"a", "text"}}; }});
  const auto read = [&] {
    inspect(folder);
    ReadOnlyCheckpoint(folder).pull({{"sparse", keys}, {"dense", keys}});
  };
  EXPECT_GT(count_refusals(folder / kManifestName, /*seal=*/true, read), 200);
}

}  // namespace
}  // namespace plait::ps
