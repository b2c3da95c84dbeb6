#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace plait {

// Kinds of events, one bit each, so that sleepers are woken only for those that they wait for.
using Topics = uint32_t;
inline constexpr Topics kAllTopics = ~Topics{0};

// What threads sleep on: two atomics, one of them a futex, and no lock. It works between processes
// when it lies in shared memory; all zeros is its initial state. A sleeper calls listen(), checks
// its condition once more, then sleep(). A waker makes the condition true, then calls notify().
class EventCount {
 public:
  // Asks to be woken for `topics`. Returns the epoch to pass to sleep().
  uint32_t listen(Topics topics = kAllTopics);

  // Returns after a notify() that follows listen(), at `deadline`, on a signal, or spuriously.
  // `epoch` is the result of that listen().
  void sleep(uint32_t epoch, Time deadline = kNever);

  // Wakes all sleepers if one listens to any of `topics`. Costs only a fence if none does.
  void notify(Topics topics = kAllTopics) {
    full_fence();
    notify_fenced(topics);
  }
  // For callers that notify many EventCounts after one full_fence().
  void notify_fenced(Topics topics) {
    if ((listening_.load(std::memory_order_relaxed) & topics) != 0) wake();
  }

  // Orders earlier stores before later loads.
  static void full_fence() {
#if defined(__x86_64__)
    // A locked instruction is cheaper than mfence, and ThreadSanitizer accepts it.
    asm volatile("lock orl $0, -4(%%rsp)" ::: "memory", "cc");
#else
    std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
  }

 private:
  void wake();

  std::atomic<uint32_t> epoch_{0};  // The futex word. It counts wake-ups.
  std::atomic<Topics> listening_{0};
};

}  // namespace plait
