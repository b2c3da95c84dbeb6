#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/blocking_wait.h"
#include "base/clock.h"
#include "base/fork_guard.h"
#include "base/short_lock.h"
#include "base/trace.h"
#include "base/wait.h"
#include "engine/dependency_graph.h"
#include "engine/node.h"
#include "engine/workers.h"
#include "plait/engine.h"

namespace plait::detail {

// The implementation of Engine: it owns the dependency graph and the worker threads, invokes
// `start` bodies, and makes callers wait. `lock_` guards the graph and the workers. No code of the
// user's, not even a destructor, runs under that lock. The public methods take the lock themselves,
// unless they say otherwise. A `run` body goes to a worker thread, and a `start` body is invoked by
// the thread that makes it ready; see plait/instruction.h.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  using Lock = ScopedLock<ShortLock>;

  // Marks the calling thread as being inside this scheduler's instructions.
  class Scope {
   public:
    // If there is a `backlog`, `start` nodes that become ready inside the scope are queued there
    // instead of being invoked at once.
    Scope(const Scheduler& scheduler, IntrusiveQueue<Node>* backlog);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    static bool inside_any();
    // The calling thread's innermost scope of `scheduler`, or null.
    static const Scope* find(const Scheduler& scheduler);
    IntrusiveQueue<Node>* backlog() const { return backlog_; }

   private:
    const Scheduler& scheduler_;
    IntrusiveQueue<Node>* backlog_;
    const Scope* outer_;
  };

  // Borrows `pool`.
  static std::shared_ptr<Scheduler> create(Pool& pool, EngineOptions options);
  static Scheduler& of(const Engine& engine) { return *engine.scheduler_; }

  // Call these two before the first instruction. `trace` must outlive the engine.
  void set_trace(Trace& trace) { trace_ = trace.on() ? &trace : nullptr; }
  // Shows the engine's long waits and callbacks in the pending operations of a context's event
  // loop, which must outlive the engine too.
  void set_loop(Loop& loop) { loop_ = &loop; }
  Loop& loop() const { return *loop_; }
  Trace* trace() const { return trace_; }
  Pool& pool() const { return pool_; }

  // These may use the pool and the options, so only a live Engine calls them.
  Stream make_stream(std::string name, StreamOrder order);
  // An instruction without a stream goes to `fallback`. With `accesses` it is a call on a group.
  void submit(std::span<Instruction> instructions, const Stream& fallback, bool after_all,
              const CallAccesses* accesses = nullptr);
  void wait(Seconds timeout);
  // The parts of wait(). await_submitted() waits until all earlier instructions have ended, and
  // returns the timeout failure if the deadline of `wait` comes first. `subject` names the wait in
  // reports. `should_stop`, if any, is asked about every kTick whether to give up waiting; giving
  // up returns nothing. take_failure() also forgets the failures, and peek_failure() does not.
  std::optional<Failure> await_submitted(BlockingWait& wait, std::string_view subject,
                                         const std::function<bool()>& should_stop = nullptr);
  std::optional<DependencyGraph::FailureSummary> peek_failure();
  std::optional<DependencyGraph::FailureSummary> take_failure();
  std::string stall_report();
  void shutdown(bool interruptible);
  // The first part of shutdown(), which waits for nothing. The threads end by themselves.
  void begin_shutdown();

  // For calls on groups. A call's `start` is invoked even if the call is skipped, since its peers
  // must be told.

  // Whether nothing is unfinished and no failure would skip a call, so that is_clear() holds for
  // any call. Costs one load.
  bool idle() const { return idle_.load(std::memory_order_acquire); }
  // Whether a call with these accesses would neither wait nor be skipped. True after a shutdown.
  bool is_clear(const CallAccesses& accesses);
  // Returns is_clear(). If that holds, adds the call as running on the concurrent `stream`, and
  // sets `done` to the token that ends it. After a shutdown it adds nothing and leaves `done`
  // alone.
  bool try_begin(const Label& name, const Stream& stream, const CallAccesses& accesses, Done& done);
  // For a call that the calling thread has begun on an ordered stream, which it has entered. Adds
  // the call as running there, in the thread's place, and returns the token that ends it. If this
  // throws, the thread is still in the stream.
  Done take_over(const Label& name, const Stream& stream, const CallAccesses& accesses);
  // Why the call that got `done` is skipped. Empty if it is not.
  static std::string reason_to_skip(const Done& done);

  // For the callbacks of Work::then(), which must run even if memory has run out by then.

  // An ordered stream where a body that sleeps may let the next one start; see Overtakable.
  Stream make_overtakable_stream(std::string name);
  // Whether any such body has been overtaken and still runs. Costs one load.
  PLAIT_NO_THREAD_SAFETY_ANALYSIS bool has_overtaken() const { return workers_.has_overtaken(); }
  // Waits for the bodies that the calling thread's body has overtaken, or returns the timeout
  // failure.
  std::optional<Failure> await_overtaken(BlockingWait& wait);
  // Gets the memory and the threads for one submit_reserved(), or throws.
  void reserve();
  // Submits the `run` body that `make_body` returns, with no reads or writes. After a shutdown
  // `make_body` is not called.
  template <typename MakeBody>
  void submit_reserved(const Label& name, const Stream& stream, MakeBody make_body) noexcept {
    Lock lock(lock_);
    graph_.unreserve();
    if (closed_) return;
    Instruction instruction{.name = name, .run = make_body()};
    graph_.add(instruction, stream.state_, /*after_all=*/false, /*accesses=*/nullptr);
    unlock_and_dispatch(lock);
  }

  // For Done and Stream::leave().
  void finish(Node& node, uint64_t serial, std::exception_ptr error) noexcept;
  void leave(StreamState& stream);

  // For the workers.
  // Counts the calls of submit() from outside any instruction. Needs the lock.
  uint64_t outside_submits() const {
    lock_.assume_held();
    return outside_submits_;
  }
  bool has_waiters() const { return waiters_.load(std::memory_order_relaxed) > 0; }
  // Unlocks, then acts on the changes made under the lock: wakes threads, and invokes the `start`
  // bodies that have become ready. This may drop the last reference to the scheduler, unless the
  // caller holds one.
  void unlock_and_dispatch(Lock& lock) PLAIT_RELEASE(lock_);

 private:
  // What is left to do once the lock is released.
  struct Dispatch {
    IntrusiveQueue<Node> starts;
    Workers::Wakeups wakeups;
    bool progressed;
  };

  Scheduler(Pool& pool, EngineOptions options);

  void check_process() const;
  void check(const Instruction& instruction) const;
  void check_open() const PLAIT_REQUIRES(lock_);
  void start_workers() PLAIT_REQUIRES(lock_);
  Dispatch prepare_dispatch() PLAIT_REQUIRES(lock_);
  template <typename Condition>
  std::optional<Failure> await(BlockingWait& wait, std::string_view subject, Condition condition,
                               bool interruptible = true,
                               const std::function<bool()>& should_stop = nullptr)
      PLAIT_EXCLUDES(lock_);
  void await_room(const StreamState& stream) PLAIT_EXCLUDES(lock_);
  SpinPolicy spin_policy() const noexcept;
  void launch(IntrusiveQueue<Node> nodes);
  void invoke(Node& node);
  Done token_for(Node& node, uint64_t serial);
  void publish_idle() PLAIT_REQUIRES(lock_);
  void trace_start_body(const Node& node) const noexcept;

  const ForkGuard fork_guard_;
  Pool& pool_;
  const EngineOptions options_;
  Trace* trace_ = nullptr;

  // An engine without a context registers its waits with this loop, which has no thread.
  const SystemClock clock_;
  Doorbell doorbell_;
  Loop own_loop_{clock_, doorbell_, [] {}};
  Loop* loop_ = &own_loop_;

  alignas(kCacheLineBytes) ShortLock lock_;
  alignas(kCacheLineBytes) bool closing_ PLAIT_GUARDED_BY(lock_) = false;
  bool closed_ PLAIT_GUARDED_BY(lock_) = false;
  // `start` nodes that were handed to launch(), and whose bodies have not all returned.
  size_t launching_ PLAIT_GUARDED_BY(lock_) = 0;
  uint64_t outside_submits_ PLAIT_GUARDED_BY(lock_) = 0;
  DependencyGraph graph_ PLAIT_GUARDED_BY(lock_);
  Workers workers_ PLAIT_GUARDED_BY(lock_);

  // A copy of DependencyGraph::idle(). Release: idle() acquires what the instructions wrote.
  alignas(kCacheLineBytes) std::atomic<bool> idle_{true};

  // Counts the changes that may end a wait. Waiting threads sleep on progress_wakeup_.
  alignas(kCacheLineBytes) std::atomic<uint32_t> progress_count_{0};
  std::atomic<uint32_t> waiters_{0};
  EventCount progress_wakeup_;
};

}  // namespace plait::detail
