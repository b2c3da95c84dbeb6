#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/wait.h"
#include "plait/mutex.h"
#include "plait/pool.h"

namespace plait {

class ForkJoin;
class Mailbox;

// One thread's place in a loop.
struct alignas(kCacheLineBytes) Seat {
  // Grains that nobody has claimed, as two 32-bit bounds. The occupant claims from the front and
  // thieves from the back.
  std::atomic<uint64_t> grains;
  ForkJoin* loop;
};

// Where a thread with nothing to do is offered a seat.
class alignas(kCacheLineBytes) Mailbox {
 public:
  // The thread sleeps on `bell`. A closed mailbox takes no offers.
  Mailbox(Bell& bell, bool open) : state_(open ? kOpen : kClosed), bell_(bell) {}

  // For the loop's caller.
  bool offer(Seat& seat);
  void withdraw(Seat& seat);
  bool occupies(const Seat& seat) const {
    return state_.load(std::memory_order_acquire) == (address_of(&seat) | kTaken);
  }

  // For the mailbox's thread.
  bool has_offer() const {
    const uintptr_t state = state_.load(std::memory_order_relaxed);
    return state != kOpen && (state & kTaken) == 0;
  }
  // Works on the offered seat, if there still is one, then rings `seat_left`.
  void serve(Bell& seat_left);
  // Release: occupies() acquires the work done.
  void open() { state_.store(kOpen, std::memory_order_release); }

 private:
  static constexpr uintptr_t kOpen = 0;
  static constexpr uintptr_t kTaken = 1;
  static constexpr uintptr_t kClosed = kTaken;

  std::atomic<uintptr_t> state_;  // Or the address of a seat, with kTaken once accepted.
  Bell& bell_;
};

// Collects what the tasks of one call throw.
class TaskFailures {
 public:
  // From any thread, inside a catch block.
  void add(size_t index) noexcept;
  // Once all tasks have ended. Throws TaskError, or bad_alloc if a failure could not be kept.
  void raise_if_any();

 private:
  std::atomic<bool> any_{false};  // Saves a call without failures the lock.
  Mutex mutex_;
  std::vector<TaskFailure> failures_ PLAIT_GUARDED_BY(mutex_);
  bool incomplete_ PLAIT_GUARDED_BY(mutex_) = false;
};

// The loop of one parallel_for, on its caller's stack. Each seat begins with an equal share.
class alignas(kCacheLineBytes) ForkJoin {
 public:
  struct Range {
    size_t count;
    size_t grain;
    void (*call)(void* body, size_t begin, size_t end);
    void* body;
  };

  // `seat_left` is rung whenever a helper leaves any loop of the pool.
  ForkJoin(Range range, size_t max_seats, Bell& seat_left);

  size_t seat_count() const { return seat_count_; }

  // Does the caller's part, with those of `helpers` that are or become idle, and waits for them.
  // Throws TaskError.
  void run(std::span<Mailbox* const> helpers, SpinPolicy policy);

  // Runs pieces until none is left to claim or steal, calling `between` before each.
  template <typename Between>
  void work(Seat& seat, Between between);

 private:
  // Loops with more seats than this allocate them.
  static constexpr size_t kInlineSeats = 8;

  void recruit(std::span<Mailbox* const> helpers);
  bool steal(Seat& thief);
  void run_piece(uint64_t first_grain, uint64_t end_grain);
  void join(SpinPolicy policy);

  // Helpers read this line.
  Range range_;
  Seat* seats_;
  size_t seat_count_;

  // The caller waits here, and meanwhile helps with loops nested in this one.
  Mailbox caller_;
  ForkJoin* outer_;
  Bell& seat_left_;

  // Only the caller uses these. Seat i > 0 was offered to hired_[i] if i < filled_.
  Mailbox** hired_;
  size_t filled_ = 1;
  std::array<Mailbox*, kInlineSeats> inline_hired_;
  std::vector<Mailbox*> heap_hired_;

  TaskFailures failures_;

  std::vector<Seat> heap_seats_;
  std::array<Seat, kInlineSeats> inline_seats_;
};

}  // namespace plait
