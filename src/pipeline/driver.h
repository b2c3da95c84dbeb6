#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/blocking_wait.h"
#include "base/loop.h"
#include "pipeline/actors.h"
#include "pipeline/group_post.h"
#include "plait/mutex.h"
#include "runtime/runtime.h"

namespace plait::pipeline {

// Runs one rank's actors on real threads. Each thread fires its own lane, and between firings
// takes in the post for all, so no message waits for another thread to wake.
class Driver {
 public:
  // `group` is the driver's own.
  Driver(Plan plan, Group group, const RunnerOptions& options);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver() { stop_workers(); }

  void step(std::optional<int64_t> microbatches, std::optional<Seconds> timeout);
  void close() { group_.close(); }
  bool in_forked_child() const { return runtime_->in_forked_child(); }

 private:
  class Unlocked;
  static constexpr uint32_t kNoLane = UINT32_MAX;

  // What one thread keeps during a step.
  struct Shift {
    uint32_t lane;
    bool is_caller;
    Time next_look;
    std::optional<Loop::Waiter> waiter = std::nullopt;
  };

  void start_worker(uint32_t lane);
  void stop_workers();
  void open_step(std::optional<int64_t> microbatches, Seconds timeout) PLAIT_EXCLUDES(mutex_);
  void await_workers() PLAIT_EXCLUDES(mutex_);
  void work(uint32_t lane, bool is_caller) PLAIT_EXCLUDES(mutex_);
  void work(Shift& shift) PLAIT_REQUIRES(mutex_);
  void fire_from(Actor& first, Shift& shift) PLAIT_REQUIRES(mutex_);
  std::optional<std::string> fire(Actor& actor, Shift& shift);
  void idle(Shift& shift) PLAIT_REQUIRES(mutex_);
  void look_around(Shift& shift) PLAIT_REQUIRES(mutex_);
  void restart_wait() PLAIT_REQUIRES(mutex_);
  void check_wait() PLAIT_REQUIRES(mutex_);
  void give_up() noexcept PLAIT_REQUIRES(mutex_);
  void announce_change() PLAIT_REQUIRES(mutex_);

  // For the few members that each class opens to any thread.
  Actors& unlocked_actors() PLAIT_NO_THREAD_SAFETY_ANALYSIS { return actors_; }
  const GroupPost& unlocked_post() const PLAIT_NO_THREAD_SAFETY_ANALYSIS { return post_; }

  const Plan plan_;
  const Group group_;
  const std::shared_ptr<Runtime> runtime_;
  const bool has_peers_;
  uint32_t callers_lane_ = kNoLane;

  std::atomic<bool> stepping_{false};
  std::atomic<uint64_t> changes_{0};  // Stored under mutex_; idle threads watch it.

  // Workers wait here for a step, and the caller for them to leave it.
  Bell bell_;
  std::atomic<uint64_t> steps_{0};
  std::atomic<int> busy_workers_{0};
  std::atomic<bool> closing_{false};

  std::vector<std::thread> workers_;  // Fixed once constructed.

  Mutex mutex_;  // Taken before the loop's lock.
  GroupPost post_ PLAIT_GUARDED_BY(mutex_);
  Actors actors_ PLAIT_GUARDED_BY(mutex_);
  std::exception_ptr fatal_ PLAIT_GUARDED_BY(mutex_);  // It has broken the group.
  Seconds timeout_ PLAIT_GUARDED_BY(mutex_){};
  // The step's wait since its latest progress. It keeps the step's deadline.
  std::optional<BlockingWait> wait_ PLAIT_GUARDED_BY(mutex_);
  bool wait_is_shown_ PLAIT_GUARDED_BY(mutex_) = false;
  uint64_t changes_at_last_look_ PLAIT_GUARDED_BY(mutex_) = 0;
};

}  // namespace plait::pipeline
