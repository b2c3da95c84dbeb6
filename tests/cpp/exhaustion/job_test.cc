#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <list>
#include <new>
#include <string>
#include <tuple>

#include "base/fd.h"
#include "exhaustion/small_job.h"

namespace plait {
namespace {

// Jobs that run at a time. Many spend a tick of the loop asleep.
constexpr size_t kJobsAtOnce = 12;
constexpr unsigned kSecondsUntilHang = 40;

// Only every so many allocations fail, where all would take too long. PLAIT_TEST_STRIDE=1 fails
// all.
uint64_t stride(Scenario scenario) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): this process has one thread.
  if (const char* const chosen = std::getenv("PLAIT_TEST_STRIDE")) return std::stoul(chosen);
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  constexpr uint64_t kOfCalls = 23;
#else
  constexpr uint64_t kOfCalls = 1;
#endif
  return scenario == Scenario::calls ? kOfCalls : 2 * kOfCalls + 21;
}

// Two forked ranks, one of which runs short.
class ForkedJob {
 public:
  ForkedJob(Scenario scenario, bool over_tcp, Rank victim, const Shortage& shortage)
      : scenario_(scenario), shortage_(shortage) {
    void* const shared = ::mmap(nullptr, sizeof(JobState), PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    state_ = new (shared) JobState{};
    for (const Rank rank : {0, 1}) {
      pids_[rank] = ::fork();
      if (pids_[rank] == 0) be_rank(rank, over_tcp, rank == victim);
    }
  }
  ForkedJob(const ForkedJob&) = delete;
  ForkedJob& operator=(const ForkedJob&) = delete;
  ~ForkedJob() { ::munmap(state_, sizeof(JobState)); }

  // Returns whether that process was the last of this job's ranks.
  bool note_exit(pid_t pid, int status) {
    for (const Rank rank : {0, 1}) {
      if (pids_[rank] != pid) continue;
      statuses_[rank] = status;
      state_->ranks[rank].ended = true;
      state_->changed.notify();
    }
    return state_->ranks[0].ended && state_->ranks[1].ended;
  }

  bool was_short() const { return state_->was_short || statuses_ != std::array{0, 0}; }
  bool had_error() const { return state_->ranks[0].had_error || state_->ranks[1].had_error; }

  void check() const {
    EXPECT_EQ(statuses_, (std::array{0, 0})) << "wait statuses, with " << shortage_ << '\n'
                                             << log();
    EXPECT_TRUE(was_short() || !had_error()) << "an error without a shortage\n" << log();
  }

 private:
  // NOLINTBEGIN(concurrency-mt-unsafe): no thread has started.
  [[noreturn]] void be_rank(Rank rank, bool over_tcp, bool is_victim) const {
    ::alarm(kSecondsUntilHang);
    ::dup2(log_.get(), STDERR_FILENO);
    ::setenv("PLAIT_THREADS", "2", 1);
    ::setenv("PLAIT_SHM", over_tcp ? "0" : "1", 1);
    ::setenv("PLAIT_TRANSPORT", "tcp", 1);
    ::setenv("PLAIT_IFNAME", "lo", 1);
    if (scenario_ == Scenario::slow_paths) ::setenv("PLAIT_TRACE", "/dev/null", 1);
    ::_exit(run_small_job(scenario_, rank, is_victim ? &shortage_ : nullptr, *state_) ? 0 : 1);
  }
  // NOLINTEND(concurrency-mt-unsafe)

  std::string log() const {
    std::string text(8192, '\0');
    text.resize(std::max<ssize_t>(::pread(log_.get(), text.data(), text.size(), 0), 0));
    return text;
  }

  const Scenario scenario_;
  const Shortage shortage_;
  const Fd log_ = Fd::checked(::memfd_create("log", 0), "cannot make a log");
  JobState* state_;
  std::array<pid_t, 2> pids_{};
  std::array<int, 2> statuses_{};
};

// The job, whether it runs over TCP, the rank that runs short, and whether the shortage lasts.
class SmallJobs : public testing::TestWithParam<std::tuple<Scenario, bool, Rank, bool>> {
 protected:
  // Runs the job for each n, until it ends before its nth request.
  void sweep(Shortage::Resource resource, uint64_t step) {
    const auto [scenario, over_tcp, victim, lasting] = GetParam();
    Shortage shortage{resource, lasting};
    const size_t at_once = resource == Shortage::Resource::memory ? kJobsAtOnce : 1;
    std::list<ForkedJob> jobs;
    bool more = true;
    while (more || !jobs.empty()) {
      for (; more && jobs.size() < at_once; shortage.nth += step) {
        jobs.emplace_back(scenario, over_tcp, victim, shortage);
      }
      int status = 0;
      const pid_t pid = ::wait(&status);
      jobs.remove_if([&](ForkedJob& job) {
        if (!job.note_exit(pid, status)) return false;
        job.check();
        more &= job.was_short() && !HasFailure();
        short_runs += job.was_short() ? 1 : 0;
        errors += job.had_error() ? 1 : 0;
        return true;
      });
    }
    std::cout << short_runs << " runs were short, and " << errors << " ended in an error\n";
  }

  uint64_t short_runs = 0;
  uint64_t errors = 0;
};

TEST_P(SmallJobs, EndInSuccessOrAnErrorWhicheverAllocationFails) {
  const uint64_t step = stride(std::get<Scenario>(GetParam()));
  sweep(Shortage::Resource::memory, step);
  EXPECT_GT(errors, 20 / step);
}

TEST_P(SmallJobs, EndInSuccessOrAnErrorWhicheverThreadCannotStart) {
  sweep(Shortage::Resource::threads, 1);
  if (std::get<Scenario>(GetParam()) != Scenario::calls) return;
  EXPECT_GE(short_runs, 4);  // The loop's, the engine's two and the pool's.
  EXPECT_GE(errors, 3);
}

std::string name_of(const testing::TestParamInfo<SmallJobs::ParamType>& info) {
  const auto [scenario, over_tcp, victim, lasting] = info.param;
  constexpr std::array kNames = {"Calls", "SlowPaths", "Controller", "Pipeline", "Tables"};
  return std::string(kNames.at(static_cast<size_t>(scenario))) + (over_tcp ? "Tcp" : "Shm") +
         (victim == 0 ? "Leader" : "Follower") + (lasting ? "ForGood" : "Once");
}

INSTANTIATE_TEST_SUITE_P(, SmallJobs,
                         testing::Combine(testing::Values(Scenario::calls, Scenario::slow_paths,
                                                          Scenario::controller, Scenario::pipeline,
                                                          Scenario::tables),
                                          testing::Bool(), testing::Values(0, 1), testing::Bool()),
                         name_of);

}  // namespace
}  // namespace plait
