#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/short_lock.h"

namespace plait::pipeline {

// A queue between threads. Any thread may put, and one thread at a time takes all entries at once.
// `lock_` guards the entries, and an atomic flag lets the taker poll without the lock.
template <typename T>
class Inbox {
 public:
  // Calls `add` under the lock with the vector of waiting entries, to append one or to amend the
  // last. Returns true if the inbox was empty, in which case the caller may have to wake the taker.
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
    taken_.clear();  // Entries remain if an earlier `use` threw.
    {
      const ScopedLock lock(lock_);
      taken_.swap(entries_);
      empty_.store(true, std::memory_order_relaxed);
    }
    for (T& entry : taken_) use(entry);
    taken_.clear();
  }

 private:
  // The lock and the flag have separate cache lines, so that polling does not slow a put().
  alignas(kFalseSharingBytes) ShortLock lock_;
  std::vector<T> entries_ PLAIT_GUARDED_BY(lock_);
  alignas(kFalseSharingBytes) std::atomic<bool> empty_{true};  // Stored under the lock.
  std::vector<T> taken_;                                       // Only the taker uses it.
};

}  // namespace plait::pipeline
