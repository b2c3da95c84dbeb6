// The engine's threads. Workers run the `run` bodies of ready nodes in batches, and a watcher
// thread takes work away from a worker that is stuck in one body. The scheduler's lock (`lock_`)
// guards the state. Bodies run without it, and a worker publishes its progress in the atomic
// `begun`.

#include "engine/workers.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <new>
#include <optional>
#include <span>
#include <tuple>

#include "base/blocking_wait.h"
#include "base/thread.h"
#include "engine/scheduler.h"

namespace plait::detail {
namespace {

using std::chrono::steady_clock;

constexpr Duration kWatchPeriod = std::chrono::milliseconds(1);

// Bodies that are faster than this on average gain more from batches than from more threads.
constexpr Duration kSmallBody = std::chrono::microseconds(1);

// After this many submits during one batch of short bodies, its worker waits for a backlog to form,
// for at most this long.
constexpr uint64_t kStreamingSubmits = 2;
constexpr Duration kMaxBacklogWait = std::chrono::microseconds(30);

// A thread counts as asleep if it runs for less than 1/kIdleShare of the time. One that waits for a
// peer or for Python's GIL still wakes now and then.
constexpr int kIdleShare = 20;

// How long this thread's body may sleep before it is overtaken. Set by Overtakable. The watcher
// reads each worker's value through a pointer.
thread_local std::atomic<Duration> overtaken_after{Duration::max()};

void run_traced(Node& node, Trace& trace) {
  TraceSpan span(&trace, "engine", node.name.view());
  try {
    span.set_detail("stream " + node.stream->name);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the trace goes without it.
  }
  node.run();
}

Duration read_clock(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// Shows a callback that runs long in the registry of pending operations.
class CallbackReport {
 public:
  explicit CallbackReport(Loop& loop) : loop_(loop) {}

  // `serial` is that of the callback's node, or 0 if no callback runs long.
  void update(uint64_t serial, bool holds_up_others) noexcept {
    if (std::exchange(serial_, serial) != serial) wait_.reset();
    if (serial == 0) return;
    if (!wait_) wait_.emplace(loop_, Seconds::max(), PendingOperation::Kind::background);
    const auto describe = [&] {
      return WaitReport{.subject = "a callback",
                        .detail = holds_up_others ? " for it to return, with later callbacks queued"
                                                  : " for it to return"};
    };
    try {
      std::ignore = wait_->check(describe, /*interruptible=*/false);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next update may succeed.
    }
  }
  Time next_update() const { return wait_ ? wait_->wake_at() : kNever; }

 private:
  Loop& loop_;
  uint64_t serial_ = 0;
  std::optional<BlockingWait> wait_;
};

}  // namespace

Overtakable::Overtakable(Duration asleep)
    : outer_(overtaken_after.load(std::memory_order_relaxed)) {
  overtaken_after.store(asleep, std::memory_order_relaxed);
}

Overtakable::~Overtakable() { overtaken_after.store(outer_, std::memory_order_relaxed); }

Workers::~Workers() {
  for (std::thread& thread : threads_) thread.detach();
}

void Workers::start(SpinPolicy policy) {
  lock_.assume_held();
  if (workers_.empty()) {
    policy_ = policy;
    add_worker();
  }
  threads_.reserve(threads_.size() + 1);
  threads_.push_back(
      start_thread("plait-watcher", [this, owner = scheduler_.shared_from_this()] { watch(); }));
  started_ = true;
}

Workers::Wakeups Workers::assign_work() {
  lock_.assume_held();
  Wakeups wakeups;
  const StreamState* stream = activating_ ? nullptr : graph_.next_runnable();
  if (stream != nullptr && (active_ == 0 || (active_ < width_ && stream->batch_limit == 1))) {
    if (Worker* worker = activate_worker()) wakeups.worker = &worker->wakeup;
  }
  needs_watching_ |= graph_.take_callback_activity();
  if (((stream != nullptr && !activating_) || needs_watching_) && !watching_) {
    watching_ = true;
    wakeups.watcher = &watcher_wakeup_;
  }
  return wakeups;
}

bool Workers::is_overtaking() const {
  lock_.assume_held();
  const auto own = std::ranges::find_if(workers_, [](const auto& worker) {
    return worker->overtaken_after == &overtaken_after && worker->end != 0;
  });
  if (own == workers_.end()) return false;
  const Node& node = *(*own)->nodes[(*own)->first];
  return std::ranges::any_of(workers_, [&](const auto& other) {
    const Node* const overtaken = other->overtaken ? other->nodes[other->first] : nullptr;
    return overtaken != nullptr && overtaken->stream == node.stream &&
           overtaken->serial < node.serial;
  });
}

void Workers::stop() {
  lock_.assume_held();
  stopping_ = true;
  for (const auto& worker : workers_) worker->wakeup.notify();
  watcher_wakeup_.notify();
}

void Workers::add_worker() {
  // Nothing may throw once the thread runs.
  threads_.reserve(threads_.size() + 1);
  workers_.reserve(workers_.size() + 1);
  idle_.reserve(workers_.size() + 1);
  auto worker = std::make_unique<Worker>();
  threads_.push_back(start_thread(
      "plait-engine",
      [this, self = worker.get(), owner = scheduler_.shared_from_this()] { work(*self); }));
  ::pthread_getcpuclockid(threads_.back().native_handle(), &worker->cpu_clock);
  idle_.push_back(worker.get());
  workers_.push_back(std::move(worker));
}

// Returns the worker that the caller must wake, or null if none is idle and none could be started.
Workers::Worker* Workers::activate_worker() {
  try {
    if (idle_.empty()) add_worker();
  } catch (const std::exception&) {
    return nullptr;  // The watcher tries again.
  }
  Worker* worker = idle_.back();
  idle_.pop_back();
  ++active_;
  activating_ = true;
  worker->activated.store(true, std::memory_order_relaxed);
  return worker;
}

// Clang's thread-safety analysis cannot tell that lock_ is the scheduler's.
PLAIT_NO_THREAD_SAFETY_ANALYSIS void Workers::unlock_and_dispatch(ScopedLock<ShortLock>& lock) {
  scheduler_.unlock_and_dispatch(lock);
}

// The main function of a worker thread.
void Workers::work(Worker& self) {
  const Scheduler::Scope scope(scheduler_, /*backlog=*/nullptr);
  while (true) {
    wait_until(self.wakeup, policy_, [&] { return self.activated || stopping_; });
    if (stopping_) return;
    ScopedLock lock(lock_);
    self.activated.store(false, std::memory_order_relaxed);
    self.overtaken_after = &overtaken_after;
    activating_ = false;
    BatchResult result;
    while (graph_.next_runnable() != nullptr && active_ <= width_) {
      take_batch(self);
      const size_t size = self.end;
      const uint64_t submits = scheduler_.outside_submits();
      unlock_and_dispatch(lock);
      result = {};  // Destroys the previous batch's exception, outside the lock.
      result = run_batch(self, size);
      lock.lock();
      end_batch(self, result);
      if (result.small && scheduler_.outside_submits() - submits >= kStreamingSubmits &&
          graph_.unfinished() < kMaxBatch) {
        unlock_and_dispatch(lock);
        await_backlog();
        lock.lock();
      }
    }
    --active_;
    idle_.push_back(&self);
    unlock_and_dispatch(lock);
  }
}

void Workers::take_batch(Worker& self) {
  self.first = 0;
  self.end = graph_.take_batch(self.nodes);
  self.begun.store(1, std::memory_order_relaxed);
  self.seen = false;
  ++batches_;
  if (self.end > 1) needs_watching_ = true;
}

// Runs without the lock. Stops at the first failure, or when the watcher has reclaimed the batch.
Workers::BatchResult Workers::run_batch(Worker& self, size_t size) const {
  BatchResult result;
  Trace* const trace = scheduler_.trace();
  const Time start = steady_clock::now();
  do {
    Node& node = *self.nodes[result.ran++];
    try {
      if (!node.skip) {
        trace == nullptr ? node.run() : run_traced(node, *trace);
      } else if (node.skipped) {
        node.skipped();
      }
    } catch (...) {
      result.error = std::current_exception();
      if (!result.error) throw;  // pthread_exit() is unwinding the thread, and must go on.
    }
    node.run.reset();
    node.skipped.reset();
  } while (!result.error && result.ran < size && self.begun.fetch_add(1) < size);
  result.small = steady_clock::now() - start < kSmallBody * static_cast<int>(result.ran);
  return result;
}

void Workers::end_batch(Worker& self, BatchResult& result) {
  Node& last = *self.nodes[result.ran - 1];
  StreamState& stream = *last.stream;
  graph_.put_back(std::span(self.nodes).subspan(result.ran, self.end - result.ran));
  std::exception_ptr no_error;
  for (size_t i = self.first; i + 1 < result.ran; ++i) graph_.retire(*self.nodes[i], no_error);
  graph_.retire(last, result.error);
  stream.batch_limit = result.small ? std::min(2 * stream.batch_limit, kMaxBatch) : 1;
  if (std::exchange(self.overtaken, false)) {
    --overtaken_;
    graph_.update_stream(stream);
  } else {
    graph_.release(stream);
  }
  self.end = 0;
  --batches_;
  if (std::exchange(self.stuck, false)) ++active_;
}

// Runs without the lock. A worker that keeps up with a submitter takes one node at a time, and the
// two spend their time passing cache lines back and forth. So the worker lets a backlog form first.
void Workers::await_backlog() {
  const Time end = steady_clock::now() + kMaxBacklogWait;
  Spinner spinner(policy_);
  while (!scheduler_.has_waiters() && steady_clock::now() < end && spinner.pause()) {
  }
}

// The main function of the watcher thread.
void Workers::watch() {
  const Scheduler::Scope scope(scheduler_, /*backlog=*/nullptr);
  const auto stopped = [this] { return stopping_.load(); };
  CallbackReport report(scheduler_.loop());
  while (true) {
    wait_until(
        watcher_wakeup_, SpinPolicy::none(), [this] { return watching_ || stopping_; },
        report.next_update());
    ScopedLock lock(lock_);
    watching_ = inspect();
    const LongCallback callback = find_long_callback();
    unlock_and_dispatch(lock);
    report.update(callback.serial, callback.holds_up_others);
    if (wait_until(watcher_wakeup_, SpinPolicy::none(), stopped,
                   steady_clock::now() + kWatchPeriod)) {
      return;
    }
  }
}

// Deals with workers that are in the same batch as at the last look. Returns whether to look again.
bool Workers::inspect() {
  bool again = std::exchange(needs_watching_, false);
  for (const auto& worker : workers_) {
    if (worker->end == 0) continue;
    if (worker->stuck) {
      again |= !try_overtake(*worker);
    } else if (std::exchange(worker->seen, true)) {
      reclaim_batch(*worker);
      again |= !try_overtake(*worker);
    } else {
      again = true;
    }
  }
  return again || graph_.next_runnable() != nullptr;
}

// Marks the worker as stuck, and leaves it only the node that it is running. Earlier nodes of its
// batch are retired, and later ones go back to their stream.
void Workers::reclaim_batch(Worker& worker) {
  const size_t begun = worker.begun.exchange(kMaxBatch);
  StreamState& stream = *worker.nodes[begun - 1]->stream;
  graph_.put_back(std::span(worker.nodes).subspan(begun, worker.end - begun));
  std::exception_ptr no_error;
  for (size_t i = 0; i + 1 < begun; ++i) graph_.retire(*worker.nodes[i], no_error);
  worker.first = begun - 1;
  worker.end = begun;
  worker.stuck = true;
  worker.asleep_since = kNever;
  --active_;
  stream.batch_limit = 1;
  graph_.update_stream(stream);
}

Workers::LongCallback Workers::find_long_callback() const {
  LongCallback oldest;
  for (const auto& worker : workers_) {
    if (!worker->stuck) continue;
    const Node& node = *worker->nodes[worker->first];
    if (node.stream->overtakable && (oldest.serial == 0 || node.serial < oldest.serial)) {
      oldest = {node.serial, !worker->overtaken && !node.stream->queue.empty()};
    }
  }
  return oldest;
}

// Releases the stream of a stuck worker whose body is Overtakable and has slept long enough.
// Returns false if the body has yet to sleep that long, so the watcher must look again.
bool Workers::try_overtake(Worker& worker) {
  StreamState& stream = *worker.nodes[worker.first]->stream;
  if (!stream.overtakable || worker.overtaken || stream.queue.empty()) return true;
  const Duration after = worker.overtaken_after->load(std::memory_order_relaxed);
  if (after == Duration::max()) return true;
  const Time now = steady_clock::now();
  const Duration cpu_time = read_clock(worker.cpu_clock);
  if (worker.asleep_since == kNever || cpu_time - worker.cpu_time > after / kIdleShare) {
    worker.asleep_since = now;
    worker.cpu_time = cpu_time;
  }
  if (now - worker.asleep_since < after) return false;
  worker.overtaken = true;
  ++overtaken_;
  graph_.release(stream);
  return true;
}

}  // namespace plait::detail
