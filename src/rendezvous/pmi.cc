// The route through a PMI launcher: rank 0 publishes the ticket, and all meet at a barrier. It
// speaks version 1 of the wire protocol: lines of "name=value" words, and one answer to each
// request.
//
// The program's own MPI may use the launcher before or after. With PMI_FD there is only one
// session, which therefore belongs to the process and ends at exit. With PMI_PORT each use has its
// own.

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
#include <utility>

#include "cluster/protocol.h"
#include "runtime/environment.h"
#include "runtime/routes/route.h"

namespace plait {
namespace {

// Asks the program's MPI, if it has one, a question such as MPI_Initialized. The library has many
// names, and Python loads it without making its symbols global. Throws nothing, since it runs at
// exit.
bool mpi_says(const char* question) {
  struct Files {
    std::array<const char*, 64>
        paths{};  // The first stays null: the program, and all that is global.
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

// Unless the program's MPI ends the session, which it may do at exit too, and would find it broken.
void finalize_pmi_at_exit(int fd) {
  // A copy, since MPI_Finalize closes the original, whose number may then be another file's.
  static const int own_fd = ::fcntl(fd, F_DUPFD_CLOEXEC, 0);
  static const pid_t owner = ::getpid();
  std::atexit([] {
    constexpr std::string_view kFinalize = "cmd=finalize\n";
    constexpr timeval kLimit{.tv_sec = 2, .tv_usec = 0};
    std::array<char, 64> answer{};
    if (::getpid() != owner || mpi_says("MPI_Initialized")) return;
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

std::string pmi_field(const std::string& line, const std::string& name) {
  const size_t found = line.find(' ' + name + '=');
  if (found == std::string::npos) return {};
  const size_t start = found + name.size() + 2;
  return line.substr(start, line.find_first_of(" \n", start) - start);
}

class PmiSession {
 public:
  PmiSession(Vigil& vigil, const PmiAddress& address)
      : vigil_(vigil),
        title_(address.fd ? concat("the launcher at PMI_FD=", *address.fd)
                          : concat("the launcher at PMI_PORT=", address.port.host, ':',
                                   address.port.port)) {
    if (address.fd) {
      join(*address.fd);
    } else {
      open(address);
    }
    send("cmd=get_my_kvsname");
    if (!answers_within(kUntilRefusal)) {
      refuse("ignores requests; the program's MPI may speak PMI-2 to it");
    }
    space_ = pmi_field(receive("my_kvsname"), "kvsname");
  }

  // As a launcher at PMI_PORT has told them: "size" or "rank".
  std::optional<int> setting(const std::string& name) const {
    return environment::parse<int>(pmi_field(settings_, name));
  }

  void put(const std::string& key, const std::string& value) {
    send(concat("cmd=put kvsname=", space_, " key=", key, " value=", value));
    receive("put_result");
  }
  void barrier() {
    send("cmd=barrier_in");
    receive("barrier_out");
  }
  std::string get(const std::string& key) {
    send(concat("cmd=get kvsname=", space_, " key=", key));
    return pmi_field(receive("get_result"), "value");
  }
  // Ends the session, unless it is the process's.
  void finish() {
    if (!socket_) return;
    send("cmd=finalize");
    receive("finalize_ack");
  }

 private:
  static constexpr size_t kMaxLineBytes = 4096;
  static constexpr const char* kInit = "cmd=init pmi_version=1 pmi_subversion=1";
  // How long a launcher may take over a request that it has read and can answer by itself.
  static constexpr Duration kUntilNextRequest = std::chrono::seconds(1);
  static constexpr Duration kUntilRefusal = std::chrono::seconds(3);

  void join(int fd) {
    fd_ = fd;
    // Some MPIs close it in MPI_Finalize, and the number may then be another file's.
    if (mpi_says("MPI_Finalized") && !is_unix_stream(fd)) refuse("was closed by MPI_Finalize");
    [[maybe_unused]] static const bool joined = [&] {
      // Slurm answers only a task's first init, so silence means that an MPI has sent one.
      if (mpi_says("MPI_Initialized")) return true;
      send(kInit);
      if (!answers_within(kUntilNextRequest)) return true;
      receive("response_to_init");
      finalize_pmi_at_exit(fd);
      return true;
    }();
  }

  void open(const PmiAddress& address) {
    // The launcher would send to the new connection what is meant for the MPI's.
    if (mpi_says("MPI_Initialized")) refuse("is in use by the program's MPI");
    socket_ = vigil_.connect(address.port, title_);
    fd_ = socket_.get();
    send("cmd=initack pmiid=" + address.id);
    receive("initack");
    for (int line = 0; line < 3; ++line) settings_ += receive("set");  // Size, rank and debug.
    send(kInit);
    receive("response_to_init");
  }

  [[noreturn]] void refuse(std::string_view problem) const {
    throw Error(concat("cannot start the job: ", title_, ' ', problem,
                       "; pass the rank, the size and a broadcast function, or set ",
                       fd_ < 0 ? "RANK, WORLD_SIZE, " : "",
                       "PLAIT_LEADER and PLAIT_SECRET (under srun, PLAIT_SECRET alone will do)"));
  }

  void send(const std::string& request) {
    pollfd entry{.fd = fd_, .events = 0, .revents = 0};
    if (::poll(&entry, 1, 0) > 0) refuse(kClosed);
    vigil_.write(fd_, request + '\n', title_);
  }

  // Time counts only once the launcher has read the request, so a busy one is waited for.
  bool answers_within(Duration limit) {
    for (Time read_at = vigil_.loop().now(); !vigil_.watch(fd_, POLLIN, title_);) {
      int unread_bytes = 0;
      const Time now = vigil_.loop().now();
      if (socket_ || (::ioctl(fd_, SIOCOUTQ, &unread_bytes) == 0 && unread_bytes > 0)) {
        read_at = now;
      }
      if (now - read_at > limit) return false;
    }
    return true;
  }

  std::string receive_line() {
    std::string line;
    while (!line.ends_with('\n') && line.size() < kMaxLineBytes) {
      const std::string next = vigil_.read_some(fd_, 1, title_);
      if (next.empty()) refuse(kClosed);
      line += next;
    }
    return line;
  }

  std::string receive(std::string_view command) {
    const auto command_of = [](const std::string& line) { return pmi_field(' ' + line, "cmd"); };
    std::string line = receive_line();
    if (command_of(line) == "response_to_init" && command == "my_kvsname") {
      finalize_pmi_at_exit(fd_);  // The answer was only late.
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

  Vigil& vigil_;
  const std::string title_;
  Fd socket_;  // To PMI_PORT.
  int fd_ = -1;
  std::string settings_;
  std::string space_;
};

class PmiRoute final : public Route {
 public:
  PmiRoute(Vigil& vigil, const PmiAddress& address, uint64_t round)
      : session_(vigil, address), key_(ticket_key(round)) {}

  void offer(const std::string& ticket) override {
    session_.put(key_, ticket);
    session_.barrier();
    session_.finish();
  }
  std::string fetch() override {
    session_.barrier();
    std::string ticket = session_.get(key_);
    session_.finish();
    return ticket;
  }

 private:
  PmiSession session_;
  const std::string key_;
};

}  // namespace

std::unique_ptr<Route> pmi_route(Vigil& vigil, const PmiAddress& address, uint64_t round) {
  vigil.await_all();
  return std::make_unique<PmiRoute>(vigil, address, round);
}

Launch ask_pmi_for_launch(Vigil& vigil) {
  const std::optional<PmiAddress> address = PmiAddress::from_environment();
  if (!address) environment::refuse("PMI_PORT", "a host and a port");
  if (address->fd) throw ArgumentError("PMI_FD is set, but PMI_SIZE is not");
  PmiSession session(vigil, *address);
  session.finish();
  const Rank rank = session.setting("rank").value_or(-1);
  const int size = session.setting("size").value_or(0);
  if (rank < 0 || rank >= size || size > kMaxRanks) {
    throw Error(concat("cannot start the job: the launcher at PMI_PORT calls this process rank ",
                       rank, " of ", size));
  }
  return {rank, size, Launch::spread_of(address->local_size, size), true};
}

}  // namespace plait
