#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "base/short_lock.h"
#include "base/wait.h"
#include "engine/dependency_graph.h"
#include "engine/node.h"

namespace plait::detail {

// Lets a sleeping callback be overtaken. While one lives in a body on an overtakable stream, the
// stream's next body may start on another thread once this thread has used next to no CPU time for
// `asleep`. Duration::max() means never. Outside such a body it has no effect.
class Overtakable {
 public:
  explicit Overtakable(Duration asleep);
  Overtakable(const Overtakable&) = delete;
  Overtakable& operator=(const Overtakable&) = delete;
  ~Overtakable();

 private:
  const Duration outer_;
};

// The engine's threads that run `run` bodies. The scheduler's lock guards the state, and callers
// hold it, except where noted.
//
// A worker takes a batch of one stream's nodes and retires them together, so short bodies share the
// cost of the lock. Any body may turn out to block. So a watcher thread looks every millisecond
// while other work could be delayed. It takes the rest of a batch from a worker that is "stuck" in
// one body, and lets another worker stand in for it.
class Workers {
 public:
  // What the caller must notify after unlocking. Either may be null.
  struct Wakeups {
    EventCount* worker = nullptr;
    EventCount* watcher = nullptr;
  };

  // Borrows the scheduler, its lock and its graph. At most `width` workers are active at once.
  Workers(Scheduler& scheduler, ShortLock& lock, DependencyGraph& graph, size_t width)
      : scheduler_(scheduler), lock_(lock), graph_(graph), width_(width) {}
  // Detaches the threads that nobody joined. They have nothing left to do.
  ~Workers();

  bool started() const { return started_; }
  // Starts the watcher and the first worker, which is all that progress needs. Throws Error.
  void start(SpinPolicy policy);

  // Activates a worker if a stream is runnable. If that is not possible yet, has the watcher look.
  Wakeups assign_work();
  // Whether no body is running or ready to.
  bool is_drained() const {
    lock_.assume_held();
    return batches_ == 0 && graph_.next_runnable() == nullptr;
  }

  // Whether any body that is still running has been overtaken. Needs no lock.
  bool has_overtaken() const { return overtaken_.load(std::memory_order_relaxed) != 0; }
  // Whether the calling thread runs a body that has overtaken one which is still running.
  bool is_overtaking() const;

  // Tells all threads to end.
  void stop();
  // For the caller to join after unlocking.
  std::vector<std::thread> take_threads() {
    lock_.assume_held();
    return std::exchange(threads_, {});
  }

 private:
  static constexpr size_t kMaxBatch = 64;

  struct alignas(kCacheLineBytes) Worker {
    // The batch is nodes[first, end). Its worker reads `nodes` without the lock.
    std::array<Node*, kMaxBatch> nodes{};
    size_t first = 0;
    size_t end = 0;
    // How many nodes the worker has begun. Needs no lock. Each increment also publishes that the
    // node before has ended.
    std::atomic<size_t> begun{0};
    bool seen = false;   // The watcher has seen this batch.
    bool stuck = false;  // The watcher has seen it twice, and has reclaimed the rest.

    bool overtaken = false;  // Stuck, and its stream has been released to other workers.
    const std::atomic<Duration>* overtaken_after = nullptr;  // What Overtakable set on its thread.
    clockid_t cpu_clock{};
    Time asleep_since;    // The worker has used next to no CPU time since then.
    Duration cpu_time{};  // What `cpu_clock` showed at `asleep_since`.

    alignas(kCacheLineBytes) std::atomic<bool> activated{false};  // It should look for work.
    EventCount wakeup;
  };

  struct BatchResult {
    size_t ran = 0;
    std::exception_ptr error;  // Of the last body that ran.
    bool small = false;        // The bodies were short enough to be worth batching.
  };

  // The oldest body on an overtakable stream that a worker is stuck in.
  struct LongCallback {
    uint64_t serial = 0;           // 0 if there is none.
    bool holds_up_others = false;  // Later bodies of its stream wait for it.
  };

  void add_worker() PLAIT_REQUIRES(lock_);
  Worker* activate_worker() PLAIT_REQUIRES(lock_);
  void work(Worker& self);
  void take_batch(Worker& self) PLAIT_REQUIRES(lock_);
  BatchResult run_batch(Worker& self, size_t size) const;
  void end_batch(Worker& self, BatchResult& result) PLAIT_REQUIRES(lock_);
  void await_backlog();
  void watch();
  bool inspect() PLAIT_REQUIRES(lock_);
  void reclaim_batch(Worker& worker) PLAIT_REQUIRES(lock_);
  LongCallback find_long_callback() const PLAIT_REQUIRES(lock_);
  bool try_overtake(Worker& worker) PLAIT_REQUIRES(lock_);
  void unlock_and_dispatch(ScopedLock<ShortLock>& lock) PLAIT_RELEASE(lock_);

  Scheduler& scheduler_;
  ShortLock& lock_;  // The scheduler's.
  DependencyGraph& graph_ PLAIT_GUARDED_BY(lock_);
  const size_t width_;  // The most active workers.

  size_t active_ PLAIT_GUARDED_BY(lock_) = 0;   // Workers that are neither idle nor stuck.
  size_t batches_ PLAIT_GUARDED_BY(lock_) = 0;  // Workers that have a batch.
  // A worker was activated and has not yet looked for work.
  bool activating_ PLAIT_GUARDED_BY(lock_) = false;
  // A batch of several, or a callback, was taken since the watcher last looked.
  bool needs_watching_ PLAIT_GUARDED_BY(lock_) = false;
  bool started_ = false;
  std::vector<Worker*> idle_ PLAIT_GUARDED_BY(lock_);

  SpinPolicy policy_;
  std::vector<std::unique_ptr<Worker>> workers_ PLAIT_GUARDED_BY(lock_);
  std::vector<std::thread> threads_ PLAIT_GUARDED_BY(lock_);

  // Changed under the lock, and read without it by threads that wait.
  std::atomic<bool> stopping_{false};
  std::atomic<bool> watching_{false};
  std::atomic<size_t> overtaken_{0};
  EventCount watcher_wakeup_;
};

}  // namespace plait::detail
