// Carries rank 0's BootstrapInfo through a launcher that speaks PMI, such as MPICH's mpirun: rank 0
// publishes it, and all ranks meet at a barrier. This is version 1 of the wire protocol, with lines
// of "name=value" words and one answer to each request.
//
// The program's own MPI may use the launcher before or after Plait. With PMI_FD there is only one
// session, so it belongs to the process: function-local statics open it once, and it ends at exit.
// With PMI_PORT each use has its own session. Only the thread that starts the job uses a
// PmiSession, so it has no lock.

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <span>

#include "base/environment.h"
#include "base/limits.h"
#include "rendezvous/rendezvous.h"

namespace plait {
namespace {

// Calls a function such as MPI_Initialized in the program's MPI, and returns the flag that it sets.
// False if no MPI is loaded. The library has many names, and Python loads it without making its
// symbols global, so this searches all loaded files with "mpi" in their name. Throws nothing, since
// it runs at exit.
bool query_mpi(const char* question) {
  struct Files {
    // The first stays null, which makes dlopen() search the program and all global symbols.
    std::array<const char*, 64> paths{};
    size_t count = 1;
  } files;
  const auto collect = [](dl_phdr_info* loaded, size_t /*size*/, void* data) {
    Files& found = *static_cast<Files*>(data);
    const std::string_view path = loaded->dlpi_name;
    if (path.find("mpi", path.rfind('/') + 1) != std::string_view::npos) {
      found.paths[found.count++] = loaded->dlpi_name;
    }
    return found.count < found.paths.size() ? 0 : 1;
  };
  ::dl_iterate_phdr(collect, &files);
  return std::ranges::any_of(std::span(files.paths).first(files.count), [&](const char* path) {
    void* const library = ::dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return false;
    int answer = 0;
    void* const symbol = ::dlsym(library, question);
    if (symbol != nullptr) reinterpret_cast<int (*)(int*)>(symbol)(&answer);
    ::dlclose(library);
    return answer != 0;
  });
}

// Ends the process's session at exit, unless the program has started an MPI. That MPI ends the
// session itself, perhaps also at exit, and would fail if it were already ended.
void finalize_pmi_at_exit(int fd) {
  // A copy, since MPI_Finalize closes the original, whose number may then be reused.
  static const int own_fd = ::fcntl(fd, F_DUPFD_CLOEXEC, 0);
  static const pid_t owner = ::getpid();
  std::atexit([] {
    constexpr std::string_view kFinalize = "cmd=finalize\n";
    constexpr timeval kLimit{.tv_sec = 2, .tv_usec = 0};
    std::array<char, 64> answer{};
    if (::getpid() != owner || query_mpi("MPI_Initialized")) return;
    ::setsockopt(own_fd, SOL_SOCKET, SO_RCVTIMEO, &kLimit, sizeof(kLimit));
    if (::send(own_fd, kFinalize.data(), kFinalize.size(), MSG_NOSIGNAL) < 0) return;
    ::recv(own_fd, answer.data(), answer.size(), 0);
  });
}

bool is_unix_stream(int fd) {
  const auto option = [&](int name) {
    int value = -1;
    socklen_t size_bytes = sizeof(value);
    ::getsockopt(fd, SOL_SOCKET, name, &value, &size_bytes);
    return value;
  };
  return option(SO_DOMAIN) == AF_UNIX && option(SO_TYPE) == SOCK_STREAM;
}

// The value of " name=value" in a line, or empty.
std::string pmi_field(const std::string& line, const std::string& name) {
  const size_t found = line.find(' ' + name + '=');
  if (found == std::string::npos) return {};
  const size_t start = found + name.size() + 2;
  return line.substr(start, line.find_first_of(" \n", start) - start);
}

class PmiSession {
 public:
  PmiSession(BootstrapWaiter& waiter, const PmiAddress& address)
      : waiter_(waiter),
        label_(address.fd ? str_format("the launcher at PMI_FD={}", *address.fd)
                          : str_format("the launcher at PMI_PORT={}:{}", address.port.host,
                                       address.port.port)) {
    if (address.fd) {
      open_inherited(*address.fd);
    } else {
      open_at_port(address);
    }
    send("cmd=get_my_kvsname");
    if (!answers_within(kRequestAnswerTime)) {
      refuse("ignores requests; the program's MPI may speak PMI-2 to it");
    }
    kvs_name_ = pmi_field(receive("my_kvsname"), "kvsname");
  }

  // The "size" or "rank" that a launcher at PMI_PORT has sent.
  std::optional<int> setting(const std::string& name) const {
    return environment::parse<int>(pmi_field(settings_, name));
  }

  void put(const std::string& key, const std::string& value) {
    ask(str_format("cmd=put kvsname={} key={} value={}", kvs_name_, key, value), "put_result");
  }
  void barrier() { ask("cmd=barrier_in", "barrier_out"); }
  std::string get(const std::string& key) {
    const std::string request = str_format("cmd=get kvsname={} key={}", kvs_name_, key);
    return pmi_field(ask(request, "get_result"), "value");
  }
  // Ends a session at PMI_PORT. The one at PMI_FD lasts until exit.
  void finish() {
    if (socket_) ask("cmd=finalize", "finalize_ack");
  }

 private:
  static constexpr size_t kMaxLineBytes = 4096;
  static constexpr const char* kInit = "cmd=init pmi_version=1 pmi_subversion=1";
  // How long a launcher may take over a request that it has read and can answer by itself.
  static constexpr Duration kInitAnswerTime = std::chrono::seconds(1);
  static constexpr Duration kRequestAnswerTime = std::chrono::seconds(3);

  void open_inherited(int fd) {
    fd_ = fd;
    // Some MPIs close the socket in MPI_Finalize, and its number may then be reused.
    if (query_mpi("MPI_Finalized") && !is_unix_stream(fd)) refuse("was closed by MPI_Finalize");
    [[maybe_unused]] static const bool joined = [&] {
      // Slurm answers only a task's first init, so silence means that an MPI has sent one.
      if (query_mpi("MPI_Initialized")) return true;
      send(kInit);
      if (!answers_within(kInitAnswerTime)) return true;
      receive("response_to_init");
      finalize_pmi_at_exit(fd);
      return true;
    }();
  }

  void open_at_port(const PmiAddress& address) {
    // The launcher would send the MPI's answers to the new connection.
    if (query_mpi("MPI_Initialized")) refuse("is in use by the program's MPI");
    socket_ = waiter_.connect(address.port, label_);
    fd_ = socket_.get();
    ask("cmd=initack pmiid=" + address.id, "initack");
    for (int line = 0; line < 3; ++line) settings_ += receive("set");  // Size, rank and debug.
    ask(kInit, "response_to_init");
  }

  [[noreturn]] void refuse(std::string_view problem) const {
    throw Error(str_format(
        "cannot start the job: {} {}; pass the rank, the size and a broadcast function, or set "
        "{}PLAIT_LEADER and PLAIT_SECRET (under srun, PLAIT_SECRET alone will do)",
        label_, problem, fd_ < 0 ? "RANK, WORLD_SIZE, " : ""));
  }

  std::string ask(const std::string& request, std::string_view answer_command) {
    send(request);
    return receive(answer_command);
  }

  void send(const std::string& request) {
    pollfd entry{.fd = fd_, .events = 0, .revents = 0};
    if (::poll(&entry, 1, 0) > 0) refuse(kClosed);
    waiter_.write(fd_, request + '\n', label_);
  }

  // Returns whether an answer starts to arrive within `limit`. Time counts only once the launcher
  // has read the request, so a busy launcher is waited for. At PMI_PORT there is no limit.
  bool answers_within(Duration limit) {
    for (Time read_at = waiter_.loop().now(); !waiter_.watch(fd_, POLLIN, label_);) {
      int unread_bytes = 0;
      const Time now = waiter_.loop().now();
      ::ioctl(fd_, SIOCOUTQ, &unread_bytes);
      if (socket_ || unread_bytes > 0) read_at = now;
      if (now - read_at > limit) return false;
    }
    return true;
  }

  std::string receive_line() {
    std::string line;
    while (!line.ends_with('\n') && line.size() < kMaxLineBytes) {
      const std::string next = waiter_.read(fd_, 1, label_);
      if (next.empty()) refuse(kClosed);
      line += next;
    }
    return line;
  }

  // Returns the next line, which must be a successful answer with that command.
  std::string receive(std::string_view command) {
    const auto command_of = [](const std::string& line) { return pmi_field(' ' + line, "cmd"); };
    std::string line = receive_line();
    if (command_of(line) == "response_to_init" && command == "my_kvsname") {
      finalize_pmi_at_exit(fd_);  // The answer to init was only late.
      line = receive_line();
    }
    const std::string code = pmi_field(line, "rc");
    if (command_of(line) != command || (!code.empty() && code != "0")) {
      refuse("answered " + quote(shorten(line, 200)));
    }
    return line;
  }

  static constexpr const char* kClosed =
      "has closed the connection, which serves only one program of each task";

  BootstrapWaiter& waiter_;
  const std::string label_;  // How errors name the launcher.
  Fd socket_;                // To PMI_PORT.
  int fd_ = -1;
  std::string settings_;
  std::string kvs_name_;  // The job's key-value space.
};

class PmiRendezvous final : public Rendezvous {
 public:
  PmiRendezvous(BootstrapWaiter& waiter, const PmiAddress& address, uint64_t generation)
      : session_(waiter, address), key_(info_key(generation)) {}

  void publish(const std::string& info) override {
    session_.put(key_, info);
    session_.barrier();
    session_.finish();
  }
  std::optional<std::string> try_fetch(std::string& /*detail*/) override {
    session_.barrier();
    std::string info = session_.get(key_);
    session_.finish();
    return info;
  }

 private:
  PmiSession session_;
  const std::string key_;
};

}  // namespace

std::unique_ptr<Rendezvous> pmi_rendezvous(BootstrapWaiter& waiter, const PmiAddress& address,
                                           uint64_t generation) {
  waiter.set_awaited(BootstrapWaiter::Awaited::all);
  return std::make_unique<PmiRendezvous>(waiter, address, generation);
}

Launch ask_pmi_for_launch(BootstrapWaiter& waiter) {
  const std::optional<PmiAddress> address = PmiAddress::from_environment();
  if (!address) environment::refuse("PMI_PORT", "a host and a port");
  if (address->fd) throw ArgumentError("PMI_FD is set, but PMI_SIZE is not");
  PmiSession session(waiter, *address);
  session.finish();
  const Rank rank = session.setting("rank").value_or(-1);
  const int size = session.setting("size").value_or(0);
  if (rank < 0 || rank >= size || size > kMaxRanks) {
    throw Error(str_format(
        "cannot start the job: the launcher at PMI_PORT calls this process rank {} of {}", rank,
        size));
  }
  return {rank, size, Launch::spread_of(address->local_size, size), /*managed=*/true};
}

}  // namespace plait
