#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

// The work that every library is given. A program runs the case that its argument names, on two
// threads, and prints the seconds of one operation.

namespace cases {

inline constexpr int kThreads = 2;

inline void require(bool correct) {
  if (correct) return;
  std::fputs("wrong result\n", stderr);
  std::_Exit(1);
}

// The median over nine batches of `calls` calls, after one batch to warm up.
template <typename Call>
double seconds_per_call(size_t calls, Call call) {
  using Clock = std::chrono::steady_clock;
  std::array<double, 10> times{};
  for (double& time : times) {
    const Clock::time_point start = Clock::now();
    for (size_t i = 0; i < calls; ++i) call();
    time = std::chrono::duration<double>(Clock::now() - start).count() / static_cast<double>(calls);
  }
  std::sort(times.begin() + 1, times.end());
  return times[5];
}

inline void print(double figure) { std::printf("%.6g\n", figure); }

// Two tasks that each wait until the other has begun, so that one thread cannot do both.
class ForkJoin {
 public:
  static constexpr size_t kCalls = 20'000;

  void task(size_t index) {
    const uint64_t call = begun_[index].calls.load(std::memory_order_relaxed) + 1;
    begun_[index].calls.store(call, std::memory_order_release);
    while (begun_[1 - index].calls.load(std::memory_order_acquire) < call) continue;
  }

 private:
  struct alignas(128) Counter {
    std::atomic<uint64_t> calls{0};
  };
  std::array<Counter, kThreads> begun_;
};

// A loop whose items differ in cost: it rises linearly, or nearly all is in the first sixteenth.
class UnevenLoop {
 public:
  static constexpr size_t kItems = 2048;
  static constexpr size_t kCalls = 40;

  explicit UnevenLoop(bool rising) : steps_(kItems), results_(kItems) {
    for (size_t i = 0; i < kItems; ++i) steps_[i] = rising ? i / 8 : (i < kItems / 16 ? 2000 : 8);
  }
  ~UnevenLoop() {
    for (size_t i = 0; i < kItems; ++i) require(results_[i] == item(i));
  }

  [[gnu::noinline]] void run_range(size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) results_[i] = item(i);
  }

 private:
  uint64_t item(size_t index) const {
    uint64_t state = index + 1;
    for (size_t step = 0; step < steps_[index]; ++step) state = (state ^ state >> 29) * 0x9e3779b1;
    return state;
  }

  std::vector<size_t> steps_;
  std::vector<uint64_t> results_;
};

// Tasks that only count, each after the one before it in its chain.
struct Chains {
  static constexpr size_t kChains = 16;
  static constexpr size_t kTasks = 64'000;

  struct alignas(64) Counter {
    size_t count = 0;
  };

  // Checks that `tasks` tasks have run, and resets the counters.
  void check(size_t tasks = kTasks) {
    for (Counter& counter : counters) require(counter.count == tasks / kChains);
    counters = {};
  }

  std::array<Counter, kChains> counters;
};

}  // namespace cases
