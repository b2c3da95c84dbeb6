#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/wait.h"
#include "plait/mutex.h"
#include "plait/pool.h"

// The work stealing behind Pool::parallel_for(). The index range is cut into grains (the smallest
// units of work), and each thread gets a queue of them. A piece is the grains of one call of the
// body. Threads coordinate through atomics; only the list of failures has a lock.

namespace plait {

class ForkJoin;

// One thread's share of the grains.
struct alignas(kCacheLineBytes) GrainQueue {
  // The grains that nobody has claimed, as two 32-bit bounds. The queue's thread claims from the
  // front, and other threads steal from the back.
  std::atomic<uint64_t> grains;
  ForkJoin* fork_join;
};

// Where an idle thread is offered a queue to work on.
class alignas(kCacheLineBytes) Mailbox {
 public:
  // Borrows `wakeup`, on which the mailbox's thread sleeps. A closed mailbox takes no offers.
  Mailbox(EventCount& wakeup, bool open) : state_(open ? kOpen : kClosed), wakeup_(wakeup) {}

  // For the caller of parallel_for(). offer() returns false unless the mailbox is open and empty,
  // and withdraw() does nothing once the thread has accepted.
  bool offer(GrainQueue& queue);
  void withdraw(GrainQueue& queue);
  bool is_working_on(const GrainQueue& queue) const {
    return state_.load(std::memory_order_acquire) == (address_of(&queue) | kTaken);
  }

  // For the mailbox's thread.
  bool has_offer() const {
    const uintptr_t state = state_.load(std::memory_order_relaxed);
    return state != kOpen && (state & kTaken) == 0;
  }
  // Works on the offered queue, if there still is one, then notifies `helper_done`.
  void serve(EventCount& helper_done);
  // Release: is_working_on() acquires the results of the work.
  void open() { state_.store(kOpen, std::memory_order_release); }

 private:
  static constexpr uintptr_t kOpen = 0;
  static constexpr uintptr_t kTaken = 1;
  static constexpr uintptr_t kClosed = kTaken;

  // kOpen, kClosed, or the address of an offered queue, with kTaken set once it is accepted.
  std::atomic<uintptr_t> state_;
  EventCount& wakeup_;
};

// Collects what the tasks of one call throw.
class TaskFailures {
 public:
  // Records the current exception for the task at `index`. From any thread, inside a catch block.
  void add(size_t index) noexcept;
  // Once all tasks have ended. Throws TaskError, or bad_alloc if a failure could not be kept.
  void raise_if_any();

 private:
  std::atomic<bool> any_{false};  // Lets a call without failures skip the lock.
  Mutex mutex_;
  std::vector<TaskFailure> failures_ PLAIT_GUARDED_BY(mutex_);
  bool incomplete_ PLAIT_GUARDED_BY(mutex_) = false;
};

// One call of parallel_for(), on its caller's stack. Each queue begins with an equal share.
class alignas(kCacheLineBytes) ForkJoin {
 public:
  // The indices [0, count), in grains of `grain` indices. `count` is at least 1.
  struct Range {
    size_t count;
    size_t grain;
    void (*call)(void* body, size_t begin, size_t end);
    void* body;
  };

  // `helper_done` is notified whenever a helper thread finishes its part of any call on the pool.
  ForkJoin(Range range, size_t max_queues, EventCount& helper_done);

  size_t queue_count() const { return queue_count_; }

  // Runs the range on the calling thread and on those of `helpers` that are or become idle, and
  // waits for those helpers. Throws TaskError if the body threw.
  void run(std::span<Mailbox* const> helpers, SpinPolicy policy);

  // Runs pieces until none is left to claim or steal. Calls `before_piece` before each.
  template <typename BeforePiece>
  void work(GrainQueue& queue, BeforePiece before_piece);

 private:
  // Calls with more queues than this allocate them.
  static constexpr size_t kInlineQueues = 8;

  void offer_queues(std::span<Mailbox* const> helpers);
  bool steal(GrainQueue& thief);
  void run_piece(uint64_t first_grain, uint64_t end_grain);
  void join(SpinPolicy policy);

  // Helper threads read this cache line.
  Range range_;
  GrainQueue* queues_;
  size_t queue_count_;

  // While the caller waits for its helpers, it takes offers here from calls nested in this one.
  Mailbox caller_;
  ForkJoin* outer_;  // The call in whose body this one was made, or null.
  EventCount& helper_done_;

  // Only the caller uses these. Queue 0 is its own, and queue i < assigned_ went to helpers_[i].
  Mailbox** helpers_;
  size_t assigned_ = 1;
  std::array<Mailbox*, kInlineQueues> inline_helpers_;
  std::vector<Mailbox*> heap_helpers_;

  TaskFailures failures_;

  std::vector<GrainQueue> heap_queues_;
  std::array<GrainQueue, kInlineQueues> inline_queues_;
};

}  // namespace plait
