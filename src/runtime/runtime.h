#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "base/fork.h"
#include "base/poller.h"
#include "plait/context.h"
#include "runtime/network.h"
#include "runtime/node.h"
#include "runtime/settings.h"
#include "runtime/status.h"
#include "runtime/trace_file.h"

namespace plait {

// A Node in a real process: its clock, sockets and thread, and the waits that users' threads do.
// Nothing here may be called with the loop's lock.
class Runtime {
 public:
  struct Started {
    std::shared_ptr<Runtime> runtime;
    std::shared_ptr<GroupCore> world;
  };
  // Waits for all ranks.
  static Started start(const ContextOptions& options);

  Loop& loop() { return loop_; }
  Node& node() { return *node_; }
  const CallerHooks& hooks() const { return hooks_; }
  const std::string& leader_ip() const { return leader_ip_; }

  bool in_forked_child() const { return fork_guard_.in_child(); }
  void require_own_process() const {
    if (in_forked_child()) refuse_child();
  }

  // Calls `begin` under the loop's lock and waits for the group. Throws if it cannot form.
  std::shared_ptr<GroupCore> form(const std::function<std::shared_ptr<Forming>()>& begin) {
    return form(begin, hooks_.check_interrupt);
  }
  std::shared_ptr<void> allocate(size_t size_bytes);
  // Where memory from allocate() lies, for map() on a rank of this host.
  SharedBuffer locate(Bytes memory);
  // As ShmTransport::map().
  std::shared_ptr<Mapping> map(const Process& owner, const SharedBuffer& buffer);

  // Both give pending work a moment to finish.
  void close(GroupCore& group, bool with_context = false) noexcept;
  void close() { shut_down(true); }
  // The same for a destructor, on a thread that is not Plait's.
  void end() noexcept;

 private:
  explicit Runtime(CallerHooks hooks);
  ~Runtime() { end(); }
  static void release(Runtime* runtime);
  [[noreturn]] static void refuse_child();
  void open_to_view(std::optional<TraceFile> trace_file);
  std::shared_ptr<Arena> arena();
  void write_trace();
  std::shared_ptr<GroupCore> join(const ContextOptions& options, const Settings& settings,
                                  Seconds timeout, NodeOptions node_options);
  std::shared_ptr<GroupCore> form(const std::function<std::shared_ptr<Forming>()>& begin,
                                  const std::function<void()>& on_tick);
  void on_loop_failure(const Failure& failure);
  void leave();
  void shut_down(bool interruptible);

  const ForkGuard fork_guard_;
  const CallerHooks hooks_;
  std::atomic<bool> closing_{false};
  SystemClock clock_;
  SharedDoorbell doorbell_;
  Poller poller_;
  Loop loop_;
  std::shared_ptr<Arena> arena_;  // Guarded by the loop's lock; null once closed.
  Seconds host_timeout_{};        // Zero until the world has formed.
  bool had_failure_ = false;      // In any group. Guarded by the loop's lock.
  std::string leader_ip_;
  std::optional<Network> network_;
  std::optional<Node> node_;
  std::optional<StatusDesk> status_desk_;
  std::optional<TraceFile> trace_file_;
};

}  // namespace plait
