// Sleeping and waking on a futex. Threads or processes share the two atomics without a lock.

#include "base/event_count.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace plait {

uint32_t EventCount::listen(Topics topics) {
  // Load the epoch first. A wake() that clears these topics then increments the epoch after this
  // load, so sleep() returns at once.
  const uint32_t epoch = epoch_.load();
  listening_.fetch_or(topics);
  full_fence();
  return epoch;
}

void EventCount::sleep(uint32_t epoch, Time deadline) {
  const auto nanoseconds = std::chrono::nanoseconds(deadline.time_since_epoch()).count();
  const timespec until{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  ::syscall(SYS_futex, &epoch_, FUTEX_WAIT_BITSET, epoch, deadline == kNever ? nullptr : &until,
            nullptr, FUTEX_BITSET_MATCH_ANY);
}

void EventCount::wake() {
  if (listening_.exchange(0) == 0) return;
  epoch_.fetch_add(1);
  ::syscall(SYS_futex, &epoch_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace plait
