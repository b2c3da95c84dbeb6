// Allocates private memory with mmap(), aligned for transparent huge pages. No shared state:
// whoever holds a Pages guards it.

#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/fd.h"
#include "base/text.h"

namespace plait {

size_t page_bytes() {
  static const auto size_bytes = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  return size_bytes;
}

void Unmap::operator()(std::byte* data) const { ::munmap(data, size_bytes); }

Pages::Pages(size_t size_bytes, size_t small_bytes) {
  const size_t length = round_up(size_bytes, page_bytes());
  // The kernel gives only whole, aligned huge pages. So map more than needed, and trim both ends.
  const size_t slack = length >= kHugePageBytes ? kHugePageBytes : 0;
  void* const raw =
      ::mmap(nullptr, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (raw == MAP_FAILED)
    throw_system_error(str_format("cannot get {} bytes of memory", size_bytes));
  const size_t lead = slack == 0 ? 0 : round_up(address_of(raw), slack) - address_of(raw);
  memory_ = MappedMemory(static_cast<std::byte*>(raw) + lead, Unmap{length});
  if (slack == 0) return;
  if (lead != 0) ::munmap(raw, lead);
  ::munmap(data() + length, slack - lead);
  if (small_bytes < length) ::madvise(data() + small_bytes, length - small_bytes, MADV_HUGEPAGE);
}

void Pages::keep(size_t size_bytes) {
  const size_t length = memory_.get_deleter().size_bytes;
  const size_t kept = round_up(size_bytes, kHugePageBytes);
  if (kept < length) ::madvise(data() + kept, length - kept, MADV_DONTNEED);
}

}  // namespace plait
