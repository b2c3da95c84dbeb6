#include <gmock/gmock.h>

#include <cstdio>
#include <numeric>
#include <set>

#include "simulator/call_checker.h"
#include "simulator/scenario.h"
#include "simulator/seeds.h"

namespace plait::sim {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

ScenarioOptions scenario_options() {
  ScenarioOptions options;
  for (const int64_t hosts : numbers_in("PLAIT_SIM_MAX_SITES")) options.max_hosts = hosts;
  for (const int64_t size : numbers_in("PLAIT_SIM_SITES")) options.host_sizes.push_back(size);
  options.faults = numbers_in("PLAIT_SIM_FAULTS") != std::vector<int64_t>{0};
  return options;
}

// Runs the seeds of PLAIT_SIM_SEEDS, or else the first `count`, and adds up what happened.
Outcome run_seeds(int count, const ScenarioOptions& options) {
  const auto [first, last] = seed_range(count);
  Outcome all;
  int failed = 0;
  for (int64_t seed = first; seed <= last && failed < 10; ++seed) {
    const Outcome outcome = run_scenario(seed, options);
    all.calls += outcome.calls;
    all.mismatches += outcome.mismatches;
    all.errors += outcome.errors;
    all.subgroups += outcome.subgroups;
    all.refusals += outcome.refusals;
    all.shrinks += outcome.shrinks;
    all.syncs += outcome.syncs;
    all.rpcs += outcome.rpcs;
    if (outcome.problems.empty()) continue;
    ++failed;
    ADD_FAILURE() << "PLAIT_SIM_SEEDS=" << seed << " (" << outcome.setting << ")\n  "
                  << outcome.problems[0] << "\n  and " << outcome.problems.size() - 1 << " more";
  }
  std::puts(
      str_format("{} calls, {} mismatches, {} errors, {} subgroups, {} shrinks, {} syncs, {} RPCs",
                 all.calls, all.mismatches, all.errors, all.subgroups, all.shrinks, all.syncs,
                 all.rpcs)
          .c_str());
  return all;
}

TEST(Seeds, KeepEveryPromise) {
  const Outcome all = run_seeds(1000, scenario_options());
  if (!numbers_in("PLAIT_SIM_SEEDS").empty() || !scenario_options().faults) return;
  for (const uint64_t count :
       {all.mismatches, all.errors, all.subgroups, all.shrinks, all.syncs, all.rpcs}) {
    EXPECT_GT(count, 100) << "the seeds no longer reach one kind of event";
  }
}

TEST(Seeds, DamagedMessagesCauseNoCrashAndNoHang) {
  ScenarioOptions options = scenario_options();
  options.damage = true;
  const Outcome all = run_seeds(500, options);
  if (numbers_in("PLAIT_SIM_SEEDS").empty()) {
    EXPECT_GT(all.refusals, 20);
  }
}

TEST(Seeds, EachGivesOneTraceOfItsOwn) {
  std::set<uint64_t> digests;
  for (uint64_t seed = 0; seed < 50; ++seed) {
    const uint64_t digest = run_scenario(seed, scenario_options()).digest;
    EXPECT_EQ(run_scenario(seed, scenario_options()).digest, digest) << "seed " << seed;
    digests.insert(digest);
  }
  EXPECT_EQ(digests.size(), 50);
}

SimRank::Program await(std::shared_ptr<PendingGroup> forming) {
  co_await formed(*forming);
  co_return true;
}

SimRank& apply(Job& job, Process process) {
  SimRank& rank = job.start(std::move(process));
  rank.spawn(await(rank.joining()));
  return rank;
}

TEST(Admission, RefusesAnotherProtocolVersionOnAllRanks) {
  Job job({.hosts = {0, 0, 0}});
  for (Rank rank = 0; rank < 3; ++rank) {
    Process process = job.describe(rank);
    if (rank == 2) process.protocol_version = kProtocolVersion + 1;
    apply(job, process);
  }
  ASSERT_TRUE(job.run(1500ms));
  for (const SimRank& rank : job.ranks()) {
    ASSERT_TRUE(rank.joining()->failure);
    EXPECT_EQ(rank.joining()->failure->kind, Failure::Kind::mismatch);
    EXPECT_THAT(rank.joining()->failure->text,
                HasSubstr(str_format(
                    "rank 2 (host host0, pid 1002) is refused: it speaks protocol version {}",
                    kProtocolVersion + 1)));
  }
}

TEST(Admission, RefusesARestartedProcess) {
  Job job({.hosts = {0, 0, 0}});
  job.form_world();
  job[1].transport().crash();
  job.timeline().run_for(1s);
  const SimRank& again = apply(job, job.describe(1));
  ASSERT_TRUE(job.run(1s));
  ASSERT_TRUE(again.joining()->failure);
  EXPECT_THAT(again.joining()->failure->text, HasSubstr("a new incarnation of rank 1"));
}

// Each rank's new group, or nothing, after `isolated` were cut off from the rest and all shrank.
std::vector<std::vector<Rank>> shrink_apart(uint64_t seed, const std::vector<int>& host_sizes,
                                            const std::vector<Rank>& isolated) {
  Job job({.seed = seed, .hosts = hosts_of_sizes(host_sizes)});
  job.form_world();
  job.isolate(isolated);
  job.timeline().run_for(job.timeline().random().up_to(1s));
  std::vector<std::shared_ptr<PendingGroup>> attempts;
  for (SimRank& rank : job.ranks()) {
    rank.spawn(await(attempts.emplace_back(rank.shrink(rank.world()))));
  }
  EXPECT_TRUE(job.run(10s));
  std::vector<std::vector<Rank>> groups;
  for (const auto& attempt : attempts) {
    groups.push_back(attempt->group ? attempt->group->channel().members() : std::vector<Rank>());
    if (attempt->failure) {
      EXPECT_THAT(attempt->failure->text, HasSubstr("only a majority"));
    }
  }
  return groups;
}

TEST(Shrink, OnlyTheMajorityGoesOnWhenLinksAreCut) {
  const auto majority = ElementsAre(2, 3, 4);
  for (uint64_t seed = 0; seed < 20; ++seed) {
    EXPECT_THAT(shrink_apart(seed, {2, 1, 2}, {0, 1}),
                ElementsAre(IsEmpty(), IsEmpty(), majority, majority, majority));
  }
}

TEST(Shrink, NeitherHalfGoesOn) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    EXPECT_THAT(shrink_apart(seed, {2, 2}, {0, 1}), testing::Each(IsEmpty()));
  }
}

// Rank 1 fences its stalled peer on the same host, rank 0, and goes on alone (see
// cluster/groups/shrink.h). Rank 2 is cut off from rank 1. If rank 0 sent rank 2 its view before it
// read rank 1's, those two would form a second group.
TEST(Shrink, AFencedRankFormsNoGroupWithAnotherHost) {
  int fenced = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    Job job({.seed = seed, .hosts = {0, 0, 1}});
    job.form_world();
    job.network().cut(job[1].transport(), job[2].transport());
    const auto shrink = [&](Rank rank, const std::vector<Rank>& exclude) {
      const auto attempt = job[rank].shrink(job[rank].world(), exclude);
      job[rank].spawn(await(attempt));
      return attempt;
    };
    job[0].process().stall(1ms + job.timeline().random().up_to(1ms));
    const auto remote = shrink(2, {1});
    job.timeline().run_for(1ms);
    const auto alone = shrink(1, {0, 2});
    shrink(0, {1});
    ASSERT_TRUE(job.run(10s));
    EXPECT_FALSE(alone->group && remote->group) << "seed " << seed;
    fenced += alone->group ? 1 : 0;
  }
  EXPECT_GT(fenced, 20);
}

}  // namespace
}  // namespace plait::sim
