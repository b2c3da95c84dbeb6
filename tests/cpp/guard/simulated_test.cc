// The guard's protocol on simulated ranks: seeded programs on a grid of groups, with one fault
// each.

#include <gmock/gmock.h>

#include <numeric>

#include "base/environment.h"
#include "guard/guarded_job.h"

namespace plait::guard {
namespace {

using std::chrono::milliseconds;
using testing::HasSubstr;

enum class Fault : uint8_t { none, stall, mismatch, crash, cut, swap, crash_and_mismatch, count };

// Group 0 is the world. The hosts follow, and then the groups of one rank from each host.
class Scenario {
 public:
  Scenario(uint64_t seed, int hosts, int width, Fault fault)
      : random_(seed),
        hosts_(hosts),
        width_(width),
        fault_(fault),
        on_device_(random_.one_in(2)),
        mode_(random_.one_in(4) ? Mode::strict : Mode::stop),
        victim_(random_.one_in(3) ? 0 : random_.below(size())),
        programs_(size()),
        guarded_({.seed = seed,
                  .hosts = sim::hosts_of_sizes(std::vector(hosts, width)),
                  .timeout = Seconds(60)},
                 grid(), mode_) {}

  void run_and_check() {
    for (int step = 0; step < kSteps; ++step) add_step();
    inject();
    for (Rank rank = 0; rank < size(); ++rank) guarded_.start(rank, programs_[rank]);
    ASSERT_TRUE(guarded_.job().run()) << "a rank hangs:" << warnings();
    ASSERT_THAT(guarded_.job().network().violations(), testing::IsEmpty());
    for (Rank rank = 0; rank < size() && !testing::Test::HasFailure(); ++rank) {
      SCOPED_TRACE(str_format("rank {}, victim {}, on a device: {}, strict: {}", rank, victim_,
                              on_device_, mode_ == Mode::strict));
      check(rank, guarded_.outcome(rank));
    }
  }

 private:
  static constexpr int kSteps = 4;

  int size() const { return hosts_ * width_; }

  std::string warnings() {
    std::string text = str_format(" victim {}, on a device: {}, strict: {}", victim_, on_device_,
                                  mode_ == Mode::strict);
    for (const sim::SimRank& rank : guarded_.job().ranks()) {
      text += str_format("\nrank {} {}", rank.rank(), rank.finished() ? "has ended" : "hangs");
      for (const std::string& warning : rank.warnings()) text += "\n  " + warning;
      for (const std::string& line : guarded_.outcome(rank.rank()).printed) text += "\n  " + line;
    }
    return text;
  }

  std::vector<std::vector<Rank>> grid() const {
    std::vector<std::vector<Rank>> groups(1 + hosts_ + width_);
    for (Rank rank = 0; rank < size(); ++rank) {
      for (const int group : {0, 1 + rank / width_, 1 + hosts_ + rank % width_}) {
        groups[group].push_back(rank);
      }
    }
    return groups;
  }

  Call all_reduce(int64_t count) const {
    return {.operation = Operation::all_reduce,
            .type = "float32",
            .count = count,
            .on_device = on_device_};
  }

  void add(Rank rank, int group, const Call& call) {
    programs_[rank].push_back(
        {group, call, random_.one_in(8) ? random_.up_to(milliseconds(30)) : Duration()});
  }

  // Calls within hosts, then between hosts, so that corrupt data crosses groups before a step.
  void add_step() {
    for (int round = 0; round < 6; ++round) {
      Call call = all_reduce(1 + random_.below(100));
      const bool transfers = random_.one_in(4);
      for (Rank rank = 0; rank < size(); ++rank) {
        const int member = round < 3 ? rank % width_ : rank / width_;
        const int group = round < 3 ? 1 + rank / width_ : 1 + hosts_ + rank % width_;
        if (transfers) {
          call.operation = member % 2 == 0 ? Operation::send : Operation::recv;
          call.peer = member ^ 1;
          if (call.peer >= (round < 3 ? width_ : hosts_)) continue;
        }
        add(rank, group, call);
      }
    }
    for (Program& program : programs_) program.emplace_back();
    for (Rank rank = 0; rank < size(); ++rank) add(rank, 0, all_reduce(1));
  }

  void change_a_call(Rank rank) {
    Program& program = programs_[rank];
    while (true) {
      Action& action = program[random_.below(program.size())];
      if (action.group < 0) continue;
      action.call.type = "int32";
      return;
    }
  }

  void inject() {
    sim::Job& job = guarded_.job();
    sim::SimRank& victim = job[victim_];
    const Duration moment = random_.up_to(milliseconds(100));
    switch (fault_) {
      case Fault::stall:
        return job.timeline().after(moment,
                                    [&] { victim.process().stall(std::chrono::seconds(3)); });
      case Fault::mismatch:
        return change_a_call(victim_);
      case Fault::swap: {  // Its first call on its host comes before, not after, one of the world.
        for (Rank rank = 0; rank < size(); ++rank) {
          Program opening = {{0, all_reduce(1)}, {1 + rank / width_, all_reduce(1)}};
          if (rank == victim_) std::swap(opening[0], opening[1]);
          programs_[rank].insert(programs_[rank].begin(), opening.begin(), opening.end());
        }
        return;
      }
      case Fault::crash_and_mismatch: {  // Only the last host works, and the coordinator dies.
        victim_ = size() - 1;
        for (Program& program : programs_) {
          std::erase_if(program, [&](const Action& action) {
            return action.group >= 0 && action.group != hosts_;
          });
          program.push_back({.delay = std::chrono::seconds(3)});
        }
        for (Rank rank = size() - width_; rank < size(); ++rank) {
          programs_[rank].insert(programs_[rank].begin(),
                                 {{hosts_, all_reduce(1)}, {hosts_, all_reduce(1), moment}});
        }
        programs_[victim_][1].call.type = "int32";
        return job.timeline().after(moment + random_.up_to(milliseconds(60)),
                                    [&job] { job[0].transport().crash(); });
      }
      case Fault::crash:
      case Fault::cut:
        programs_[victim_].back().delay = std::chrono::seconds(30);  // So that it is missed.
        return job.timeline().after(moment, [&, this] {
          if (fault_ == Fault::crash) return victim.transport().crash();
          std::vector<Rank> host(width_);
          std::iota(host.begin(), host.end(), victim_ / width_ * width_);
          job.isolate(host);
          for (const Rank rank : host) job[rank].transport().crash();
        });
      default:
        return;
    }
  }

  void check(Rank rank, const GuardedJob::Outcome& outcome) {
    if (fault_ == Fault::none || fault_ == Fault::stall) {
      ASSERT_FALSE(outcome.failure) << outcome.failure->text;
      ASSERT_EQ(outcome.steps, kSteps);
      return;
    }
    if (fault_ == Fault::crash || fault_ == Fault::cut) {
      if (fault_ == Fault::crash ? rank == victim_ : rank / width_ == victim_ / width_) return;
      ASSERT_TRUE(outcome.failure);
      ASSERT_EQ(outcome.failure->kind, Failure::Kind::peer) << outcome.failure->text;
      ASSERT_TRUE(has_rank(outcome.failure->ranks, victim_)) << outcome.failure->text;
      return;
    }
    if (fault_ == Fault::crash_and_mismatch && rank == 0) return;
    ASSERT_FALSE(outcome.stepped_on_corrupt_data);
    ASSERT_TRUE(outcome.failure);
    if (fault_ == Fault::swap) {
      ASSERT_THAT(outcome.failure->text, HasSubstr(str_format("rank {} waits for rank", victim_)));
      return;
    }
    ASSERT_THAT(outcome.failure->text,
                testing::ContainsRegex(str_format("rank {}: [a-z_]+.int32", victim_)));
    if (fault_ == Fault::mismatch && guarded_.mismatch_made() != kNever) {
      ASSERT_LE(outcome.heard - guarded_.mismatch_made(), milliseconds(200));
    }
  }

  sim::Random random_;
  const int hosts_;
  const int width_;
  const Fault fault_;
  const bool on_device_;
  const Mode mode_;
  Rank victim_;
  std::vector<Program> programs_;
  GuardedJob guarded_;
};

constexpr int kFaults = static_cast<int>(Fault::count);

TEST(SimulatedGuard, KeepsItsPromisesOnEverySeed) {
  const int seeds = environment::integer("PLAIT_GUARD_SEEDS", 1, INT32_MAX / 2).value_or(350);
  const int first = environment::integer("PLAIT_GUARD_FIRST_SEED", 0, INT32_MAX / 2).value_or(0);
  for (int seed = first; seed < first + seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(str_format("seed {}, fault {}", seed, seed % kFaults));
    sim::Random random(seed + 1);
    Scenario(seed, 2 + random.below(3), 2 + random.below(3), Fault(seed % kFaults)).run_and_check();
  }
}

class GuardAtScale : public testing::TestWithParam<int> {};

TEST_P(GuardAtScale, KeepsItsPromisesWithEveryFault) {
  const int size = GetParam();
  if (size > 64 && environment::variable("PLAIT_LONG_TESTS").empty()) GTEST_SKIP() << "a long test";
  for (int seed = 0; seed < 3 * kFaults && !HasFailure(); ++seed) {
    SCOPED_TRACE(str_format("seed {}, fault {}", seed, seed % kFaults));
    Scenario(seed, size / 8, 8, Fault(seed % kFaults)).run_and_check();
  }
}

INSTANTIATE_TEST_SUITE_P(Ranks, GuardAtScale, testing::Values(64, 1024),
                         testing::PrintToStringParamName());

const Call kAllReduce{.operation = Operation::all_reduce, .type = "float32", .count = 1};

// Rank 1 begins only when rank 0 has made all its calls.
void run_far_ahead(GuardedJob& guarded, size_t calls, std::optional<size_t> wrong) {
  Program program(calls, {.group = 0, .call = kAllReduce, .is_awaited = false});
  guarded.start(0, program);
  program[0].delay = std::chrono::seconds(1);
  if (wrong) program[*wrong].call.count = 2;
  guarded.start(1, program);
  guarded.job().timeline().run_for(milliseconds(900));
  EXPECT_EQ(guarded.recorder(0).next_index(), calls);
  EXPECT_EQ(guarded.recorder(0).find(calls - kMaxOpenCalls - 1), nullptr);
  EXPECT_TRUE(guarded.job().run());
}

TEST(SimulatedGuard, ARankMayRunFarAhead) {
  GuardedJob guarded({.hosts = {0, 1}}, {{0, 1}}, Mode::stop);
  run_far_ahead(guarded, 3 * kMaxOpenCalls, std::nullopt);
  EXPECT_FALSE(guarded.outcome(0).failure);
  EXPECT_FALSE(guarded.outcome(1).failure);
}

TEST(SimulatedGuard, TheRollingHashCoversTheCallsThatWereDropped) {
  GuardedJob guarded({.hosts = {0, 1}}, {{0, 1}}, Mode::stop);
  run_far_ahead(guarded, 3 * kMaxOpenCalls, 5);
  ASSERT_TRUE(guarded.outcome(1).failure);
  EXPECT_THAT(guarded.outcome(1).failure->text, HasSubstr("may be in any collective from #1 on"));
}

TEST(SimulatedGuard, EventsThatAFrozenCoordinatorMissedCauseNoAlarm) {
  GuardedJob guarded({.hosts = {0, 1, 2}}, {{1, 2}}, Mode::stop);
  guarded.start(0, {{.delay = std::chrono::seconds(10)}});
  guarded.job().timeline().run_for(milliseconds(1));
  guarded.job()[0].process().stall(std::chrono::seconds(5));
  Program program(6 * kMaxOpenCalls, {.group = 0, .call = kAllReduce, .is_awaited = false});
  program.emplace_back();
  for (const Rank rank : {1, 2}) guarded.start(rank, program);
  ASSERT_TRUE(guarded.job().run());
  for (const Rank rank : {1, 2}) {
    EXPECT_EQ(guarded.outcome(rank).steps, 1);
    EXPECT_THAT(guarded.job()[rank].warnings(),
                testing::ElementsAre(HasSubstr("for the guard's coordinator, rank 0")));
  }
}

}  // namespace
}  // namespace plait::guard
