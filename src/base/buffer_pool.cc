// Reuses large buffers through one free list for each power of two. FreeLists::mutex guards the
// lists. A buffer returns to its list when its last copy is destroyed, on whichever thread that
// happens.

#include "base/buffer_pool.h"

#include <algorithm>
#include <array>
#include <bit>
#include <list>
#include <new>

#include "base/arithmetic.h"
#include "base/pages.h"
#include "plait/mutex.h"

namespace plait {

struct BufferPool::FreeLists {
  size_t max_idle_bytes = 0;
  Mutex mutex;
  size_t idle_bytes PLAIT_GUARDED_BY(mutex) = 0;
  // List i holds idle buffers of 2^i bytes.
  std::array<std::list<std::shared_ptr<void>>, 64> by_size PLAIT_GUARDED_BY(mutex);
};

std::shared_ptr<void> BufferPool::private_pages(size_t size_bytes) {
  const auto pages = std::make_shared<Pages>(size_bytes, /*small_bytes=*/0);
  return {pages, pages->data()};
}

BufferPool::BufferPool(size_t max_idle_bytes, Allocate allocate)
    : allocate_(std::move(allocate)), free_lists_(std::make_shared<FreeLists>()) {
  free_lists_->max_idle_bytes = max_idle_bytes;
}

Buffer BufferPool::take(size_t size_bytes) const {
  if (size_bytes <= kSmallBytes) {
    static constexpr std::align_val_t kAlignment{kCacheLineBytes};
    const std::shared_ptr<void> memory(::operator new(size_bytes, kAlignment),
                                       [](void* data) { ::operator delete(data, kAlignment); });
    return {memory, {static_cast<std::byte*>(memory.get()), size_bytes}};
  }
  // Owns a buffer that is in use, and returns it to the pool if that still exists and has room.
  struct Lease {
    std::weak_ptr<FreeLists> pool;
    size_t size_class = 0;
    std::list<std::shared_ptr<void>> pages;  // One list node, so that returning it needs no memory.

    ~Lease() {
      const std::shared_ptr<FreeLists> held = pool.lock();
      if (!held) return;
      FreeLists& lists = *held;
      // Never wait for the lock: in a forked child its holder may not exist. The buffer is then
      // freed.
      if (!lists.mutex.try_lock()) return;
      const size_t capacity = size_t{1} << size_class;
      if (lists.idle_bytes + capacity <= lists.max_idle_bytes) {
        lists.by_size[size_class].splice(lists.by_size[size_class].begin(), pages);
        lists.idle_bytes += capacity;
      }
      lists.mutex.unlock();
    }
  };
  const auto lease = std::make_shared<Lease>();
  lease->size_class = std::bit_width(size_bytes - 1);
  const size_t capacity = size_t{1} << lease->size_class;
  {
    const ScopedLock lock(free_lists_->mutex);
    if (auto& idle = free_lists_->by_size[lease->size_class]; !idle.empty()) {
      lease->pages.splice(lease->pages.end(), idle, idle.begin());
      free_lists_->idle_bytes -= capacity;
    }
  }
  if (lease->pages.empty()) lease->pages.push_back(allocate_(capacity));
  lease->pool = free_lists_;
  return {lease, {static_cast<std::byte*>(lease->pages.front().get()), size_bytes}};
}

Buffer BufferPool::copy(Bytes bytes) const {
  Buffer buffer = take(bytes.size());
  std::ranges::copy(bytes, buffer.bytes().begin());
  return buffer;
}

}  // namespace plait
