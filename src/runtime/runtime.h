#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "base/fork_guard.h"
#include "base/poller.h"
#include "plait/context.h"
#include "rendezvous/join_listener.h"
#include "runtime/network.h"
#include "runtime/protocol_stack.h"
#include "runtime/settings.h"
#include "runtime/sigterm_hook.h"
#include "runtime/status_server.h"
#include "runtime/trace_file.h"

namespace plait {

// The program's hooks for a thread that calls Plait. Either may be empty.
struct CallerHooks {
  std::function<void()> check_interrupt;   // Throws to end the wait, as on Ctrl-C.
  std::function<std::string()> call_site;  // The file and line of the thread's current call.
};

// What a runtime that a job has grown into takes over from the process's first context, so that the
// program's engine and its shared buffers work with the grown group too.
struct Inheritance {
  std::shared_ptr<void> owner = nullptr;  // Keeps `engine` alive.
  Engine* engine = nullptr;
  std::shared_ptr<Arena> arena = nullptr;
};

// How a runtime of a job that takes newcomers starts.
struct StartOptions {
  // Asked about every kTick until this rank has the roster. True ends the start with
  // CancelledError.
  std::function<bool()> give_up = nullptr;
  // The rest is for a job that grows. Bootstrap explains the first two.
  std::vector<Ip> preferred = {};
  std::optional<Launch::Spread> spread = std::nullopt;
  std::string world_name = {};
  Inheritance inherited = {};
};

// A rank's presence in a job: a ProtocolStack, together with the real clock, transports and loop
// thread that it runs on. It starts and shuts down all of that, and blocks its callers while groups
// form and close.
//
// Any thread may call it. The functions take the event loop's lock themselves, so only the plain
// accessors may be called with it held. The members are set during start(), and the loop's lock
// guards the network, the stack, the join listener, the status server and the status relay.
class Runtime {
 public:
  // Waits for all ranks, and returns the runtime and its world group. The timeout is that of
  // `settings`.
  static std::pair<std::shared_ptr<Runtime>, std::shared_ptr<GroupCore>> start(
      const ContextOptions& options, const Settings& settings, const StartOptions& start = {});

  Loop& loop() { return loop_; }
  ProtocolStack& stack() { return *stack_; }
  const CallerHooks& hooks() const { return hooks_; }
  // Whether collectives compare their call sites.
  bool checks_call_sites() const { return checks_call_sites_; }
  const std::string& leader_ip() const { return leader_ip_; }
  // How many ContextCores are open on it. It starts at 1, for the first. Once 0, it stays 0.
  std::atomic<int>& open_contexts() { return open_contexts_; }

  bool in_forked_child() const { return fork_guard_.in_child(); }
  // Throws Error in a forked child.
  void require_own_process() const {
    if (in_forked_child()) refuse_child();
  }

  // Calls `begin` under the loop's lock and waits for the group. Throws if it cannot form.
  // `on_tick`, by default the check for an interrupt, runs about every kTick (50 ms) meanwhile.
  std::shared_ptr<GroupCore> form(const std::function<std::shared_ptr<PendingGroup>()>& begin,
                                  const std::function<void()>& on_tick = nullptr);
  // Throws CancelledError once the runtime has closed.
  std::shared_ptr<Arena> arena();
  // Memory that the other ranks of this host can map.
  std::shared_ptr<void> allocate(size_t size_bytes) { return arena()->allocate(size_bytes); }
  // Where memory from allocate() lies, for map() on a rank of this host.
  SharedBuffer locate(Bytes memory) { return arena()->locate(memory.data(), memory.size()); }
  // Maps the allocation of `owner` that holds `buffer`. Null if `owner` is not connected through
  // shared memory.
  std::shared_ptr<Mapping> map(const Process& owner, const SharedBuffer& buffer);

  // Opens the sockets for newcomers. Throws Error if the port is taken.
  void listen_for_newcomers(const JoinAddress& address, const std::string& interface);
  int waiting_newcomers() const { return waiting_newcomers_.load(std::memory_order_relaxed); }
  std::vector<JoinConnection> take_applicants();
  void stop_listening_for_newcomers();
  // The job has moved to another runtime. This one takes no more newcomers, and unless it still has
  // groups, `plait status` no longer shows it.
  void retire();

  // Gives the groups' pending sends and collectives up to two seconds to finish, or none if the
  // loop has failed. The result is the end of those two seconds, even if the wait was shorter.
  Time await_drained(std::span<const std::shared_ptr<GroupCore>> groups);
  // Both start with await_drained(). `with_context` tells the peers that the group's context closes
  // too. `interruptible` lets Ctrl-C end the wait for the engines' threads.
  void close(const std::shared_ptr<GroupCore>& group, bool with_context = false) noexcept;
  void shut_down(bool interruptible);
  // shut_down() for a destructor. It joins Plait's threads, and so must not run on one.
  void end() noexcept;

 private:
  Runtime(CallerHooks hooks, const Inheritance& inherited);
  ~Runtime() { end(); }
  static void release(Runtime* runtime);
  [[noreturn]] static void refuse_child();
  std::shared_ptr<GroupCore> join(const ContextOptions& options, const Settings& settings,
                                  const StartOptions& start);
  void on_loop_failure(const Failure& failure);
  void leave();
  void start_status();
  void start_trace(TraceFile file);
  void finish_trace();

  const std::shared_ptr<void> engine_owner_;  // First, so that it is released last.
  const ForkGuard fork_guard_;
  const CallerHooks hooks_;
  std::atomic<int> open_contexts_{1};
  std::atomic<bool> closing_{false};
  SystemClock clock_;
  SharedDoorbell doorbell_;
  Poller poller_;
  Loop loop_;
  std::shared_ptr<Arena> arena_;  // Guarded by the loop's lock; null once closed.
  Seconds host_timeout_{};        // Zero until the world has formed.
  bool had_failure_ = false;      // A group had failed. Guarded by the loop's lock.
  bool checks_call_sites_ = false;
  std::string leader_ip_;
  std::optional<Network> network_;
  std::optional<ProtocolStack> stack_;
  StatusResponder status_responder_{loop_};
  std::optional<StatusRelay> status_relay_;  // Set once the world has formed.
  std::optional<StatusServer> status_server_;
  std::atomic<int> waiting_newcomers_{0};
  std::optional<JoinListener> join_listener_;
  // Set once the world has formed, if PLAIT_TRACE is.
  std::optional<TraceFile> trace_file_;
  std::optional<SigtermHook> sigterm_hook_;
};

}  // namespace plait
