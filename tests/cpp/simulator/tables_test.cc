#include <gmock/gmock.h>

#include <cstdio>

#include "base/text.h"
#include "simulator/seeds.h"
#include "simulator/tables_scenario.h"

namespace plait::sim::tables {
namespace {

TEST(Tables, KeepEveryPromise) {
  const bool has_faults = numbers_in("PLAIT_SIM_FAULTS") != std::vector<int64_t>{0};
  const auto [first, last] = seed_range(600);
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
}

TEST(Tables, ASeedGivesOneTrace) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    EXPECT_EQ(run_seed(seed, true).digest, run_seed(seed, true).digest) << seed;
  }
}

}  // namespace
}  // namespace plait::sim::tables
