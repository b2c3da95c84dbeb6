#include <gmock/gmock.h>

#include <cstdio>

#include "base/text.h"
#include "simulator/seeds.h"
#include "simulator/tables_scenario.h"

namespace plait::sim::tables {
namespace {

constexpr int kDefaultSeeds = 600;

TEST(Tables, KeepEveryPromise) {
  const bool has_faults = numbers_in("PLAIT_SIM_FAULTS") != std::vector<int64_t>{0};
  const auto [first, last] = seed_range(kDefaultSeeds);
  Counts all;
  int failed = 0;
  for (int64_t seed = first; seed <= last && failed < 20; ++seed) {
    const Outcome outcome = run_seed(seed, has_faults);
    for (const auto& [name, count] : outcome.counts) all[name] += count;
    if (outcome.problems.empty()) continue;
    ++failed;
    ADD_FAILURE() << "PLAIT_SIM_SEEDS=" << seed << ": " << outcome.problems[0] << "\n  and "
                  << outcome.problems.size() - 1 << " more\n  " << outcome.setting;
  }
  for (const auto& [name, count] : all) std::puts(str_format("{:>10} {}", count, name).c_str());
  if (!has_faults || last - first + 1 < kDefaultSeeds) return;
  const auto expect_reached = [&](std::initializer_list<const char*> events) {
    for (const char* const event : events) {
      EXPECT_GT(all[event], 0) << "the seeds no longer reach " << event;
    }
  };
  expect_reached({"crashes", "crashes in a send", "cuts", "servers that give up",
                  "silent servers left out", "ranks told that they are left out",
                  "requests after a failover", "entries of resumed logs", "filled replicas checked",
                  "pushes lent on", "waits for room", "refusals by max_bytes"});
  expect_reached({"deltas", "loads", "failed saves", "failed loads", "saves retried",
                  "failed disk calls", "writes to a full disk", "loads after a power loss"});
  expect_reached({"jobs compared with the reference", "jobs checked by the ledger",
                  "jobs that outlived a cut", "replicas that left out a worker", "leaders lost",
                  "errors for lost rows", "errors for too few workers"});
  EXPECT_GT(all["fills begun"], all["fills ended"]) << "no fill is interrupted";
  if (last - first < 10 * kDefaultSeeds) return;  // About one seed in a hundred has each of these.
  expect_reached({"keys refused during a fill", "failed entries", "failovers in a load",
                  "minorities", "mappings of a dead worker"});
}

TEST(Tables, ASeedGivesOneTrace) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    EXPECT_EQ(run_seed(seed, true).digest, run_seed(seed, true).digest) << seed;
  }
}

}  // namespace
}  // namespace plait::sim::tables
