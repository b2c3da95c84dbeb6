// One rank of the benchmark. It connects to run.py, sends its rank, and answers each line with a
// line of numbers:
//
//   start CPU                       bind to CPU, unless that is -1, and start the library
//   prepare OP TYPE BYTES MODE      add a case; answers its index and its buffers' bytes
//   time INDEX CALLS                answers each call's nanoseconds, and checks the last result
//   call INDEX                      one call, with no barrier before it
//   release                         drop all cases
//
// Between lines it sleeps in the kernel, so several libraries can take turns on the same cores.

#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "case.h"
#include "library.h"

namespace plait::bench {
namespace {

using Numbers = std::vector<int64_t>;

void check_system(bool succeeded, const char* action) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), action);
}

class DriverSocket {
 public:
  explicit DriverSocket(const std::string& abstract_name) {
    sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
    const size_t length = abstract_name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
    check_system(connect(fd_, reinterpret_cast<const sockaddr*>(&address),
                         offsetof(sockaddr_un, sun_path) + 1 + length) == 0,
                 "connect to the driver");
  }
  DriverSocket(const DriverSocket&) = delete;
  DriverSocket& operator=(const DriverSocket&) = delete;
  ~DriverSocket() { close(fd_); }

  // Empty once the driver has closed the socket.
  std::string read_line() const {
    std::string line;
    for (char next = 0; read(fd_, &next, 1) == 1 && next != '\n';) line += next;
    return line;
  }

  void write_line(const Numbers& numbers) const {
    std::string line;
    for (const int64_t number : numbers) line += std::to_string(number) + ' ';
    line += '\n';
    for (size_t done = 0; done < line.size();) {
      const ssize_t sent = send(fd_, &line[done], line.size() - done, MSG_NOSIGNAL);
      check_system(sent > 0, "answer the driver");
      done += sent;
    }
  }

 private:
  int fd_ = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
};

template <typename T>
T read_word(std::istream& words) {
  T value{};
  if (!(words >> value)) throw std::invalid_argument("malformed command");
  return value;
}

// The index of the next word among `choices`.
size_t read_choice(std::istream& words, const std::vector<std::string>& choices) {
  const auto word = read_word<std::string>(words);
  const auto found = std::find(choices.begin(), choices.end(), word);
  if (found == choices.end()) throw std::invalid_argument("unknown word " + word);
  return found - choices.begin();
}

CaseOptions read_case(std::istream& words) {
  const size_t op =
      read_choice(words, {"all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter",
                          "reduce_scatter", "all_to_all", "barrier", "send_recv", "subgroup"});
  const size_t type = read_choice(words, {"float32", "bfloat16"});
  const auto size_bytes = read_word<size_t>(words);
  const size_t mode = read_choice(words, {"plain", "shared", "keyed"});
  return {static_cast<Op>(op), static_cast<Type>(type), size_bytes, mode == 1, mode == 2};
}

void bind_to(int cpu) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(cpu, &cpus);
  check_system(sched_setaffinity(0, sizeof(cpus), &cpus) == 0, "bind to a core");
}

Numbers time_calls(Library& library, Case& test, size_t calls) {
  Numbers nanoseconds(calls);
  for (int64_t& elapsed : nanoseconds) {
    test.rewrite_input();
    library.barrier();
    elapsed = test.time_call().count();
  }
  library.barrier();  // No rank checks, or goes to sleep, while another is still timed.
  test.check();
  return nanoseconds;
}

void serve(const DriverSocket& driver, int rank) {
  std::unique_ptr<Library> library;
  std::vector<Case> cases;
  driver.write_line({rank});
  for (std::string line; !(line = driver.read_line()).empty();) {
    std::istringstream words(line);
    const auto command = read_word<std::string>(words);
    Numbers answer;
    if (command == "start" && !library) {
      if (const int cpu = read_word<int>(words); cpu >= 0) bind_to(cpu);
      library = start_library();
    } else if (command == "prepare" && library) {
      const auto index = static_cast<int64_t>(cases.size());
      const Case& test = cases.emplace_back(*library, rank, read_case(words));
      answer = {index, static_cast<int64_t>(test.buffer_bytes())};
    } else if (command == "time") {
      Case& test = cases.at(read_word<size_t>(words));
      answer = time_calls(*library, test, read_word<size_t>(words));
    } else if (command == "call") {
      cases.at(read_word<size_t>(words)).time_call();
    } else if (command == "release") {
      cases.clear();
    } else {
      throw std::invalid_argument("unexpected command " + command);
    }
    driver.write_line(answer);
  }
}

}  // namespace
}  // namespace plait::bench

int main(int argc, char** argv) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread so far.
  const char* rank = std::getenv(plait::bench::kRankVariable);
  if (argc != 2 || !rank) {
    std::cerr << "This program is started by bench/run.py.\n";
    return 2;
  }
  try {
    plait::bench::serve(plait::bench::DriverSocket(argv[1]), std::stoi(rank));
  } catch (const std::exception& error) {
    std::cerr << "rank " << rank << ": " << error.what() << '\n';
    return 1;
  }
}
