// Creates, grows and maps memory files (memfd), with errors that name the cause. No shared state.

#include "shm/mapping.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/text.h"
#include "plait/error.h"

namespace plait {

Fd create_memory_file(const char* label, size_t size_bytes) {
  Fd file = Fd::checked(::memfd_create(label, MFD_CLOEXEC), "cannot create shared memory");
  grow_memory_file(file, size_bytes);
  return file;
}

void grow_memory_file(const Fd& file, uint64_t size_bytes) {
  // Going over this limit would end the process with SIGXFSZ.
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && size_bytes > limit.rlim_cur) {
    throw Error(str_format(
        "shared memory of {} bytes exceeds the limit on file sizes; raise it with `ulimit -f`",
        size_bytes));
  }
  if (::ftruncate(file.get(), static_cast<off_t>(size_bytes)) != 0) {
    throw_system_error("cannot grow shared memory");
  }
}

struct stat memory_file_status(const Fd& file) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) throw_system_error("cannot inspect shared memory");
  return status;
}

Mapping::Mapping(const Fd& file, size_t size_bytes, uint64_t offset, InChildren in_children) {
  const auto file_bytes = static_cast<uint64_t>(memory_file_status(file).st_size);
  if (offset > file_bytes || size_bytes > file_bytes - offset) {
    throw Error("a peer's shared memory is shorter than it should be");
  }
  void* const data = ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(),
                            static_cast<off_t>(offset));
  if (data == MAP_FAILED) {
    throw_system_error(str_format("cannot map {} bytes of shared memory", size_bytes));
  }
  memory_ = MappedMemory(static_cast<std::byte*>(data), Unmap{size_bytes});
  if (in_children == InChildren::absent) ::madvise(data, size_bytes, MADV_DONTFORK);
}

void Mapping::make_private() const {
  // NOLINTNEXTLINE(bugprone-unused-return-value): if it fails, the file merely lives longer.
  (void)::mmap(data(), size_bytes(), PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

}  // namespace plait
