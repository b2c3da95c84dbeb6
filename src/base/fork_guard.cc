// A pthread_atfork() handler that counts forks, and replaces Plait's file descriptors with
// /dev/null in the child. Its state is process-wide and all atomics, since the child can take no
// lock.

#include "base/fork_guard.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>

namespace plait {
namespace {

// fork() concerns the whole process, so this state cannot belong to a context.
std::atomic<uint64_t> fork_count{0};
std::array<std::atomic<uint64_t>, 1024> withheld_fds{};  // One bit a descriptor.

void after_fork_in_child() {
  fork_count.fetch_add(1, std::memory_order_relaxed);
  const int null_fd = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  if (null_fd < 0) return;
  for (size_t word = 0; word < withheld_fds.size(); ++word) {
    uint64_t bits = withheld_fds[word].load(std::memory_order_relaxed);
    if (bits != 0) withheld_fds[word].store(0, std::memory_order_relaxed);
    for (; bits != 0; bits &= bits - 1) {
      ::dup3(null_fd, static_cast<int>(word * 64) + std::countr_zero(bits), O_CLOEXEC);
    }
  }
  ::close(null_fd);
}

void watch_forks() {
  [[maybe_unused]] static const int registered =
      ::pthread_atfork(nullptr, nullptr, after_fork_in_child);
}

}  // namespace

ForkGuard::ForkGuard() : generation_(fork_count.load(std::memory_order_relaxed)) { watch_forks(); }

bool ForkGuard::in_child() const {
  return fork_count.load(std::memory_order_relaxed) != generation_;
}

void withhold_from_children(int fd, bool withhold) {
  watch_forks();
  const auto word = static_cast<size_t>(fd) / 64;
  if (word >= withheld_fds.size()) return;
  const uint64_t bit = uint64_t{1} << (fd % 64);
  if (withhold) {
    withheld_fds[word].fetch_or(bit);
  } else {
    withheld_fds[word].fetch_and(~bit);
  }
}

}  // namespace plait
