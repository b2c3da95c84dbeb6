#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/failure.h"
#include "base/intrusive_queue.h"
#include "base/pending_operations.h"
#include "base/wait.h"
#include "plait/mutex.h"

namespace plait {

// A rank's event loop. It polls its clients, which are the protocols and transports. They never
// block, and all run under the loop's one mutex, "the loop's lock".
//
// A "turn" polls each active client once. A "tick" comes about every kTick and checks deadlines.
// Any thread may turn the loop. A thread that waits for a result (a Waiter) turns it itself, which
// saves two hand-offs between threads. While there is no Waiter, the loop's own thread (or a
// simulator) calls serve(). Waking that thread costs more than a small call, so a Waiter that is
// likely to return may postpone the hand-over. The thread then looks by itself within
// kHandOverDelay.
//
// An exception may leave a protocol half changed. So one that escapes a client, an event handler or
// a deferred action fails the loop for good: no client runs again, and every wait throws.
class Loop {
 public:
  static constexpr Duration kHandOverDelay = std::chrono::milliseconds(2);

  // A client of the loop. The loop calls these methods under its lock.
  class Pollable {
   public:
    virtual ~Pollable() = default;
    // Does a bounded amount of the work that is ready, and returns whether there was any.
    virtual bool poll() = 0;
    // Called on each active client about every kTick, while any client waits.
    virtual void tick(Time /*now*/) {}
    // The kinds of event that the client waits for (see doorbell.h). If none, it becomes inactive,
    // and is not polled again until the next activate().
    virtual Topics topics() const = 0;
    // Sends what the client has batched. Called after flush_later(), as a turn starts or ends.
    virtual void flush() {}

   private:
    friend class Loop;
    bool active_ = false;
  };

  // Watches the network's descriptors, and wakes the loop's own thread when they are readable.
  // Called under the loop's lock.
  class IoWatcher {
   public:
    virtual ~IoWatcher() = default;
    // A Waiter is polling the descriptors itself, so watching may stop. It resumes by itself soon
    // after the last call.
    virtual void pause() = 0;
    // A thread is about to sleep. A paused watcher must resume now if `has_pending_work`, and may
    // stay paused otherwise.
    virtual void resume(bool has_pending_work) = 0;
  };

  // An action for defer() that needs no allocation. It must live until run() is called.
  class DeferredAction {
   public:
    virtual ~DeferredAction() = default;
    virtual void run() = 0;

    DeferredAction* next = nullptr;  // For the queue.
  };

  // Holds the loop's lock. Its destructor turns the loop once, and hands any remaining work to a
  // Waiter or to the loop's own thread. Code that changes a protocol uses locked() instead, which
  // also handles exceptions.
  class Lock {
   public:
    explicit Lock(Loop& loop);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    Loop& loop_;
  };

  // Announces that the calling thread will turn the loop, so the loop's own thread is left asleep.
  class Waiter {
   public:
    explicit Waiter(Loop& loop);
    Waiter(const Waiter&) = delete;
    Waiter& operator=(const Waiter&) = delete;
    ~Waiter();

    // Turns the loop until `done` holds or `deadline` passes, and returns whether `done` holds.
    // `done` must only read atomics. Calls `on_tick`, if any, once or twice a tick and outside the
    // lock. If the loop has failed, throws its failure, unless `done` holds.
    bool wait(const std::function<bool()>& done, Time deadline = kNever,
              const std::function<void()>& on_tick = nullptr);
    // Says that a thread will probably wait for the work that this one has added. It has no effect
    // if the loop's thread was looking after other work when this Waiter came.
    void postpone_hand_over() { postpones_ = may_postpone_; }

   private:
    bool turn_or_sleep(const std::function<bool()>& done, Time deadline);

    Loop& loop_;
    bool may_postpone_;
    bool postpones_ = false;
  };

  // Borrows `clock` and `doorbell`. `wake_thread` makes the loop's own thread call serve(), and
  // must be safe on any thread.
  Loop(const Clock& clock, Doorbell& doorbell, std::function<void()> wake_thread);

  Time now() const { return clock_.now(); }
  EventCount& wakeup() { return doorbell_.wakeup; }
  SpinPolicy spin_policy() const { return spin_policy_.load(std::memory_order_relaxed)(); }
  void set_spin_policy(SpinPolicy (*policy)()) { spin_policy_ = policy; }

  // Has the loop's thread take over now, if a hand-over has been postponed. For threads that depend
  // on the loop's work but do not turn it. Takes no lock.
  void hand_over_now() {
    if (postponed_.load(std::memory_order_relaxed)) end_postponement();
  }

  // Ends the process unless the calling thread holds the lock. Like assert(), it is active in the
  // sanitizer and debug builds, and compiles to nothing under NDEBUG.
  void assert_held() const PLAIT_ASSERT_CAPABILITY(mutex_) {
#ifndef NDEBUG
    check_owner();
#endif
  }

  // Calls `action` under the lock, or throws the failure of a loop that has failed. An Error from
  // `action` reports bad arguments and is passed on, so `action` must then leave the protocols
  // usable. Any other exception fails the loop.
  template <typename Body>
  decltype(auto) locked(Body&& action) {
    const Lock lock(*this);
    assert_held();
    raise_if_failed();
    try {
      return action();
    } catch (const Error&) {
      throw;
    } catch (const std::exception&) {
      fail();
      failure_->raise();
    }
  }
  // For destructors and catch blocks. Does nothing if the loop has failed; any exception fails it.
  template <typename Body>
  void locked_noexcept(Body&& action) noexcept {
    const Lock lock(*this);
    assert_held();
    guarded(action);
  }

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  void raise_if_failed() const {
    if (failed()) failure_->raise();
  }

  // The registry of what this rank waits for. Its methods need the lock, unless they say otherwise.
  PendingOperations& pending() { return pending_; }

  // Callers of the methods from here to on_failure() hold the lock.
  void tick_if_due() noexcept;
  // Has `client` polled from the next turn on. The loop borrows it until it is inactive or removed.
  void activate(Pollable& client);
  void remove(Pollable& client);  // Needs no lock once no other thread can reach the loop.
  void flush_later(Pollable& client);
  void set_io_watcher(IoWatcher* watcher);
  // Runs `action` once the lock is released. For anything that may run a user's code.
  void defer(std::function<void()> action);
  void defer(DeferredAction& action) noexcept;
  // `handler` runs under the lock when the loop fails, and must end all pending work. It must
  // neither throw nor allocate; copying and raising the failure that it gets needs no allocation.
  void on_failure(std::function<void(const Failure&)> handler);

  // For the loop's own thread, each time it wakes: runs `handle_events` under the lock, then turns
  // until it is time to sleep. Returns when to call again if it is not woken sooner.
  Time serve(const std::function<void()>& handle_events = nullptr);

 private:
  void end_postponement();
  void check_owner() const;
  void set_owner(std::thread::id owner);
  // Fails the loop with the current exception. Call it inside a catch block.
  void fail() noexcept PLAIT_REQUIRES(mutex_);
  template <typename Body>
  void guarded(Body&& action) noexcept PLAIT_REQUIRES(mutex_) {
    if (failure_) return;
    try {
      action();
    } catch (...) {
      fail();
    }
  }
  void flush() PLAIT_REQUIRES(mutex_);
  bool poll_clients() PLAIT_REQUIRES(mutex_);
  bool turn() noexcept PLAIT_REQUIRES(mutex_);
  void resume_io_watcher(bool has_pending_work) noexcept PLAIT_REQUIRES(mutex_);
  bool arm_doorbell() noexcept PLAIT_REQUIRES(mutex_);
  void lock() PLAIT_ACQUIRE(mutex_);
  void unlock() noexcept PLAIT_RELEASE(mutex_);
  bool try_turn(bool as_waiter);

  const Clock& clock_;
  Doorbell& doorbell_;
  const std::function<void()> wake_thread_;
  std::atomic<SpinPolicy (*)()> spin_policy_{SpinPolicy::none};

  std::atomic<int> waiters_{0};
  // Waiters that sleep, and so rely on the IoWatcher. Incremented under mutex_.
  std::atomic<int> sleepers_{0};
  std::atomic<int> contenders_{0};  // Threads blocked on mutex_. try_turn() lets them go first.
  // The union of the clients' topics. ~Lock stores it and then reads waiters_, while ~Waiter
  // changes waiters_ and then reads it. So one of the two sees that work needs a hand-over.
  std::atomic<Topics> topics_{0};
  std::atomic<bool> postponed_{false};  // The loop may have work that no thread looks after.
  // While this is positive, the loop's thread is sure to call serve() within kHandOverDelay. It
  // counts down there.
  std::atomic<int> checks_left_{0};
  std::atomic<Time> next_tick_{};  // Stored under mutex_.

  const std::exception_ptr out_of_memory_;  // What the loop fails with for bad_alloc.
  std::optional<Failure> failure_;          // Set once, under mutex_.
  std::atomic<bool> failed_{false};         // Release: set once the failure's handler has returned.

  std::atomic<std::thread::id> owner_;  // Who holds mutex_. Not kept under NDEBUG.

  Mutex mutex_;  // Also guards all clients, and the pending operations.
  PendingOperations pending_;
  std::vector<Pollable*> clients_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Pollable*> unflushed_ PLAIT_GUARDED_BY(mutex_);
  IntrusiveQueue<DeferredAction> deferred_ PLAIT_GUARDED_BY(mutex_);
  std::function<void(const Failure&)> on_failure_ PLAIT_GUARDED_BY(mutex_);
  IoWatcher* io_watcher_ PLAIT_GUARDED_BY(mutex_) = nullptr;
  // The loop's own thread is inside serve().
  bool thread_awake_ PLAIT_GUARDED_BY(mutex_) = false;
  // The loop's own thread will wake by itself for the next tick.
  bool thread_ticks_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait
