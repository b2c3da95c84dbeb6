#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/blocking_wait.h"
#include "base/loop.h"
#include "base/poller.h"
#include "runtime/launch.h"
#include "transport/remote.h"
#include "transport/tcp/endpoint.h"

namespace plait {

// The outcome of one call on a listener.
struct Knock {
  Fd socket;  // Past the handshake, if that succeeded.
  Loss loss = Loss::never_connected;
  std::string detail;

  bool denied() const;
};

// The blocking waits of a process that looks for rank 0. Together they are one pending operation,
// with one deadline. Each `detail` says what is awaited. The loop's lock must not be held.
class Vigil {
 public:
  Vigil(Loop& loop, Poller& poller, Seconds timeout, Seconds host_timeout);

  Loop& loop() const { return loop_; }
  Poller& poller() const { return poller_; }
  Seconds host_timeout() const { return host_timeout_; }
  // Before either is called, it waits for the launcher.
  void await_leader() { awaited_ = Awaited::leader; }
  void await_all() { awaited_ = Awaited::all; }
  // Ends the pending operation, after the last wait.
  void finish() { wait_.restart(); }

  // Between two tries. Longer, the longer the wait has been.
  void pause(const std::string& detail);
  // Waits for poll()'s `events`, for at most a tick.
  bool watch(int fd, short events, const std::string& detail);

  // Both throw Error if the other end has gone.
  void write(int fd, std::string_view bytes, const std::string& detail);
  // At least one byte and at most `max_bytes`; nothing at the end of the stream.
  std::string read_some(int fd, size_t max_bytes, const std::string& detail);
  std::string read(int fd, size_t size_bytes, const std::string& detail);

  // For a library's call that has no timeout and ignores signals. It runs on a thread of its own,
  // which is left behind if the wait ends early, so `function` must own all that it uses.
  template <typename Function>
  auto call(const std::string& detail, Function function) {
    const auto task =
        std::make_shared<std::packaged_task<decltype(function())()>>(std::move(function));
    auto result = task->get_future();
    run([task] { (*task)(); }, [&] { return result.wait_for(kTick) == std::future_status::ready; },
        detail);
    return result.get();
  }
  // For the program's own code, which has to run on this thread. The wait is shown and warned of,
  // but only `function` itself can end it.
  void call_program(const std::string& name, const std::function<void()>& function);
  // Empty if the name is unknown.
  std::vector<Ip> resolve(const std::string& host);
  // To a TCP server, which need not be there yet.
  Fd connect(const HostPort& server, const std::string& detail);

  // Gives up early once `obsolete`, if any, says so.
  Knock knock(const Endpoint& endpoint, const Key& key,
              const std::function<bool()>& obsolete = nullptr);

 private:
  enum class Awaited : uint8_t { launcher, leader, all };

  WaitReport report() const;
  void check(const std::string& detail);
  void run(std::function<void()> task, const std::function<bool()>& await_end,
           const std::string& detail);
  int await_connection(const Fd& socket, const std::string& detail);

  Loop& loop_;
  Poller& poller_;
  const Seconds host_timeout_;
  BlockingWait wait_;
  Awaited awaited_ = Awaited::launcher;
};

}  // namespace plait
