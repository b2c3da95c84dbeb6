#pragma once

#include <algorithm>
#include <cstdint>

#include "base/clock.h"
#include "base/event_count.h"

// How threads wait: they spin as a SpinPolicy allows, then sleep on an EventCount. An EventCount
// consists of atomics and is shared; a Spinner belongs to one thread.

namespace plait {

// How long a thread polls before it sleeps.
struct SpinPolicy {
  using Microseconds = std::chrono::microseconds;
  Duration busy{};      // First keep the core for this long,
  Duration yielding{};  // then offer it to other threads between polls for this long.

  SpinPolicy at_most(Duration limit) const {
    const Duration shorter = std::min(busy, limit);
    return {shorter, std::min(yielding, limit - shorter)};
  }

  // Every waiter has a core of its own.
  static SpinPolicy dedicated() { return {Microseconds(10), Microseconds(190)}; }
  // Ranks outnumber cores, so the awaited rank probably needs this core.
  static SpinPolicy crowded() { return {Microseconds(0), Microseconds(100)}; }
  // Ranks outnumber the CPU quota, which even yielding would use up.
  static SpinPolicy none() { return {}; }
};

// Paces the polls of one wait.
class Spinner {
 public:
  explicit Spinner(SpinPolicy policy) : policy_(policy) {}

  // Pauses before the next poll. False once it is time to sleep instead.
  bool pause();
  // Starts afresh, after progress.
  void reset() { polls_ = 0; }

 private:
  SpinPolicy policy_;
  uint32_t polls_ = 0;
  bool yielding_ = false;
  Time start_;
};

// Waits until `condition()` holds or `deadline` passes, and says whether it holds.
template <typename Condition>
bool wait_until(EventCount& wakeup, SpinPolicy policy, Condition&& condition,
                Time deadline = kNever) {
  Spinner spinner(policy);
  while (!condition()) {
    if (spinner.pause()) continue;
    const uint32_t epoch = wakeup.listen();
    if (condition()) break;
    if (deadline != kNever && std::chrono::steady_clock::now() >= deadline) return false;
    wakeup.sleep(epoch, deadline);
  }
  return true;
}

}  // namespace plait
