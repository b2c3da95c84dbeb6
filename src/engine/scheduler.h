#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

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
  using Lock = std::unique_lock<ShortLock>;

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
  Trace* trace() const { return trace_; }
  Pool& pool() const { return pool_; }

  // These may use the pool and the options, so only a live Engine calls them.
  Stream make_stream(std::string name, StreamOrder order);
  void submit(std::span<Instruction> instructions, const Stream& fallback, bool after_all,
              const Claim* claim = nullptr);
  void wait(Seconds timeout);
  // The parts of wait(). The first says whether all earlier instructions ended before `deadline`.
  bool settle(Time deadline);
  std::optional<Graph::Failure> peek_failure();
  std::optional<Graph::Failure> take_failure();
  std::string stall_report();
  // Waits until no instruction runs or is ready to. Inside one it returns at once.
  void drain();
  void shutdown(bool interruptible);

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

  void finish(Node& node, uint64_t serial, std::exception_ptr error);
  void leave(StreamState& stream);

  // For the workers.
  Lock lock() { return Lock(lock_); }
  // Counts the calls of submit() from outside any instruction. Needs the lock.
  uint64_t outside_submits() const { return outside_submits_; }
  bool has_waiters() const { return waiters_.load(std::memory_order_relaxed) > 0; }
  // Unlocks, then does what the changes made under the lock call for. This may drop the last
  // reference to the scheduler, unless the caller holds one.
  void unlock_and_dispatch(Lock& lock);

 private:
  Scheduler(Pool& pool, EngineOptions options);

  void check_process() const;
  void check(const Instruction& instruction) const;
  void check_open() const;
  template <typename Condition>
  bool await(Lock& lock, Time deadline, bool interruptible, Condition condition);
  void launch(Queue<Node> nodes);
  void invoke(Node& node);
  Done token_for(Node& node, uint64_t serial);
  void publish_idle();

  const ForkGuard fork_guard_;
  Pool& pool_;
  const EngineOptions options_;
  Trace* trace_ = nullptr;

  alignas(kCacheLineBytes) ShortLock lock_;
  alignas(kCacheLineBytes) bool closing_ = false;
  bool closed_ = false;
  size_t launching_ = 0;  // Nodes given to launch() that it has not got through.
  uint64_t outside_submits_ = 0;
  Graph graph_;
  Workers workers_;

  // Follows Graph::idle(). Release: idle() acquires what the instructions wrote.
  alignas(kCacheLineBytes) std::atomic<bool> idle_{true};

  // Counts the changes that a waiter may care about.
  alignas(kCacheLineBytes) std::atomic<uint32_t> news_{0};
  std::atomic<uint32_t> waiters_{0};
  Bell news_bell_;
};

}  // namespace plait::detail
