#include "base/buffers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <list>
#include <new>

#include "base/arithmetic.h"
#include "base/pages.h"
#include "plait/mutex.h"

namespace plait {

struct Buffers::Shelves {
  size_t max_idle_bytes = 0;
  Mutex mutex;
  size_t idle_bytes PLAIT_GUARDED_BY(mutex) = 0;
  // Shelf i has 2^i bytes.
  std::array<std::list<std::shared_ptr<void>>, 64> by_size PLAIT_GUARDED_BY(mutex);
};

std::shared_ptr<void> Buffers::private_pages(size_t size_bytes) {
  const auto pages = std::make_shared<Pages>(size_bytes, 0);
  return {pages, pages->data()};
}

Buffers::Buffers(size_t max_idle_bytes, Allocate allocate)
    : allocate_(std::move(allocate)), shelves_(std::make_shared<Shelves>()) {
  shelves_->max_idle_bytes = max_idle_bytes;
}

Buffer Buffers::take(size_t size_bytes) const {
  if (size_bytes <= kSmallBytes) {
    static constexpr std::align_val_t kAlignment{kCacheLineBytes};
    const std::shared_ptr<void> memory(::operator new(size_bytes, kAlignment),
                                       [](void* data) { ::operator delete(data, kAlignment); });
    return {memory, {static_cast<std::byte*>(memory.get()), size_bytes}};
  }
  struct Loan {
    std::weak_ptr<Shelves> lender;
    size_t shelf = 0;
    std::list<std::shared_ptr<void>> pages;  // One entry, which goes back without allocating.

    ~Loan() {
      const std::shared_ptr<Shelves> held = lender.lock();
      if (!held) return;
      Shelves& shelves = *held;
      // It never waits: in a forked child the lock's holder may be gone.
      if (!shelves.mutex.try_lock()) return;
      const size_t capacity = size_t{1} << shelf;
      if (shelves.idle_bytes + capacity <= shelves.max_idle_bytes) {
        shelves.by_size[shelf].splice(shelves.by_size[shelf].begin(), pages);
        shelves.idle_bytes += capacity;
      }
      shelves.mutex.unlock();
    }
  };
  const auto loan = std::make_shared<Loan>();
  loan->shelf = std::bit_width(size_bytes - 1);
  const size_t capacity = size_t{1} << loan->shelf;
  {
    const ScopedLock lock(shelves_->mutex);
    if (auto& idle = shelves_->by_size[loan->shelf]; !idle.empty()) {
      loan->pages.splice(loan->pages.end(), idle, idle.begin());
      shelves_->idle_bytes -= capacity;
    }
  }
  if (loan->pages.empty()) loan->pages.push_back(allocate_(capacity));
  loan->lender = shelves_;
  return {loan, {static_cast<std::byte*>(loan->pages.front().get()), size_bytes}};
}

Buffer Buffers::copy(Bytes bytes) const {
  Buffer buffer = take(bytes.size());
  std::ranges::copy(bytes, buffer.bytes().begin());
  return buffer;
}

}  // namespace plait
