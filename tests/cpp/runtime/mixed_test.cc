// Features together: seeded programs on ranks that are threads, and on ranks that are processes.
// PLAIT_MIXED_SEEDS chooses one seed, or a range such as 0-999.

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "base/text.h"
#include "runtime/mixed_rank.h"
#include "runtime/one_address.h"
#include "runtime/ranks.h"

namespace plait::mixed {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): the environment is used only while there is one thread.

// Runs those of PLAIT_MIXED_SEEDS, or else `count` seeds from `first`.
void for_each_seed(int first, int count, const std::function<Features(uint64_t)>& draw,
                   const std::function<void(int, const Plan&)>& run) {
  constexpr int kRounds = 4;
  int last = first + count - 1;
  if (const char* const chosen = std::getenv("PLAIT_MIXED_SEEDS")) {
    char* rest = nullptr;
    first = last = static_cast<int>(std::strtol(chosen, &rest, 10));
    if (*rest == '-') last = static_cast<int>(std::strtol(rest + 1, nullptr, 10));
  }
  for (int seed = first; seed <= last && !testing::Test::HasFailure(); ++seed) {
    const Features features = draw(seed);
    // Before the run, since a sanitizer's report or a crash does not say it.
    std::puts(str_format("PLAIT_MIXED_SEEDS={}: {}", seed, features.describe()).c_str());
    std::fflush(nullptr);
    run(seed, Plan(seed, features, kRounds));
  }
}

// The ranks before `sharing` are on one host, and each of the others on a host of its own.
void choose_hosts(Rank rank, int sharing, int size) {
  if (sharing >= size) return;
  ::setenv("PLAIT_TRANSPORT", "tcp", 1);
  ::setenv("PLAIT_IFNAME", "lo", 1);
  if (rank >= sharing) ::setenv("PLAIT_SHM", "0", 1);
}

// NOLINTEND(concurrency-mt-unsafe)

// Rank 0 writes its bootstrap info to the pipe once for each rank, in records of one size.
std::string pass_bootstrap_info(const std::array<int, 2>& pipe, Rank rank, int size,
                                const std::string& own) {
  std::array<char, 1024> record{};
  own.copy(record.data(), record.size() - 1);
  for (int copies = rank == 0 ? size : 0; copies > 0; --copies) {
    EXPECT_EQ(::write(pipe[1], record.data(), record.size()), std::ssize(record));
  }
  EXPECT_EQ(::read(pipe[0], record.data(), record.size()), std::ssize(record));
  return record.data();
}

void play_in_processes(const Plan& plan, int sharing) {
  std::array<int, 2> pipe{};
  ASSERT_EQ(::pipe(pipe.data()), 0);
  std::vector<pid_t> children;
  for (Rank rank = 0; rank < plan.size; ++rank) {
    children.push_back(::fork());
    if (children.back() != 0) continue;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    choose_hosts(rank, sharing, plan.size);
    on_threads(1, [&](int) {
      const auto broadcast = [&](const std::string& own) {
        return pass_bootstrap_info(pipe, rank, plan.size, own);
      };
      play(plan, Context({rank, plan.size, Seconds(60), broadcast}));
    });
    std::fflush(nullptr);
    ::_exit(testing::Test::HasFailure() ? 1 : 0);
  }
  for (const pid_t child : children) {
    int status = -1;
    EXPECT_TRUE(child > 0 && ::waitpid(child, &status, 0) == child);
    EXPECT_EQ(status, 0) << "the wait status of process " << child;
  }
  for (const int fd : pipe) ::close(fd);
}

void play_on_threads(int /*seed*/, const Plan& plan) {
  const OneAddress one_address;
  run_ranks(plan.size, [&](const Context& context) { play(plan, context); });
}

TEST(MixedFeatures, OnThreads) { for_each_seed(0, 10, draw_features, play_on_threads); }

TEST(MixedFeatures, OnProcesses) {
  for_each_seed(100, 6, draw_features, [](int seed, const Plan& plan) {
    play_in_processes(plan, seed % 2 == 0 ? plan.size : 2);
  });
}

// Here a caller's thread and the loop work on one group's two workspaces at once most often.
TEST(MixedFeatures, KeyedAndBlockingReductionsOfSharedArrays) {
  const auto draw = [](uint64_t /*seed*/) {
    return Features{.blocking = true,
                    .asynchronous = true,
                    .keyed = true,
                    .shared = true,
                    .operations = {Operation::all_reduce}};
  };
  for_each_seed(200, 16, draw, play_on_threads);
}

}  // namespace
}  // namespace plait::mixed
