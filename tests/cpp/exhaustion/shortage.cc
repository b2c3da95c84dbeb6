#include "exhaustion/shortage.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace plait {
namespace {

std::atomic<bool> is_short{false};
std::atomic<Shortage::Resource> scarce;
std::atomic<uint64_t> requests;
std::atomic<uint64_t> first_refused;
std::atomic<uint64_t> last_refused;

// Relaxed, so that ThreadSanitizer does not take each allocation for a synchronisation.
bool refuses(Shortage::Resource resource) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  if (!is_short.load(kRelaxed) || scarce.load(kRelaxed) != resource) return false;
  const uint64_t request = requests.fetch_add(1, kRelaxed) + 1;
  return request >= first_refused.load(kRelaxed) && request <= last_refused.load(kRelaxed);
}

void* allocate_or_null(size_t size_bytes, size_t alignment = alignof(std::max_align_t)) {
  void* memory = nullptr;
  if (refuses(Shortage::Resource::memory)) return nullptr;
  alignment = std::max(alignment, sizeof(void*));
  return ::posix_memalign(&memory, alignment, size_bytes) == 0 ? memory : nullptr;
}

void* or_throw(void* memory) { return memory != nullptr ? memory : throw std::bad_alloc(); }

}  // namespace

void Shortage::begin() const {
  scarce = resource;
  requests = 0;
  first_refused = nth;
  last_refused = lasting ? UINT64_MAX : nth;
  is_short = true;
}

bool Shortage::end() {
  is_short = false;
  return requests >= first_refused;
}

std::ostream& operator<<(std::ostream& stream, const Shortage& shortage) {
  return stream << (shortage.resource == Shortage::Resource::memory ? "allocation " : "thread ")
                << shortage.nth << (shortage.lasting ? " and all later ones" : " alone");
}

}  // namespace plait

// All forms, since a sanitizer would otherwise pair its own with these.
// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-reserved-identifier)
#define PLAIT_REPLACE_ALLOCATOR(new_operator, delete_operator)                                 \
  void* new_operator(size_t size) { return plait::or_throw(plait::allocate_or_null(size)); }   \
  void* new_operator(size_t size, const std::nothrow_t&) noexcept {                            \
    return plait::allocate_or_null(size);                                                      \
  }                                                                                            \
  void* new_operator(size_t size, std::align_val_t alignment) {                                \
    return plait::or_throw(plait::allocate_or_null(size, static_cast<size_t>(alignment)));     \
  }                                                                                            \
  [[gnu::noinline]] void delete_operator(void* memory) noexcept { std::free(memory); }         \
  [[gnu::noinline]] void delete_operator(void* memory, size_t) noexcept { std::free(memory); } \
  [[gnu::noinline]] void delete_operator(void* memory, std::align_val_t) noexcept {            \
    std::free(memory);                                                                         \
  }                                                                                            \
  [[gnu::noinline]] void delete_operator(void* memory, size_t, std::align_val_t) noexcept {    \
    std::free(memory);                                                                         \
  }

PLAIT_REPLACE_ALLOCATOR(operator new, operator delete)
PLAIT_REPLACE_ALLOCATOR(operator new[], operator delete[])

extern "C" {

void* __real_mmap(void* address, size_t size, int protection, int flags, int fd, off_t offset);

void* __wrap_mmap(void* address, size_t size, int protection, int flags, int fd, off_t offset) {
  // A mapping that replaces another needs no more address space.
  if ((flags & MAP_FIXED) != 0 || !plait::refuses(plait::Shortage::Resource::memory)) {
    return __real_mmap(address, size, protection, flags, fd, offset);
  }
  errno = ENOMEM;
  return MAP_FAILED;
}

// Exported, since the caller is the C++ library.
[[gnu::visibility("default")]] int pthread_create(pthread_t* thread,
                                                  const pthread_attr_t* attributes,
                                                  void* (*body)(void*), void* argument) noexcept {
  static const auto next =
      reinterpret_cast<decltype(&pthread_create)>(::dlsym(RTLD_NEXT, "pthread_create"));
  return plait::refuses(plait::Shortage::Resource::threads)
             ? EAGAIN
             : next(thread, attributes, body, argument);
}
}
// NOLINTEND(bugprone-macro-parentheses, bugprone-reserved-identifier)
