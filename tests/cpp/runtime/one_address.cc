#include "runtime/one_address.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "shm/local_peer.h"

namespace plait {
namespace {

struct Shared {
  ino_t file;
  off_t offset;
  size_t size_bytes;
  void* data;
  int users;
};

std::atomic<bool> enabled{false};
std::atomic<int> reuses{0};
std::mutex mutex;  // Guards `mappings`.
std::vector<Shared> mappings;

// A doorbell holds only atomics, and its owner remaps it at the end.
bool is_doorbell(int fd) {
  std::array<char, 64> name{};
  const std::string link = "/proc/self/fd/" + std::to_string(fd);
  return ::readlink(link.c_str(), name.data(), name.size() - 1) > 0 &&
         std::string_view(name.data()).starts_with("/memfd:plait-doorbell");
}

}  // namespace

OneAddress::OneAddress() { enabled = supported(); }
OneAddress::~OneAddress() { enabled = false; }
int OneAddress::reused() { return reuses; }

bool OneAddress::supported() {
#if defined(__SANITIZE_THREAD__)
  return true;
#else
  return false;
#endif
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names for --wrap.
extern "C" {

void* __real_mmap(void* at, size_t size_bytes, int protection, int flags, int fd, off_t offset);
int __real_munmap(void* data, size_t size_bytes);

void* __wrap_mmap(void* at, size_t size_bytes, int protection, int flags, int fd, off_t offset) {
  const auto map = [&] { return __real_mmap(at, size_bytes, protection, flags, fd, offset); };
  // A closing rank swaps its doorbell's page while its other threads may ring it. The kernel does
  // that in one step, but ThreadSanitizer's mmap() would count it as a plain write to the atomics.
  if ((flags & MAP_FIXED) != 0 && size_bytes == SharedDoorbell::file_bytes()) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is an address.
    return reinterpret_cast<void*>(
        ::syscall(SYS_mmap, at, size_bytes, protection, flags, fd, offset));
  }
  struct stat status{};
  if (!enabled || flags != MAP_SHARED || ::fstat(fd, &status) != 0 || is_doorbell(fd)) return map();
  const std::lock_guard lock(mutex);
  for (Shared& shared : mappings) {
    if (shared.file == status.st_ino && shared.offset == offset &&
        shared.size_bytes == size_bytes) {
      ++shared.users;
      ++reuses;
      return shared.data;
    }
  }
  return mappings.emplace_back(Shared{status.st_ino, offset, size_bytes, map(), 1}).data;
}

int __wrap_munmap(void* data, size_t size_bytes) {
  if (OneAddress::supported()) {
    const std::lock_guard lock(mutex);
    const auto shared = std::ranges::find(mappings, data, &Shared::data);
    if (shared != mappings.end() && --shared->users > 0) return 0;
    if (shared != mappings.end()) mappings.erase(shared);
  }
  return __real_munmap(data, size_bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace plait
