// Lets servers on the same host use a worker's batch of rows in place. The worker's list of lent
// buffers belongs to the Client's thread. Between the processes, a cache line in front of each
// pushed batch has an atomic flag for each replica, which says whether that one still needs it.

#include "ps/shared_batches.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>

#include "base/arithmetic.h"
#include "plait/mutex.h"

namespace plait::ps {
namespace {

constexpr size_t kMaxLentBytes = 32 << 20;
constexpr size_t kMaxIdleSharedBytes = 512 << 20;

// A flag holds its server's node plus one, or 0. The server sets it before the push goes on to the
// next replica or gets a reply, and clears it with release order.
std::atomic_ref<Rank> flag_of(const Buffer& rows, size_t place) {
  static_assert(kMaxReplicas * sizeof(Rank) <= kCacheLineBytes);
  return std::atomic_ref(reinterpret_cast<Rank*>(rows.as<std::byte>() - kCacheLineBytes)[place]);
}

}  // namespace

SharedBatches::SharedBatches(SharedMemory& memory, const Peers& peers,
                             const BufferPool& private_buffers, size_t max_private_bytes)
    : memory_(memory),
      peers_(peers),
      private_buffers_(private_buffers),
      max_private_bytes_(max_private_bytes) {}

BufferPool SharedBatches::make_pool() const {
  return BufferPool(kMaxIdleSharedBytes, std::bind_front(&SharedMemory::allocate, &memory_));
}

void SharedBatches::retire_buffers() { shared_buffers_ = make_pool(); }

std::optional<BatchBuffer> SharedBatches::for_pull(size_t partition, size_t size_bytes) const {
  const auto is_near = [&](NodeId node) { return peers_.is_on_this_host(node); };
  if (size_bytes <= max_private_bytes_ || std::ranges::none_of(peers_.chain(partition), is_near)) {
    return std::nullopt;
  }
  const Buffer rows = take_shared(size_bytes);
  return BatchBuffer{rows, memory_.locate(rows.bytes())};
}

// The pool takes small buffers from the heap.
Buffer SharedBatches::take_shared(size_t size_bytes) const {
  return shared_buffers_.take(std::max(size_bytes, BufferPool::kSmallBytes + 1))
      .slice(0, size_bytes);
}

// One step's gradients may still be lent while the next are pushed.
bool SharedBatches::shares_push(size_t partition, size_t total_bytes) {
  const std::vector<NodeId>& chain = peers_.chain(partition);
  if (chain.empty() || !peers_.is_on_this_host(chain.front())) return false;
  reclaim();
  return lent_bytes < std::max(kMaxLentBytes, 2 * total_bytes);
}

BatchBuffer SharedBatches::for_push(size_t size_bytes, bool share) const {
  if (!share || size_bytes <= max_private_bytes_) return {private_buffers_.take(size_bytes)};
  const Buffer whole = take_shared(kCacheLineBytes + size_bytes);
  std::memset(whole.as<std::byte>(), 0, kCacheLineBytes);
  return {whole.slice(kCacheLineBytes, size_bytes), memory_.locate(whole.bytes())};
}

void SharedBatches::keep_while_lent(const Buffer& rows) { lent_.push_back(rows); }

void SharedBatches::reclaim() {
  std::erase_if(lent_, [&](const Buffer& rows) {
    for (size_t place = 0; place < peers_.policy().replicas; ++place) {
      const Rank holder = flag_of(rows, place).load(std::memory_order_acquire);
      if (holder != 0 && !peers_.is_lost(holder - 1)) return false;
    }
    lent_bytes -= rows.size_bytes();
    return true;
  });
}

void SharedBatches::abandon() noexcept {
  struct Abandoned {
    Mutex mutex;
    std::list<Buffer> buffers PLAIT_GUARDED_BY(mutex);
  };
  static auto* const abandoned = new (std::nothrow) Abandoned;  // Never destroyed.
  if (abandoned == nullptr) return;
  const ScopedLock lock(abandoned->mutex);
  abandoned->buffers.splice(abandoned->buffers.end(), lent_);
}

std::optional<Buffer> borrow_push(SharedMemory& memory, NodeId worker, const Header& push,
                                  NodeId self, size_t place) {
  const std::optional<Buffer> whole =
      memory.map(worker, push.shared, kCacheLineBytes + push.shared_bytes);
  if (!whole) return std::nullopt;
  const Buffer rows = whole->slice(kCacheLineBytes, push.shared_bytes);
  flag_of(rows, place).store(self + 1);
  const auto give_back = [rows, self, place](void*) {
    Rank held = self + 1;
    flag_of(rows, place).compare_exchange_strong(held, 0, std::memory_order_release);
  };
  return Buffer(std::shared_ptr<void>(rows.as<std::byte>(), give_back), rows.bytes());
}

}  // namespace plait::ps
