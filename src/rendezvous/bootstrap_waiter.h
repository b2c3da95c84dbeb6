#pragma once

#include <functional>
#include <future>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/blocking_wait.h"
#include "base/loop.h"
#include "base/poller.h"
#include "rendezvous/launch.h"
#include "rendezvous/network_settings.h"
#include "transport/remote_transport.h"
#include "transport/tcp/endpoint.h"
#include "transport/tcp/tls.h"

namespace plait {

// The outcome of BootstrapWaiter::dial().
struct DialResult {
  AuthenticatedSocket socket = {};  // If it is empty, the other fields say why.
  DisconnectCause cause = DisconnectCause::never_connected;
  std::string detail = {};
};

// Does all the blocking of a process that looks for its job. Its waits together are one pending
// operation (base/pending_operations.h): they share a deadline, show in `plait status`, and throw
// on a timeout or Ctrl-C. Each `detail` says in those reports what is awaited.
//
// Only the thread that starts the job uses it, and that thread must not hold the event loop's lock.
class BootstrapWaiter {
 public:
  enum class Awaited : uint8_t { launcher, leader, all, running_job };

  BootstrapWaiter(Loop& loop, Poller& poller, Seconds timeout, const NetworkSettings& settings);

  Loop& loop() const { return loop_; }
  Poller& poller() const { return poller_; }
  RemoteOptions remote_options(const JobKey& key) const { return {key, host_timeout_, wants_tls_}; }
  // Whom the reports name. At first that is the launcher.
  void set_awaited(Awaited awaited) { awaited_ = awaited; }
  // Ends the pending operation, after the last wait.
  void finish() { wait_.restart(); }

  // Updates the report, and throws on a timeout, an interrupt or a failed loop.
  void check(const std::string& detail);
  // Sleeps between two tries. The pause grows with the time waited.
  void pause(const std::string& detail);
  // Waits at most kTick for poll()'s `events`, and returns whether they came.
  bool watch(int fd, short events, const std::string& detail);

  // Throws Error if the other end has gone.
  void write(int fd, std::string_view bytes, const std::string& detail);
  // Reads until it has `max_bytes`, or the stream ends or is reset.
  std::string read(int fd, size_t max_bytes, const std::string& detail);

  // Runs a library's call that has no timeout and ignores signals, on a helper thread, and returns
  // its result. That thread is detached if the wait ends early, so `function` must own all that it
  // uses.
  template <typename Function>
  auto call(const std::string& detail, Function function) {
    const auto task =
        std::make_shared<std::packaged_task<decltype(function())()>>(std::move(function));
    auto result = task->get_future();
    run([task] { (*task)(); }, [&] { return result.wait_for(kTick) == std::future_status::ready; },
        detail);
    return result.get();
  }
  // Runs the user's code, which has to stay on this thread. The wait shows in reports, under
  // `name`, and in warnings, but no timeout ends it.
  std::string call_program(const std::string& name, const std::function<std::string()>& function);
  // Empty if the name is unknown.
  std::vector<Ip> resolve(const std::string& host);
  // Connects to a TCP server, and tries again until the server is there.
  Fd connect(const HostPort& server, const std::string& detail);

  // Connects to rank 0 through the TCP transport's handshake. Returns early once `give_up`, if any,
  // returns true. Throws MismatchError if rank 0 has another key.
  DialResult dial(const Endpoint& endpoint, const JobKey& key,
                  const std::function<bool()>& give_up = nullptr);

 private:
  WaitReport report() const;
  // Runs `task` on a helper thread. `await_end` waits briefly, and returns whether the task is
  // done.
  void run(std::function<void()> task, const std::function<bool()>& await_end,
           const std::string& detail);
  int await_connection(const Fd& socket, const std::string& detail);

  Loop& loop_;
  Poller& poller_;
  const Seconds host_timeout_;
  const bool wants_tls_;
  BlockingWait wait_;
  Awaited awaited_ = Awaited::launcher;
};

}  // namespace plait
