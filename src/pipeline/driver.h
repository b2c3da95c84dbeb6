#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/blocking_wait.h"
#include "pipeline/packet_streams.h"
#include "plait/mutex.h"
#include "runtime/runtime.h"

namespace plait::pipeline {

// Runs one rank's part of a pipeline on real threads: the caller of step(), and a worker for each
// further thread that has nodes. Each thread fires its own nodes, and between firings delivers the
// packets that have arrived for any thread, so no message waits for another thread to wake.
//
// `mutex_` guards the state of the step. It is released while an action runs or a thread sleeps.
class Driver {
 public:
  // Nothing else may use `group`, since the driver takes over its messages.
  Driver(Plan plan, Group group, const RunnerOptions& options);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver() { stop_workers(); }

  // Runner::step(): runs the graph once over all micro-batches.
  void step(std::optional<int64_t> microbatches, std::optional<Seconds> timeout);
  void close() { group_.close(); }
  bool in_forked_child() const { return runtime_->in_forked_child(); }

 private:
  class Unlocked;
  static constexpr uint32_t kNoThread = UINT32_MAX;

  // What one thread keeps during a step.
  struct StepThread {
    uint32_t index;  // In Plan::threads. kNoThread for a caller that has no nodes.
    bool is_caller;
    Time next_tick;  // When it next checks for interrupts, errors and the deadline.
    std::optional<Loop::Waiter> waiter = std::nullopt;
  };

  void start_worker(uint32_t thread);
  void stop_workers();
  void open_step(std::optional<int64_t> microbatches, Seconds timeout) PLAIT_EXCLUDES(mutex_);
  void await_workers() PLAIT_EXCLUDES(mutex_);
  void work(uint32_t thread, bool is_caller) PLAIT_EXCLUDES(mutex_);
  void deliver_packets() PLAIT_REQUIRES(mutex_);
  bool step_done() const PLAIT_REQUIRES(mutex_) { return protocol_.over() && streams_.flushed(); }
  void fire_from(Actor& first, StepThread& self) PLAIT_REQUIRES(mutex_);
  // Called without `mutex_`. Returns the text of what the action threw, if it did.
  std::optional<std::string> fire(Actor& actor, StepThread& self);
  void idle(StepThread& self) PLAIT_REQUIRES(mutex_);
  void on_tick(StepThread& self) PLAIT_REQUIRES(mutex_);
  void restart_wait() PLAIT_REQUIRES(mutex_);
  void check_wait() PLAIT_REQUIRES(mutex_);
  void fail_step() noexcept PLAIT_REQUIRES(mutex_);
  void notify_change() PLAIT_REQUIRES(mutex_);

  // For the few functions of these classes that need no lock.
  ActorScheduler& unlocked_scheduler() PLAIT_NO_THREAD_SAFETY_ANALYSIS {
    return protocol_.scheduler();
  }
  const PacketStreams& unlocked_streams() const PLAIT_NO_THREAD_SAFETY_ANALYSIS { return streams_; }

  const Plan plan_;
  const Group group_;
  const std::shared_ptr<Runtime> runtime_;
  const bool has_peers_;
  uint32_t callers_thread_ = kNoThread;

  std::atomic<bool> stepping_{false};
  // Counts the step's progress. Stored under mutex_; idle threads watch it.
  std::atomic<uint64_t> changes_{0};

  // Workers wait here for a step to begin, and the caller for the workers to leave the step.
  EventCount wakeup_;
  std::atomic<uint64_t> steps_{0};
  std::atomic<int> busy_workers_{0};
  std::atomic<bool> closing_{false};

  std::vector<std::thread> workers_;  // Fixed once constructed.

  Mutex mutex_;  // Taken before the event loop's lock.
  PacketStreams streams_ PLAIT_GUARDED_BY(mutex_);
  StepProtocol protocol_ PLAIT_GUARDED_BY(mutex_);
  std::exception_ptr fatal_error_ PLAIT_GUARDED_BY(mutex_);  // What has broken the group.
  Seconds timeout_ PLAIT_GUARDED_BY(mutex_){};
  // Set throughout a step. Progress restarts it, so that warnings measure a stall, but its deadline
  // stays that of the step.
  std::optional<BlockingWait> wait_ PLAIT_GUARDED_BY(mutex_);
  bool wait_is_reported_ PLAIT_GUARDED_BY(mutex_) = false;
  uint64_t changes_at_last_tick_ PLAIT_GUARDED_BY(mutex_) = 0;
};

}  // namespace plait::pipeline
