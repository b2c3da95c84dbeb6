// Reads the memory of another process of this host with process_vm_readv(), after checking once
// that its pid is the right one. No lock: the atomic `pid_proven_` is the only field that changes
// here.

#include "shm/local_peer.h"

#include <sys/uio.h>
#include <unistd.h>

#include <utility>

namespace plait {
namespace {

bool read_process(int pid, uint64_t address, std::span<std::byte> to) {
  const iovec local{to.data(), to.size()};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is another process's address.
  const iovec remote{reinterpret_cast<void*>(address), to.size()};
  return ::process_vm_readv(pid, &local, 1, &remote, 1, 0) == std::ssize(to);
}

}  // namespace

LocalPeer::LocalPeer(SharedDoorbell doorbell, Fd wake_fd, Fd arena, int pid)
    : doorbell_(std::move(doorbell)),
      wake_fd_(std::move(wake_fd)),
      arena_(std::move(arena)),
      pid_(pid) {}

bool LocalPeer::read(uint64_t address, std::span<std::byte> to) const {
  if (!pid_proven_.load(std::memory_order_relaxed)) {
    if (!pid_has_cookie()) return false;
    pid_proven_.store(true, std::memory_order_relaxed);
  }
  return read_process(pid_, address, to);
}

// Checks the pid: the peer's arena publishes a random cookie and its address in the peer's private
// memory. Some sandboxes report the caller's own pid as the peer's. Forked ranks have equal address
// layouts, so a read from the wrong process would succeed and give the wrong data.
bool LocalPeer::pid_has_cookie() const {
  ArenaHeader::Cookie cookie{};
  uint64_t found = 0;
  return pid_ != 0 &&
         ::pread(arena_.get(), &cookie, sizeof(cookie), offsetof(ArenaHeader, cookie)) ==
             sizeof(cookie) &&
         read_process(pid_, cookie.address, std::as_writable_bytes(std::span(&found, 1))) &&
         found == cookie.value;
}

}  // namespace plait
