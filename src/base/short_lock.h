#pragma once

#include <atomic>

#include "base/wait.h"
#include "plait/mutex.h"

namespace plait {

// A mutex for sections that are much shorter than a sleep and a wake-up. A contender spins for a
// few microseconds before it sleeps. Its state is an atomic flag and an EventCount.
class PLAIT_CAPABILITY("mutex") ShortLock {
 public:
  void lock() PLAIT_ACQUIRE() {
    if (held_.exchange(true, std::memory_order_acquire)) lock_contended();
  }
  void unlock() PLAIT_RELEASE() {
    held_.store(false, std::memory_order_release);
    wakeup_.notify();
  }

  // Tells clang's thread-safety analysis that the lock is held. Checks nothing at run time.
  void assume_held() const PLAIT_ASSERT_CAPABILITY() {}

 private:
  [[gnu::noinline]] void lock_contended() {
    constexpr SpinPolicy kPolicy{std::chrono::microseconds(5), std::chrono::microseconds(20)};
    wait_until(wakeup_, kPolicy, [this] {
      return !held_.load(std::memory_order_relaxed) &&
             !held_.exchange(true, std::memory_order_acquire);
    });
  }

  std::atomic<bool> held_{false};
  EventCount wakeup_;
};

}  // namespace plait
