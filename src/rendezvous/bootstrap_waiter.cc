// Blocking I/O for the start of a job, cut into short polls so that a timeout or Ctrl-C can end any
// of it. It runs on the thread that starts the job, which takes the event loop's lock only for what
// the loop's thread shares: a Connector, and the registry of pending operations.

#include "rendezvous/bootstrap_waiter.h"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>
#include <utility>

#include "base/scope_exit.h"
#include "base/thread.h"
#include "transport/tcp/connector.h"

namespace plait {
namespace {

constexpr int kTickMilliseconds = kTick / std::chrono::milliseconds(1);

// Receives the outcome of one dial from the loop's thread.
struct DialOutcome final : Connector::Owner {
  void on_connected(uint64_t /*id*/, AuthenticatedSocket socket) override {
    result.socket = std::move(socket);
    done = true;
  }
  void on_dial_failed(uint64_t /*id*/, DisconnectCause cause, const std::string& detail) override {
    result = {{}, cause, detail};
    done = true;
  }

  DialResult result;
  std::atomic<bool> done{false};  // Publishes `result`.
};

DialResult throw_if_denied(DialResult result) {
  if (result.detail.find(kWrongKeyDetail) == std::string::npos) return result;
  throw MismatchError("cannot start the job: rank 0 refuses this rank (" + result.detail + ')');
}

// Registers a pending operation for a thread that is inside the user's code and cannot update one.
// It is also a Pollable, so that the loop's thread keeps ticking and can warn of the wait.
class UnattendedWait final : private PendingOperation::Owner, private Loop::Pollable {
 public:
  UnattendedWait(Loop& loop, WaitReport report)
      : loop_(loop),
        report_(std::move(report)),
        operation_(loop.pending(), *this, PendingOperation::Kind::blocking) {
    loop_.locked([&] {
      loop_.activate(*this);
      operation_.start(loop_.now());
    });
  }
  ~UnattendedWait() override {
    const Loop::Lock access(loop_);
    operation_.end();
    loop_.remove(*this);
  }

 private:
  WaitReport describe(const PendingOperation& /*operation*/) const override { return report_; }
  void on_timeout(PendingOperation& /*operation*/) override {}  // It has no deadline.
  bool poll() override { return false; }
  Topics topics() const override { return kMessageTopic; }

  Loop& loop_;
  const WaitReport report_;
  PendingOperation operation_;
};

}  // namespace

BootstrapWaiter::BootstrapWaiter(Loop& loop, Poller& poller, Seconds timeout,
                                 const NetworkSettings& settings)
    : loop_(loop),
      poller_(poller),
      host_timeout_(settings.host_timeout),
      wants_tls_(settings.tls),
      wait_(loop, timeout) {}

WaitReport BootstrapWaiter::report() const {
  if (awaited_ == Awaited::running_job) {
    return {.subject = "joining the job", .detail = " to be admitted", .who = "this process"};
  }
  WaitReport report{.subject = "starting the job", .detail = " for the launcher"};
  if (awaited_ == Awaited::all) report.detail = " for all ranks to join";
  if (awaited_ == Awaited::leader) {
    report.missing = {0};
    report.detail = " to join";
  }
  return report;
}

void BootstrapWaiter::check(const std::string& detail) {
  loop_.raise_if_failed();
  const std::optional<Failure> timeout = wait_.check([&] {
    WaitReport shown = report();
    if (loop_.now() >= wait_.deadline()) {
      shown.subject =
          awaited_ == Awaited::running_job ? "cannot join the job" : "cannot start the job";
    }
    shown.detail += " (" + detail + ')';
    return shown;
  });
  if (timeout) timeout->raise();
}

std::string BootstrapWaiter::call_program(const std::string& name,
                                          const std::function<std::string()>& function) {
  WaitReport shown = report();
  shown.call = name;
  const UnattendedWait unattended(loop_, std::move(shown));
  return function();
}

void BootstrapWaiter::pause(const std::string& detail) {
  check(detail);
  std::this_thread::sleep_for(
      std::clamp<Seconds>(wait_.waited() / 8, std::chrono::milliseconds(2), 4 * kTick));
}

bool BootstrapWaiter::watch(int fd, short events, const std::string& detail) {
  pollfd entry{.fd = fd, .events = events, .revents = 0};
  if (::poll(&entry, 1, kTickMilliseconds) > 0) return true;
  check(detail);
  return false;
}

void BootstrapWaiter::write(int fd, std::string_view bytes, const std::string& detail) {
  while (!bytes.empty()) {
    if (!watch(fd, POLLOUT, detail)) continue;
    const ssize_t sent = ::send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent >= 0) {
      bytes.remove_prefix(sent);
    } else if (errno != EAGAIN && errno != EINTR) {
      throw_system_error("cannot start the job: " + detail);
    }
  }
}

std::string BootstrapWaiter::read(int fd, size_t max_bytes, const std::string& detail) {
  std::string bytes(max_bytes, '\0');
  size_t filled = 0;
  while (filled < max_bytes) {
    if (!watch(fd, POLLIN, detail)) continue;
    const ssize_t received = ::recv(fd, &bytes[filled], max_bytes - filled, MSG_DONTWAIT);
    if (received < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (received < 0 && errno != ECONNRESET) throw_system_error("cannot start the job: " + detail);
    if (received <= 0) break;
    filled += received;
  }
  return bytes.substr(0, filled);
}

void BootstrapWaiter::run(std::function<void()> task, const std::function<bool()>& await_end,
                          const std::string& detail) {
  std::thread thread = start_thread("plait-start", std::move(task));
  try {
    while (!await_end()) check(detail);
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
}

std::vector<Ip> BootstrapWaiter::resolve(const std::string& host) {
  if (Ip::parse(host)) return plait::resolve(host);
  return call("looking up the host name " + quote(host), [host] { return plait::resolve(host); });
}

Fd BootstrapWaiter::connect(const HostPort& server, const std::string& detail) {
  for (std::string tried;; pause(detail + (tried.empty() ? " has no address" : tried))) {
    tried.clear();
    for (const Ip& ip : resolve(server.host)) {
      Fd socket(ip.open_socket(SOCK_STREAM));
      const bool dialling =
          socket && (ip.connect(socket, server.port) == 0 || errno == EINPROGRESS);
      const int error = dialling ? await_connection(socket, detail) : errno;
      if (error == 0) return socket;
      tried += str_format("; tried {}: {}", ip.text(server.port),
                          std::generic_category().message(error));
    }
  }
}

// Returns 0 or an errno.
int BootstrapWaiter::await_connection(const Fd& socket, const std::string& detail) {
  constexpr int kTicksToConnect = 60;
  int error = ETIMEDOUT;
  socklen_t size_bytes = sizeof(error);
  for (int tick = 0; tick < kTicksToConnect; ++tick) {
    if (!watch(socket.get(), POLLOUT, detail + " does not answer")) continue;
    ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size_bytes);
    break;
  }
  return error;
}

DialResult BootstrapWaiter::dial(const Endpoint& endpoint, const JobKey& key,
                                 const std::function<bool()>& give_up) {
  const RemoteOptions options = remote_options(key);
  DialOutcome outcome;
  std::optional<Connector> connector;
  const ScopeExit destroy_under_lock([&] {
    const Loop::Lock lock(loop_);
    connector.reset();
  });
  loop_.locked([&] {
    connector.emplace(loop_, poller_, options, TcpListener{}, outcome);
    connector->dial(endpoint);
  });
  const auto progress = [&] {
    const Loop::Lock lock(loop_);
    return outcome.done ? outcome.result.detail : connector->describe_dial(endpoint.id);
  };
  const auto is_done = [&] { return outcome.done.load(); };
  while (!Loop::Waiter(loop_).wait(is_done, loop_.now() + 2 * kTick)) {
    if (give_up && give_up()) return throw_if_denied({.detail = progress()});
    check(progress());
  }
  return throw_if_denied(std::move(outcome.result));
}

}  // namespace plait
