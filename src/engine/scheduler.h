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
#include "base/fork.h"
#include "base/short_lock.h"
#include "base/trace.h"
#include "base/wait.h"
#include "engine/graph.h"
#include "engine/node.h"
#include "engine/workers.h"
#include "plait/engine.h"

namespace plait::detail {

// The engine behind its handles: it locks the graph and the workers, invokes `start` bodies and
// makes callers wait. No code of the user's, not even a destructor, runs under its lock.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  using Lock = ScopedLock<ShortLock>;

  // Marks the calling thread as being inside this scheduler's instructions.
  class Scope {
   public:
    // A scope with a `backlog` takes the `start` bodies that become ready inside it.
    Scope(const Scheduler& scheduler, Queue<Node>* backlog);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    static bool inside_any();
    // The calling thread's innermost scope of `scheduler`, or null.
    static const Scope* find(const Scheduler& scheduler);
    Queue<Node>* backlog() const { return backlog_; }

   private:
    const Scheduler& scheduler_;
    Queue<Node>* backlog_;
    const Scope* outer_;
  };

  static std::shared_ptr<Scheduler> create(Pool& pool, EngineOptions options);
  static Scheduler& of(const Engine& engine) { return *engine.scheduler_; }

  // Before the first instruction. `trace` must outlive the engine.
  void set_trace(Trace& trace) { trace_ = trace.on() ? &trace : nullptr; }
  // The same for a context's loop, whose registry then has the engine's long waits and callbacks.
  void set_loop(Loop& loop) { loop_ = &loop; }
  Loop& loop() const { return *loop_; }
  Trace* trace() const { return trace_; }
  Pool& pool() const { return pool_; }

  // These may use the pool and the options, so only a live Engine calls them.
  Stream make_stream(std::string name, StreamOrder order);
  void submit(std::span<Instruction> instructions, const Stream& fallback, bool after_all,
              const Claim* claim = nullptr);
  void wait(Seconds timeout);
  // The parts of wait(). The first waits until all earlier instructions have ended, and returns the
  // timeout failure if the deadline of `wait` comes first. `subject` names it in reports.
  // `is_moot`, if any, is asked at each tick whether to stop waiting.
  std::optional<Failure> settle(BlockingWait& wait, std::string_view subject,
                                const std::function<bool()>& is_moot = nullptr);
  std::optional<Graph::Failure> peek_failure();
  std::optional<Graph::Failure> take_failure();
  std::string stall_report();
  void shutdown(bool interruptible);
  // Its first part, which waits for nothing. The threads end by themselves.
  void begin_shutdown();

  // For calls. One that is submitted with a claim has its `start` invoked even if it is skipped,
  // since its peers must be told.

  // If so, every claim is clear. Costs one load.
  bool idle() const { return idle_.load(std::memory_order_acquire); }
  // Whether a call with this claim would start at once.
  bool is_clear(const Claim& claim);
  // If it would, this counts it as running on the concurrent `stream` until `done`.
  bool try_begin(const Label& name, const Stream& stream, const Claim& claim, Done& done);
  // Empty unless the call that got this token is skipped.
  static std::string reason_to_skip(const Done& done);

  // For callbacks, which must not be lost.

  // An ordered stream whose bodies may be Overtakable.
  Stream make_overtakable_stream(std::string name);
  // Whether any such body has been overtaken and still runs. Costs one load.
  PLAIT_NO_THREAD_SAFETY_ANALYSIS bool has_overtaken() const { return workers_.has_overtaken(); }
  // Waits for those that the calling thread's body has overtaken, or returns the timeout failure.
  std::optional<Failure> await_overtaken(BlockingWait& wait);
  // Gets the memory and the threads for one submit_reserved(), or throws.
  void reserve();
  // Submits the `run` body that `make_body` returns, which has no reads or writes. After a shutdown
  // it is not called.
  template <typename MakeBody>
  void submit_reserved(const Label& name, const Stream& stream, MakeBody make_body) noexcept {
    Lock lock(lock_);
    graph_.unreserve();
    if (closed_) return;
    Instruction instruction{.name = name, .run = make_body()};
    graph_.add(instruction, stream.state_, false, nullptr);
    unlock_and_dispatch(lock);
  }

  void finish(Node& node, uint64_t serial, std::exception_ptr error) noexcept;
  void leave(StreamState& stream);

  // For the workers.
  // Counts the calls of submit() from outside any instruction. Needs the lock.
  uint64_t outside_submits() const {
    lock_.assume_held();
    return outside_submits_;
  }
  bool has_waiters() const { return waiters_.load(std::memory_order_relaxed) > 0; }
  // Unlocks, then does what the changes made under the lock call for. This may drop the last
  // reference to the scheduler, unless the caller holds one.
  void unlock_and_dispatch(Lock& lock) PLAIT_RELEASE(lock_);

 private:
  // What is left to do once the lock is released.
  struct Dispatch {
    Queue<Node> direct;
    Workers::Wakeups wakeups;
    bool news;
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
                               const std::function<bool()>& is_moot = nullptr)
      PLAIT_EXCLUDES(lock_);
  void await_room(const StreamState& stream) PLAIT_EXCLUDES(lock_);
  SpinPolicy spin_policy() const noexcept;
  void launch(Queue<Node> nodes);
  void invoke(Node& node);
  Done token_for(Node& node, uint64_t serial);
  void publish_idle() PLAIT_REQUIRES(lock_);
  void trace_start_body(const Node& node) const noexcept;

  const ForkGuard fork_guard_;
  Pool& pool_;
  const EngineOptions options_;
  Trace* trace_ = nullptr;

  // A loop without a thread, whose registry has the waits of an engine without a context.
  const SystemClock clock_;
  Doorbell doorbell_;
  Loop own_loop_{clock_, doorbell_, [] {}};
  Loop* loop_ = &own_loop_;

  alignas(kCacheLineBytes) ShortLock lock_;
  alignas(kCacheLineBytes) bool closing_ PLAIT_GUARDED_BY(lock_) = false;
  bool closed_ PLAIT_GUARDED_BY(lock_) = false;
  // Nodes given to launch() that it has not got through.
  size_t launching_ PLAIT_GUARDED_BY(lock_) = 0;
  uint64_t outside_submits_ PLAIT_GUARDED_BY(lock_) = 0;
  Graph graph_ PLAIT_GUARDED_BY(lock_);
  Workers workers_ PLAIT_GUARDED_BY(lock_);

  // Follows Graph::idle(). Release: idle() acquires what the instructions wrote.
  alignas(kCacheLineBytes) std::atomic<bool> idle_{true};

  // Counts the changes that a waiter may care about.
  alignas(kCacheLineBytes) std::atomic<uint32_t> news_{0};
  std::atomic<uint32_t> waiters_{0};
  Bell news_bell_;
};

}  // namespace plait::detail
