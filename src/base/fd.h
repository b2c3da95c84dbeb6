#pragma once

#include <string_view>
#include <utility>

// Ownership of file descriptors, and errors from system calls. An Fd has no lock: its holder guards
// it.

namespace plait {

// Throws Error with `what` and the text of errno.
[[noreturn]] void throw_system_error(std::string_view what);
// If errno says that descriptors have run out, prints a warning, once in the process. Failed
// connections are retried in silence, so otherwise the peers would see only a rank that is late.
// throw_system_error() calls this too.
void warn_if_out_of_descriptors();

// Owns a file descriptor. A forked child finds /dev/null in its place (see fork_guard.h), so that
// the child can neither hold a dead parent's sockets open nor keep the parent's shared memory.
class Fd {
 public:
  Fd() = default;
  // Takes ownership of a system call's result; a negative one gives an empty Fd.
  explicit Fd(int fd);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  // Throws an error that starts with `what` if `fd` is negative.
  static Fd checked(int fd, std::string_view what);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Whether a read would not block. Does not wait.
bool is_readable(const Fd& fd);

// Sets a socket option. Errors are ignored, since older kernels lack some options.
void set_option(const Fd& socket, int level, int name, int value);

}  // namespace plait
