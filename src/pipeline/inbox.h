#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/short_lock.h"

namespace plait::pipeline {

// Any thread puts, and one at a time takes all that has come.
template <typename T>
class Inbox {
 public:
  // Calls `add` with the entries that wait, to append one or to amend the last. Returns whether
  // there were none, so that the taker may be asleep.
  template <typename Add>
  bool put(Add&& add) {
    const ScopedLock lock(lock_);
    const bool was_empty = entries_.empty();
    add(entries_);
    if (!was_empty) return false;
    empty_.store(false, std::memory_order_relaxed);
    return true;
  }

  bool empty() const { return empty_.load(std::memory_order_relaxed); }

  // Calls `use` with each entry, the oldest first and outside the lock.
  template <typename Use>
  void take(Use&& use) {
    if (empty()) return;
    taken_.clear();  // If an earlier `use` threw.
    {
      const ScopedLock lock(lock_);
      taken_.swap(entries_);
      empty_.store(true, std::memory_order_relaxed);
    }
    for (T& entry : taken_) use(entry);
    taken_.clear();
  }

 private:
  // Apart, so that a taker that looks does not slow a thread that puts.
  alignas(kApartBytes) ShortLock lock_;
  std::vector<T> entries_ PLAIT_GUARDED_BY(lock_);
  alignas(kApartBytes) std::atomic<bool> empty_{true};  // Stored under the lock.
  std::vector<T> taken_;
};

}  // namespace plait::pipeline
