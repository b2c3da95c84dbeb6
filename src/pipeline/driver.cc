// The threads that run one rank's part of a pipeline: each delivers packets, fires its own nodes,
// sleeps when none can fire, and once a tick (50 ms) checks for interrupts, errors and the
// deadline. `mutex_` guards the step's state, and is taken before the event loop's lock.

#include "pipeline/driver.h"

#include <ctime>
#include <tuple>
#include <utility>

#include "base/scope_exit.h"
#include "base/thread.h"
#include "base/trace.h"
#include "runtime/group_handle.h"

namespace plait::pipeline {
namespace {

constexpr Duration kShortFiring = std::chrono::milliseconds(20);

// This clock lags by a few milliseconds. But reading it costs a tenth of the time from one firing
// to the next, where the precise clock would cost most of that time.
Time coarse_now() {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return Time(std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec));
}

}  // namespace

// Releases the driver's lock for a scope.
class PLAIT_SCOPED_CAPABILITY Driver::Unlocked {
 public:
  Unlocked(Mutex& mutex, const Loop& loop) PLAIT_RELEASE(mutex) PLAIT_NO_THREAD_SAFETY_ANALYSIS
      : mutex_(mutex),
        loop_(loop) {
    mutex_.unlock();
  }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  // It spins first, since the lock is held for far less time than it takes to sleep on it.
  // PLAIT_RELEASE() tells the analysis that the destructor undoes what the constructor did.
  ~Unlocked() PLAIT_RELEASE() PLAIT_NO_THREAD_SAFETY_ANALYSIS {
    for (Spinner spinner(loop_.spin_policy()); !mutex_.try_lock();) {
      if (spinner.pause()) continue;
      mutex_.lock();
      break;
    }
  }

 private:
  Mutex& mutex_;
  const Loop& loop_;
};

Driver::Driver(Plan plan, Group group, const RunnerOptions& options)
    : plan_(std::move(plan)),
      group_(std::move(group)),
      runtime_(GroupHandle::of(group_).runtime()),
      has_peers_(group_.size() > 1),
      streams_(GroupHandle::of(group_).core()),
      protocol_(plan_, {group_.rank(), group_.members(), streams_, options.fixed_order,
                        &runtime_->loop().wakeup()}) {
  {
    const Loop::Lock access(runtime_->loop());
    runtime_->stack().add_role(str_format("pipeline rank {}", group_.rank()));
  }
  try {
    for (uint32_t thread = 0; thread < plan_.threads.size(); ++thread) {
      if (plan_.threads[thread].rank != group_.rank()) continue;
      if (plan_.threads[thread].number == 0) {
        callers_thread_ = thread;
      } else {
        start_worker(thread);
      }
    }
  } catch (...) {
    stop_workers();
    throw;
  }
}

void Driver::start_worker(uint32_t thread) {
  workers_.reserve(workers_.size() + 1);  // So that push_back() cannot lose a running thread.
  workers_.push_back(start_thread("plait-actor", [this, thread, served = uint64_t{0}]() mutable {
    while (true) {
      wait_until(wakeup_, runtime_->loop().spin_policy(),
                 [&] { return closing_.load() || steps_.load() != served; });
      if (closing_.load()) return;
      ++served;
      work(thread, /*is_caller=*/false);
      --busy_workers_;
      wakeup_.notify();
    }
  }));
}

void Driver::stop_workers() {
  closing_ = true;
  wakeup_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void Driver::step(std::optional<int64_t> microbatches, std::optional<Seconds> timeout) {
  runtime_->require_own_process();
  if (timeout) require_timeout(*timeout);
  if (stepping_.exchange(true)) throw ArgumentError("step: this runner is already in a step");
  const ScopeExit end_stepping([this] { stepping_ = false; });
  runtime_->loop().raise_if_failed();
  if (const std::exception_ptr error = group_.error()) std::rethrow_exception(error);

  open_step(microbatches, timeout.value_or(group_.timeout()));
  work(callers_thread_, /*is_caller=*/true);
  await_workers();

  const ScopedLock lock(mutex_);
  wait_.reset();
  streams_.close_step();
  if (!fatal_error_) return protocol_.end();
  protocol_.scheduler().clear();
  std::rethrow_exception(std::exchange(fatal_error_, nullptr));
}

void Driver::open_step(std::optional<int64_t> microbatches, Seconds timeout) {
  const ScopedLock lock(mutex_);
  timeout_ = timeout;
  wait_.emplace(runtime_->loop(), timeout);
  wait_is_reported_ = false;
  try {
    streams_.open_step();
    protocol_.begin(microbatches);
  } catch (...) {
    fail_step();
  }
  busy_workers_ = static_cast<int>(workers_.size());
  ++steps_;
  wakeup_.notify();
}

// Nothing can end this wait early, since the workers' nodes use the step's messages.
void Driver::await_workers() {
  const auto all_left = [&] { return busy_workers_.load() == 0; };
  if (all_left()) return;
  BlockingWait wait(runtime_->loop());
  const auto report = [] {
    return WaitReport{.subject = "the end of a pipeline's step", .detail = " for its own nodes"};
  };
  while (!wait_until(wakeup_, runtime_->loop().spin_policy(), all_left, wait.wake_at())) {
    try {
      std::ignore = wait.check(report, /*interruptible=*/false);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): only the report is lost.
    }
  }
}

void Driver::work(uint32_t thread, bool is_caller) {
  StepThread self{thread, is_caller, coarse_now() + kTick};
  const ScopedLock lock(mutex_);
  try {
    while (!fatal_error_) {
      deliver_packets();
      if (Actor* const actor =
              thread == kNoThread ? nullptr : protocol_.scheduler().start(thread)) {
        fire_from(*actor, self);
      } else if (step_done()) {
        return notify_change();
      } else {
        idle(self);
      }
      if (coarse_now() >= self.next_tick) on_tick(self);
    }
  } catch (...) {
    fail_step();
  }
}

void Driver::deliver_packets() {
  if (streams_.deliver(protocol_)) notify_change();
}

// Fires `first`, and then the thread's next nodes for as long as that needs no lock.
void Driver::fire_from(Actor& first, StepThread& self) {
  if (wait_is_reported_) restart_wait();
  Actor* actor = &first;
  std::optional<std::string> thrown;
  {
    const Unlocked unlocked(mutex_, runtime_->loop());
    while (actor != nullptr) {
      thrown = fire(*actor, self);
      if (thrown || !unlocked_scheduler().can_continue_unlocked(*actor) ||
          unlocked_streams().has_input() || coarse_now() >= self.next_tick) {
        break;
      }
      actor = unlocked_scheduler().continue_unlocked(*actor);
    }
  }
  if (fatal_error_) return;
  protocol_.end_run(self.index, actor, std::move(thrown));
  notify_change();
  // Releasing the loop's lock turns the loop once (polls its clients), which reads the packets that
  // have come.
  if (has_peers_) const Loop::Lock turn(runtime_->loop());
}

// While this thread holds a Loop::Waiter, the loop's own thread is not woken for each packet, which
// would cost more than a short firing. But the rank's other work then moves only between firings
// and at each tick. So the thread keeps its waiter only if the node's last firing was short, and
// all packets are small and sent. It also drops the waiter if it can continue unlocked, because
// that path never turns the loop.
std::optional<std::string> Driver::fire(Actor& actor, StepThread& self) {
  Time start;
  if (has_peers_) start = coarse_now();
  const PacketStreams& streams = unlocked_streams();
  if (!actor.was_short || unlocked_scheduler().can_continue_unlocked(actor) ||
      streams.carries_bulk() || !streams.flushed()) {
    self.waiter.reset();
  } else if (!self.waiter) {
    self.waiter.emplace(runtime_->loop());
  }
  std::optional<std::string> thrown;
  if (Trace& trace = runtime_->stack().trace(); trace.on()) {
    TraceSpan span(&trace, "pipeline", actor.node->name);
    span.set_detail(
        str_format("step {}, micro-batch {}", actor.firing.step, actor.firing.microbatch));
    thrown = actor.fire();
  } else {
    thrown = actor.fire();
  }
  if (has_peers_) actor.was_short = coarse_now() - start < kShortFiring;
  return thrown;
}

void Driver::idle(StepThread& self) {
  const uint64_t seen = changes_.load(std::memory_order_relaxed);
  const bool flushing = protocol_.over();
  Loop& loop = runtime_->loop();
  const Unlocked unlocked(mutex_, loop);
  if (!self.waiter) self.waiter.emplace(loop);
  const auto has_input = [&] {
    return changes_.load(std::memory_order_relaxed) != seen || unlocked_streams().has_input() ||
           (flushing && unlocked_streams().flushed()) ||
           (self.index != kNoThread && unlocked_scheduler().has_handoffs(self.index));
  };
  self.waiter->wait(has_input, std::max(self.next_tick, loop.now() + kTick / 4));
}

void Driver::on_tick(StepThread& self) {
  self.next_tick = coarse_now() + kTick;
  if (self.is_caller) {
    const Unlocked unlocked(mutex_, runtime_->loop());
    runtime_->loop().pending().check_interrupt();
  }
  if (step_done()) return;
  if (const std::exception_ptr error = group_.error()) std::rethrow_exception(error);
  deliver_packets();  // Packets that have arrived may end the step before the deadline does.
  if (step_done()) return;
  if (std::exchange(changes_at_last_tick_, changes_.load()) != changes_.load()) restart_wait();
  check_wait();
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): there is a wait throughout a step.
void Driver::restart_wait() {
  const Time deadline = wait_->deadline();
  Loop& loop = runtime_->loop();
  wait_.emplace(loop, deadline == kNever ? Seconds::max() : Seconds(deadline - loop.now()));
  wait_is_reported_ = false;
}

// Tells the registry of pending operations, which issues warnings and feeds `plait status`, what
// the step waits for. Throws at the deadline.
void Driver::check_wait() {
  std::vector<Rank> missing;
  const auto report = [&] {
    mutex_.assume_held();
    wait_is_reported_ = true;
    StepProtocol::Waits waits = protocol_.waits();
    if (protocol_.over()) waits.ranks = streams_.unflushed_ranks();
    // A rank whose node is running holds the others up, whatever its other nodes wait for.
    if (!protocol_.scheduler().is_firing()) missing = std::move(waits.ranks);
    return WaitReport{.subject = str_format("step {}", protocol_.step()),
                      .group = group_.name(),
                      .missing = missing,
                      .detail = ", and no node has fired meanwhile" + waits.nodes};
  };
  std::optional<Failure> failure = wait_->check(report, /*interruptible=*/false);
  if (!failure) return;
  // The registry of pending operations may have traced the wait to other ranks, and then its text
  // stands. Otherwise the nodes' waits explain the timeout best.
  if (failure->ranks == missing) {
    const StepProtocol::Waits waits = protocol_.waits();
    if (missing.empty()) failure->ranks = waits.ranks;
    failure->text =
        str_format("rank {}{}{}", group_.members()[group_.rank()],
                   failure->ranks.empty() ? " is still at work"
                                          : " waits for " + describe_ranks(failure->ranks),
                   waits.nodes);
  }
  failure->text = str_format("step {} did not end in {}: {}", protocol_.step(), describe(timeout_),
                             failure->text);
  failure->raise();
}
// NOLINTEND(bugprone-unchecked-optional-access)

// Breaks the group with the exception that is being handled.
void Driver::fail_step() noexcept {
  try {
    throw;
  } catch (const std::exception&) {
    if (!fatal_error_) fatal_error_ = std::current_exception();
  } catch (...) {
    fatal_error_ = std::current_exception();  // An interrupt replaces an earlier error.
  }
  GroupHandle::of(group_).core().give_up();
  notify_change();
}

void Driver::notify_change() {
  changes_.store(changes_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  if (!workers_.empty()) runtime_->loop().wakeup().notify(kLocalTopic);
}

}  // namespace plait::pipeline
