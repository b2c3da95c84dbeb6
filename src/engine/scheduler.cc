// The core of the engine: submits instructions to the dependency graph, invokes their `start`
// bodies, waits for them, and shuts down. `lock_` guards the graph and the workers. Changes under
// it end with unlock_and_dispatch(), which wakes threads and runs the user's code only after
// unlocking.

#include "engine/scheduler.h"

#include <chrono>
#include <new>
#include <utility>

#include "base/text.h"

namespace plait::detail {
namespace {

using std::chrono::steady_clock;

thread_local const Scheduler::Scope* innermost_scope = nullptr;

EngineOptions checked(EngineOptions options) {
  if (options.low_water >= options.high_water) {
    throw ArgumentError(str_format("low_water ({}) must be less than high_water ({})",
                                   options.low_water, options.high_water));
  }
  return options;
}

}  // namespace

Scheduler::Scope::Scope(const Scheduler& scheduler, IntrusiveQueue<Node>* backlog)
    : scheduler_(scheduler), backlog_(backlog), outer_(std::exchange(innermost_scope, this)) {}

Scheduler::Scope::~Scope() { innermost_scope = outer_; }

bool Scheduler::Scope::inside_any() { return innermost_scope != nullptr; }

const Scheduler::Scope* Scheduler::Scope::find(const Scheduler& scheduler) {
  const Scope* scope = innermost_scope;
  while (scope != nullptr && &scope->scheduler_ != &scheduler) scope = scope->outer_;
  return scope;
}

std::shared_ptr<Scheduler> Scheduler::create(Pool& pool, EngineOptions options) {
  // A forked child leaks the scheduler: another thread may have been in the middle of a change.
  return {new Scheduler(pool, std::move(options)), [](const Scheduler* scheduler) {
            if (!scheduler->fork_guard_.in_child()) delete scheduler;
          }};
}

Scheduler::Scheduler(Pool& pool, EngineOptions options)
    : pool_(pool),
      options_(checked(std::move(options))),
      graph_({static_cast<size_t>(pool.size()), options_.high_water, options_.low_water}),
      workers_(*this, lock_, graph_, pool.size()) {
  own_loop_.pending().set_warnings({.after = options_.stall_warning});
  own_loop_.pending().set_interrupt_check(options_.check_interrupt);
}

Stream Scheduler::make_stream(std::string name, StreamOrder order) {
  Stream stream;
  stream.state_ = std::make_shared<StreamState>();
  stream.state_->scheduler = shared_from_this();
  stream.state_->name = std::move(name);
  stream.state_->ordered = order == StreamOrder::ordered;
  return stream;
}

Stream Scheduler::make_overtakable_stream(std::string name) {
  Stream stream = make_stream(std::move(name), StreamOrder::ordered);
  stream.state_->overtakable = true;
  return stream;
}

void Scheduler::submit(std::span<Instruction> instructions, const Stream& fallback, bool after_all,
                       const CallAccesses* accesses) {
  const auto stream_of = [&](const Instruction& instruction) -> const auto& {
    return (instruction.stream ? instruction.stream : fallback).state_;
  };
  check_process();
  for (const Instruction& instruction : instructions) check(instruction);
  const bool outside = !Scope::inside_any();
  if (accesses == nullptr) loop_->hand_over_now();  // The instructions may depend on a call.

  Lock lock(lock_);
  if (outside) ++outside_submits_;
  for (const Instruction& instruction : instructions) {
    const StreamState& stream = *stream_of(instruction);
    if (stream.full && outside && !instruction.unthrottled) {
      lock.unlock();
      await_room(stream);
      lock.lock();
    }
    check_open();
    if (instruction.run) start_workers();
  }
  const uint64_t serial_before = graph_.last_serial();
  size_t added = 0;
  try {
    for (; added < instructions.size(); ++added) {
      graph_.add(instructions[added], stream_of(instructions[added]), after_all, accesses);
    }
  } catch (const std::bad_alloc&) {
    graph_.withdraw(instructions.first(added), serial_before + added);
    unlock_and_dispatch(lock);
    throw;
  }
  unlock_and_dispatch(lock);
}

// Waits until a full stream has sunk to its low water mark.
void Scheduler::await_room(const StreamState& stream) {
  BlockingWait wait(*loop_);
  await(wait, "engine.submit", [&] { return !stream.full; });
}

void Scheduler::reserve() {
  const Lock lock(lock_);
  check_open();
  start_workers();
  graph_.reserve();
}

void Scheduler::wait(Seconds timeout) {
  BlockingWait wait(*loop_, timeout);
  if (const std::optional<Failure> late = await_submitted(wait, "engine.wait")) late->raise();
  if (const auto failure = take_failure()) throw failure->error();
}

std::optional<Failure> Scheduler::await_submitted(BlockingWait& wait, std::string_view subject,
                                                  const std::function<bool()>& should_stop) {
  check_process();
  if (Scope::find(*this) != nullptr) {
    throw ArgumentError("an instruction cannot wait for its own engine; use submit_after_all");
  }
  if (idle()) return std::nullopt;
  std::optional<uint64_t> last;
  const auto have_ended = [&] {
    lock_.assume_held();
    if (!last) last = graph_.last_serial();
    return graph_.check_ended(*last);
  };
  return await(wait, subject, have_ended, /*interruptible=*/true, should_stop);
}

std::optional<DependencyGraph::FailureSummary> Scheduler::peek_failure() {
  const Lock lock(lock_);
  return graph_.failure();
}

std::optional<DependencyGraph::FailureSummary> Scheduler::take_failure() {
  Lock lock(lock_);
  auto failure = graph_.failure();
  // Holds a user's exception, so it is destroyed only after the unlock.
  const auto forgotten = graph_.forget_failures();
  publish_idle();
  lock.unlock();
  return failure;
}

std::string Scheduler::stall_report() {
  check_process();
  const Lock lock(lock_);
  return graph_.stall_report();
}

// Nothing wakes waiters when an overtaken body ends, so this rare wait may last a tick longer.
std::optional<Failure> Scheduler::await_overtaken(BlockingWait& wait) {
  return await(wait, "a call of a callback, behind an earlier callback", [this] {
    lock_.assume_held();
    return !workers_.is_overtaking();
  });
}

void Scheduler::begin_shutdown() {
  const std::shared_ptr<Scheduler> self = shared_from_this();
  Lock lock(lock_);
  closing_ = true;
  unlock_and_dispatch(lock);
}

void Scheduler::shutdown(bool interruptible) {
  if (fork_guard_.in_child()) return;
  const std::shared_ptr<Scheduler> self = shared_from_this();
  begin_shutdown();
  if (Scope::find(*this) != nullptr) return;
  BlockingWait wait(own_loop_);  // A context's loop may be half destroyed.
  const auto has_closed = [this] {
    lock_.assume_held();
    return closed_ && launching_ == 0;
  };
  await(wait, "engine.shutdown", has_closed, interruptible);
  Lock lock(lock_);
  std::vector<std::thread> threads = workers_.take_threads();
  lock.unlock();
  for (std::thread& thread : threads) thread.join();
}

bool Scheduler::is_clear(const CallAccesses& accesses) {
  const Lock lock(lock_);
  return closed_ || graph_.is_clear(accesses);
}

bool Scheduler::try_begin(const Label& name, const Stream& stream, const CallAccesses& accesses,
                          Done& done) {
  const Lock lock(lock_);
  if (closed_) return true;
  if (!graph_.is_clear(accesses)) return false;
  Node& node = graph_.begin(name, stream.state_, accesses);
  done = token_for(node, node.serial);
  publish_idle();
  return true;
}

Done Scheduler::take_over(const Label& name, const Stream& stream, const CallAccesses& accesses) {
  const Lock lock(lock_);
  check_open();
  // Another thread may have submitted a conflicting instruction since the call began. The two are
  // then in no defined order, and the call cannot wait any more.
  Node& node = graph_.is_clear(accesses)
                   ? graph_.begin(name, stream.state_, accesses)
                   : graph_.begin(name, stream.state_, {.reported = accesses.reported});
  publish_idle();
  return token_for(node, node.serial);
}

std::string Scheduler::reason_to_skip(const Done& done) {
  if (!done.skipped_) return {};
  const auto failure = done.scheduler_->peek_failure();
  if (!failure || !failure->cause) return "it needs the result of an instruction that failed";
  return str_format("it was skipped, as {} failed: {}", failure->description,
                    describe_cause(failure->cause));
}

void Scheduler::finish(Node& node, uint64_t serial, std::exception_ptr error) noexcept {
  if (fork_guard_.in_child()) return;
  // Once the instruction has ended, another thread may destroy the engine and the caller's token.
  const std::shared_ptr<Scheduler> self = shared_from_this();
  Lock lock(lock_);
  if (closed_ || node.serial != serial) return;
  StreamState& stream = *node.stream;
  if (trace_ != nullptr && !node.is_call() && !node.skip) trace_start_body(node);
  graph_.retire(node, error);
  if (stream.ordered) {
    graph_.release(stream);
  } else {
    graph_.update_stream(stream);
  }
  unlock_and_dispatch(lock);
}

void Scheduler::trace_start_body(const Node& node) const noexcept try {
  trace_->record("engine", node.name.view(), node.started, steady_clock::now(), {},
                 "stream " + node.stream->name);
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the trace goes without it.
}

void Scheduler::leave(StreamState& stream) {
  if (fork_guard_.in_child()) return;
  const std::shared_ptr<Scheduler> self = shared_from_this();
  Lock lock(lock_);
  stream.status.fetch_and(~StreamState::kEntered);
  graph_.update_stream(stream);
  unlock_and_dispatch(lock);
}

// The part of unlock_and_dispatch() that needs the lock. It also completes a shutdown, once nothing
// can run any more.
Scheduler::Dispatch Scheduler::prepare_dispatch() {
  if (closing_ && !closed_ && launching_ == 0 && !graph_.has_ready_starts() &&
      workers_.is_drained()) {
    closed_ = true;
    graph_.abandon_all();
    workers_.stop();
  }
  publish_idle();
  const IntrusiveQueue<Node> starts = graph_.take_ready_starts();
  for (const Node* node = starts.front(); node != nullptr; node = node->next) ++launching_;
  const Workers::Wakeups wakeups = workers_.assign_work();
  const bool progressed = graph_.take_progress() || closed_;
  if (progressed) progress_count_.fetch_add(1, std::memory_order_relaxed);
  return {starts, wakeups, progressed};
}

// Clang's thread-safety analysis does not follow a lock that is passed as an argument.
PLAIT_NO_THREAD_SAFETY_ANALYSIS void Scheduler::unlock_and_dispatch(Lock& lock) {
  const auto [starts, wakeups, progressed] = prepare_dispatch();
  lock.unlock();
  if (wakeups.worker != nullptr) wakeups.worker->notify();
  if (wakeups.watcher != nullptr) wakeups.watcher->notify();
  if (progressed) progress_wakeup_.notify();
  if (!starts.empty()) launch(starts);
}

void Scheduler::publish_idle() {
  const bool idle = graph_.idle();
  if (idle != idle_.load(std::memory_order_relaxed)) idle_.store(idle, std::memory_order_release);
}

Done Scheduler::token_for(Node& node, uint64_t serial) {
  Done done;
  done.scheduler_ = shared_from_this();
  done.node_ = &node;
  done.serial_ = serial;
  done.skipped_ = node.skip;
  return done;
}

void Scheduler::check_process() const {
  if (fork_guard_.in_child()) {
    throw Error("an engine cannot be used in a forked child; make a new one there");
  }
}

void Scheduler::check(const Instruction& instruction) const {
  const auto refuse = [&](const char* reason) {
    throw ArgumentError(str_format("instruction {}{}", quote(instruction.name.view()), reason));
  };
  if (!instruction.run == !instruction.start) refuse(" needs exactly one of .run and .start");
  if (instruction.stream && instruction.stream.state_->scheduler.get() != this) {
    refuse(" names a stream of another engine");
  }
}

void Scheduler::check_open() const {
  if (closed_) throw CancelledError("the engine has been shut down");
}

void Scheduler::start_workers() {
  if (!workers_.started()) workers_.start(pool_.spin_policy());
}

// The pool allocates at its first use, but a shutdown must work without memory.
SpinPolicy Scheduler::spin_policy() const noexcept try {
  return pool_.spin_policy();
} catch (const std::bad_alloc&) {
  return SpinPolicy::none();
}

// Waits until `condition`, which is checked under the lock, or `should_stop` holds. Returns the
// timeout failure if the deadline comes first. Unless `interruptible`, it throws nothing.
template <typename Condition>
std::optional<Failure> Scheduler::await(BlockingWait& wait, std::string_view subject,
                                        Condition condition, bool interruptible,
                                        const std::function<bool()>& should_stop) {
  const auto describe = [&] {
    return WaitReport{.subject = std::string(subject),
                      .detail = " for its own instructions\n" + stall_report(),
                      .who = &wait.loop() == &own_loop_ ? "this process" : "",
                      .local = true};
  };
  Time tick = wait.wake_at();
  for (bool ticked = false;;) {
    Lock lock(lock_);
    if (condition()) return std::nullopt;
    const uint32_t seen = progress_count_.load(std::memory_order_relaxed);
    lock.unlock();
    if (ticked) {
      try {
        if (auto failure = wait.check(describe, interruptible)) return failure;
      } catch (const std::bad_alloc&) {
        if (interruptible) throw;
      }
      if (should_stop && should_stop()) return std::nullopt;
      tick = wait.wake_at();
    }
    wait.loop().hand_over_now();
    ++waiters_;
    wait_until(
        progress_wakeup_, ticked ? SpinPolicy::none() : spin_policy(),
        [&] { return progress_count_ != seen; }, tick);
    --waiters_;
    ticked = steady_clock::now() >= tick;
  }
}

// Invokes `start` bodies. Only the outermost launch() on a thread does so, and nested ones add to
// its queue. The stack thus stays flat, however many bodies end or submit more from inside.
void Scheduler::launch(IntrusiveQueue<Node> nodes) {
  const Scope* outer = Scope::find(*this);
  if (outer != nullptr && outer->backlog() != nullptr) {
    while (!nodes.empty()) outer->backlog()->push_back(nodes.pop_front());
    return;
  }
  const std::shared_ptr<Scheduler> self = shared_from_this();  // A body may destroy the engine.
  size_t count = 0;
  for (const Scope scope(*this, &nodes); !nodes.empty(); ++count) invoke(nodes.pop_front());
  if (fork_guard_.in_child()) return;
  Lock lock(lock_);
  launching_ -= count;
  unlock_and_dispatch(lock);
}

void Scheduler::invoke(Node& node) {
  // The node may be reused as soon as the body has its Done, so take everything out of it first.
  InlineFunction<Done> start = std::move(node.start);
  InlineFunction<> skipped = std::move(node.skipped);
  node.run.reset();
  const uint64_t serial = node.serial;
  std::exception_ptr error;
  try {
    if (!node.skip || node.is_call()) {
      if (trace_ != nullptr) node.started = steady_clock::now();
      return start(token_for(node, serial));
    }
    if (skipped) skipped();
  } catch (...) {
    error = std::current_exception();
    if (!error) throw;  // pthread_exit() is unwinding the thread, and must go on.
  }
  start.reset();
  skipped.reset();
  finish(node, serial, std::move(error));
}

}  // namespace plait::detail
