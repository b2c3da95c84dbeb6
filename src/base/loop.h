#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/failure.h"
#include "base/pending_operations.h"
#include "base/queue.h"
#include "base/wait.h"
#include "plait/mutex.h"

namespace plait {

// Moves a rank's protocols, which all run under its one lock and never block.
//
// Any thread may turn it. A thread that waits for a result turns it itself, which saves two
// hand-offs. While none does, the loop's own thread (or a simulator) calls serve().
//
// An exception may leave a protocol half changed. So one that escapes a client, an event handler or
// a deferred action fails the loop for good: no client runs again, and every wait throws.
class Loop {
 public:
  class Client {
   public:
    virtual ~Client() = default;
    // Does a bounded piece of whatever can be done, and says whether there was any.
    virtual bool poll() = 0;
    // Called about every kTick while any client waits.
    virtual void tick(Time /*now*/) {}
    // What it waits for. A client that waits for nothing is dropped until the next activate().
    virtual Topics topics() const = 0;
    // Called after flush_later(), as a turn starts or ends: sends what was gathered.
    virtual void flush() {}

   private:
    friend class Loop;
    bool active_ = false;
  };

  // Wakes the loop's own thread for what the network brings. Used under the loop's lock.
  class Lookout {
   public:
    virtual ~Lookout() = default;
    // A waiter is polling, so the thread may sleep through. It posts itself soon after the last.
    virtual void relieve() = 0;
    // A thread is about to sleep. Unless it `awaits` something, a relieved lookout may stay so.
    virtual void post(bool awaits) = 0;
  };

  // Something for defer() that needs no allocation. It must live until run() is called.
  class Action {
   public:
    virtual ~Action() = default;
    virtual void run() = 0;

    Action* next = nullptr;  // For the queue.
  };

  // Holds the loop's lock. At its end the loop turns once, and whatever was left to do is handed
  // to a waiting thread or to the loop's own. Code that changes a protocol uses locked() instead.
  class Access {
   public:
    explicit Access(Loop& loop);
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;
    ~Access();

   private:
    Loop& loop_;
  };

  // While one lives, its thread will turn the loop, so the loop's own thread is left asleep.
  class Waiter {
   public:
    explicit Waiter(Loop& loop);
    Waiter(const Waiter&) = delete;
    Waiter& operator=(const Waiter&) = delete;
    ~Waiter();

    // Turns the loop until `done`, which must only read atomics, holds; false at `deadline`.
    // Calls `on_tick`, if any, about every kTick and outside the lock.
    // Throws the loop's failure, unless `done` holds.
    bool wait(const std::function<bool()>& done, Time deadline = kNever,
              const std::function<void()>& on_tick = nullptr);

   private:
    Loop& loop_;
  };

  Loop(const Clock& clock, Doorbell& doorbell, std::function<void()> wake_thread);

  Time now() const { return clock_.now(); }
  Bell& bell() { return doorbell_.bell; }
  SpinPolicy spin_policy() const { return spin_policy_.load(std::memory_order_relaxed)(); }
  void set_spin_policy(SpinPolicy (*policy)()) { spin_policy_ = policy; }

  // Ends the process unless the calling thread holds the lock. Like assert(), it is active in the
  // sanitizer and debug builds, and compiles to nothing under NDEBUG.
  void assert_held() const PLAIT_ASSERT_CAPABILITY(mutex_) {
#ifndef NDEBUG
    check_owner();
#endif
  }

  // Calls `action` under an Access, or throws the failure of a loop that has failed. An Error from
  // `action` is a refusal, which must leave the protocols usable. Anything else fails the loop.
  template <typename Body>
  decltype(auto) locked(Body&& action) {
    const Access access(*this);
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
    const Access access(*this);
    assert_held();
    guarded(action);
  }

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  void raise_if_failed() const {
    if (failed()) failure_->raise();
  }

  // What this rank waits for. Using it needs the lock, unless it says otherwise.
  PendingOperations& pending() { return pending_; }

  // These need the lock.
  void tick_if_due() noexcept;
  void activate(Client& client);
  void remove(Client& client);  // Or else that no other thread can reach the loop.
  void flush_later(Client& client);
  void set_lookout(Lookout* lookout);
  // Runs `action` once the lock is released. For anything that may run a user's code.
  void defer(std::function<void()> action);
  void defer(Action& action) noexcept;
  // `handler` runs under the lock when the loop fails, and ends what is pending. It must neither
  // throw nor allocate. It can copy and raise the failure without doing so.
  void on_failure(std::function<void(const Failure&)> handler);

  // For the loop's own thread, each time it wakes: runs `handle_events` under the lock, then turns
  // until it is time to sleep. Returns when to call again if it is not woken sooner.
  Time serve(const std::function<void()>& handle_events = nullptr);

 private:
  void check_owner() const;
  void set_owner(std::thread::id owner);
  // Inside a catch block.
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
  void post_lookout(bool awaits) noexcept PLAIT_REQUIRES(mutex_);
  bool arm() noexcept PLAIT_REQUIRES(mutex_);
  void lock() PLAIT_ACQUIRE(mutex_);
  void unlock() noexcept PLAIT_RELEASE(mutex_);
  bool try_turn(bool as_waiter);

  const Clock& clock_;
  Doorbell& doorbell_;
  const std::function<void()> wake_thread_;
  std::atomic<SpinPolicy (*)()> spin_policy_{SpinPolicy::none};

  std::atomic<int> waiters_{0};
  std::atomic<int> sleepers_{0};    // Those of them that rely on the lookout. Raised under mutex_.
  std::atomic<int> contenders_{0};  // Threads blocked on mutex_, which pollers let go first.
  // The clients' topics. Stored before waiters_ is read; ~Waiter does the reverse.
  std::atomic<Topics> topics_{0};
  std::atomic<Time> next_tick_{};  // Stored under mutex_.

  const std::exception_ptr out_of_memory_;  // What the loop fails with for bad_alloc.
  std::optional<Failure> failure_;          // Set once, under mutex_.
  std::atomic<bool> failed_{false};         // Release: set once the failure's handler has returned.

  std::atomic<std::thread::id> owner_;  // Who holds mutex_. Not kept under NDEBUG.

  Mutex mutex_;  // Also guards all clients, and the pending operations.
  PendingOperations pending_;
  std::vector<Client*> clients_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Client*> unflushed_ PLAIT_GUARDED_BY(mutex_);
  Queue<Action> deferred_ PLAIT_GUARDED_BY(mutex_);
  std::function<void(const Failure&)> on_failure_ PLAIT_GUARDED_BY(mutex_);
  Lookout* lookout_ PLAIT_GUARDED_BY(mutex_) = nullptr;
  bool thread_awake_ PLAIT_GUARDED_BY(mutex_) = false;
  bool thread_ticks_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait
