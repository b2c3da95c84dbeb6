#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/pending_operations.h"
#include "base/wait.h"
#include "plait/mutex.h"

namespace plait {

// Moves a rank's protocols, which all run under its one lock and never block.
//
// Any thread may turn it. A thread that waits for a result turns it itself, which saves two
// hand-offs. While none does, the loop's own thread (or a simulator) calls serve().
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

  // Holds the loop's lock. At its end the loop turns once, and whatever was left to do is handed
  // to a waiting thread or to the loop's own.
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
  void assert_held() const {
#ifndef NDEBUG
    check_owner();
#endif
  }

  // What this rank waits for. Using it needs the lock, unless it says otherwise.
  PendingOperations& pending() { return pending_; }

  // These need the lock.
  void tick_if_due();
  void activate(Client& client);
  void remove(Client& client);
  void flush_later(Client& client) { unflushed_.push_back(&client); }
  void set_lookout(Lookout* lookout) { lookout_ = lookout; }
  // Runs `action` once the lock is released. For anything that may run a user's code.
  void defer(std::function<void()> action) { deferred_.push_back(std::move(action)); }

  // For the loop's own thread, each time it wakes: runs `handle_events` under the lock, then turns
  // until it is time to sleep. Returns when to call again if it is not woken sooner.
  Time serve(const std::function<void()>& handle_events = nullptr);

 private:
  void check_owner() const;
  void set_owner(std::thread::id owner);
  void flush();
  bool turn();
  bool arm();
  void lock();
  void unlock();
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

  std::atomic<std::thread::id> owner_;  // Who holds mutex_. Not kept under NDEBUG.

  std::mutex mutex_;  // Guards the rest, and all clients.
  PendingOperations pending_;
  std::vector<Client*> clients_;
  std::vector<Client*> unflushed_;
  std::vector<std::function<void()>> deferred_;
  Lookout* lookout_ = nullptr;
  bool thread_awake_ = false;
  bool thread_ticks_ = false;
};

}  // namespace plait
