// Owns file descriptors, hides them from forked children, and turns errno into an Error. The only
// shared state is an atomic flag that limits the out-of-descriptors warning to one.

#include "base/fd.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <string>
#include <system_error>

#include "base/fork_guard.h"
#include "base/text.h"
#include "plait/error.h"

namespace plait {
namespace {

std::string describe_system_error(std::string_view what, int code) {
  const char* advice =
      code == EMFILE || code == ETOOMANYREFS ? "; raise the limit with `ulimit -n`" : "";
  return str_format("{}: {}{}", what, std::generic_category().message(code), advice);
}

}  // namespace

void warn_if_out_of_descriptors() {
  static std::atomic<bool> warned{false};
  const int code = errno;
  if ((code != EMFILE && code != ENFILE) || warned.exchange(true)) return;
  warn(describe_system_error("this process has run out of file descriptors", code));
  errno = code;
}

void throw_system_error(std::string_view what) {
  warn_if_out_of_descriptors();
  throw Error(describe_system_error(what, errno));
}

Fd::Fd(int fd) : fd_(fd < 0 ? -1 : fd) {
  if (fd_ >= 0) withhold_from_children(fd_, /*withhold=*/true);
}

Fd::~Fd() {
  if (fd_ < 0) return;
  withhold_from_children(fd_, /*withhold=*/false);
  ::close(fd_);
}

Fd Fd::checked(int fd, std::string_view what) {
  if (fd < 0) throw_system_error(what);
  return Fd(fd);
}

void set_option(const Fd& socket, int level, int name, int value) {
  ::setsockopt(socket.get(), level, name, &value, sizeof(value));
}

bool is_readable(const Fd& fd) {
  pollfd entry{.fd = fd.get(), .events = POLLIN, .revents = 0};
  return ::poll(&entry, 1, 0) > 0;
}

}  // namespace plait
