#include "runtime/routes/vigil.h"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>
#include <utility>

#include "base/thread.h"
#include "transport/tcp/switchboard.h"

namespace plait {
namespace {

constexpr int kTickMilliseconds = kTick / std::chrono::milliseconds(1);

// Dials one listener.
class Caller final : private Switchboard::Owner {
 public:
  Caller(Loop& loop, Poller& poller, const RemoteOptions& options, const Endpoint& endpoint)
      : loop_(loop), options_(options), id_(endpoint.id) {
    loop_.locked([&] {
      // Local until it has dialled, so that an exception destroys it under the lock.
      auto made = std::make_unique<Switchboard>(loop_, poller, options_, TcpListener{},
                                                static_cast<Owner&>(*this));
      made->dial(endpoint);
      switchboard_ = std::move(made);
    });
  }
  ~Caller() override {
    const Loop::Access access(loop_);
    switchboard_.reset();
  }

  bool done() const { return done_; }
  Knock take() { return std::move(knock_); }
  std::string progress() const {
    const Loop::Access access(loop_);
    return done_ ? knock_.detail : switchboard_->describe_call(id_);
  }

 private:
  bool has_met(uint64_t /*id*/) const override { return false; }
  void on_connected(uint64_t /*id*/, Fd socket) override {
    knock_.socket = std::move(socket);
    done_ = true;
  }
  void on_not_connected(uint64_t /*id*/, Loss loss, const std::string& detail) override {
    knock_ = {{}, loss, detail};
    done_ = true;
  }

  Loop& loop_;
  const RemoteOptions options_;
  const uint64_t id_;
  std::unique_ptr<Switchboard> switchboard_;
  Knock knock_;
  std::atomic<bool> done_{false};  // Publishes knock_.
};

// A pending operation of a thread that cannot look after it. As a client it keeps the loop's own
// thread ticking.
class UnattendedWait final : private PendingOperation::Owner, private Loop::Client {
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
    const Loop::Access access(loop_);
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

bool Knock::denied() const { return detail.find(kOtherKey) != std::string::npos; }

Vigil::Vigil(Loop& loop, Poller& poller, Seconds timeout, Seconds host_timeout)
    : loop_(loop), poller_(poller), host_timeout_(host_timeout), wait_(loop, timeout) {}

WaitReport Vigil::report() const {
  WaitReport report{.subject = "starting the job", .detail = " for the launcher"};
  if (awaited_ == Awaited::all) report.detail = " for all ranks to join";
  if (awaited_ == Awaited::leader) {
    report.missing = {0};
    report.detail = " to join";
  }
  return report;
}

void Vigil::check(const std::string& detail) {
  loop_.raise_if_failed();
  const std::optional<Failure> timeout = wait_.check([&] {
    WaitReport shown = report();
    if (loop_.now() >= wait_.deadline()) shown.subject = "cannot start the job";
    shown.detail += " (" + detail + ')';
    return shown;
  });
  if (timeout) timeout->raise();
}

void Vigil::call_program(const std::string& name, const std::function<void()>& function) {
  WaitReport shown = report();
  shown.call = name;
  const UnattendedWait unattended(loop_, std::move(shown));
  function();
}

void Vigil::pause(const std::string& detail) {
  check(detail);
  std::this_thread::sleep_for(
      std::clamp<Seconds>(wait_.waited() / 8, std::chrono::milliseconds(2), 4 * kTick));
}

bool Vigil::watch(int fd, short events, const std::string& detail) {
  pollfd entry{.fd = fd, .events = events, .revents = 0};
  if (::poll(&entry, 1, kTickMilliseconds) > 0) return true;
  check(detail);
  return false;
}

void Vigil::write(int fd, std::string_view bytes, const std::string& detail) {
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

std::string Vigil::read_some(int fd, size_t max_bytes, const std::string& detail) {
  std::string bytes(max_bytes, '\0');
  while (true) {
    if (!watch(fd, POLLIN, detail)) continue;
    const ssize_t received = ::recv(fd, bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (received >= 0) return bytes.substr(0, received);
    if (errno == ECONNRESET) return {};
    if (errno != EAGAIN && errno != EINTR) throw_system_error("cannot start the job: " + detail);
  }
}

std::string Vigil::read(int fd, size_t size_bytes, const std::string& detail) {
  std::string bytes;
  while (bytes.size() < size_bytes) {
    const std::string more = read_some(fd, size_bytes - bytes.size(), detail);
    if (more.empty()) throw Error("cannot start the job: " + detail + ": it closed the connection");
    bytes += more;
  }
  return bytes;
}

void Vigil::run(std::function<void()> task, const std::function<bool()>& await_end,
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

std::vector<Ip> Vigil::resolve(const std::string& host) {
  if (Ip::parse(host)) return plait::resolve(host);
  return call("looking up the host name " + quote(host), [host] { return plait::resolve(host); });
}

Fd Vigil::connect(const HostPort& server, const std::string& detail) {
  for (std::string tried;; pause(detail + (tried.empty() ? " has no address" : tried))) {
    tried.clear();
    for (const Ip& ip : resolve(server.host)) {
      Fd socket(ip.open_socket(SOCK_STREAM));
      const bool dialling =
          socket && (ip.connect(socket, server.port) == 0 || errno == EINPROGRESS);
      const int error = dialling ? await_connection(socket, detail) : errno;
      if (error == 0) return socket;
      tried +=
          concat("; tried ", ip.text(server.port), ": ", std::generic_category().message(error));
    }
  }
}

// Returns 0 or an errno.
int Vigil::await_connection(const Fd& socket, const std::string& detail) {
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

Knock Vigil::knock(const Endpoint& endpoint, const Key& key,
                   const std::function<bool()>& obsolete) {
  Caller caller(loop_, poller_, {key, host_timeout_}, endpoint);
  while (!Loop::Waiter(loop_).wait([&] { return caller.done(); }, loop_.now() + 2 * kTick)) {
    if (obsolete && obsolete()) return {{}, Loss::never_connected, caller.progress()};
    check(caller.progress());
  }
  return caller.take();
}

}  // namespace plait
