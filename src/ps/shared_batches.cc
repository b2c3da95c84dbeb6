// Lets a server on the same host use a worker's batch of rows in place. A pushed batch is "lent"
// while the server may still read it. Callers hold the job's call lock (in JobCore), which guards
// the worker's list of lent buffers. Between the two processes, one atomic flag in front of each
// pushed batch says whether the server still needs it.

#include "ps/shared_batches.h"

#include <atomic>

namespace plait::ps {
namespace {

constexpr size_t kMaxLentBytes = 32 << 20;
constexpr size_t kMaxIdleSharedBytes = 128 << 20;

// The rows of a push follow a cache line that starts with this flag. The server clears the flag
// with release order, and the worker reads it with acquire order before it reuses the memory.
std::atomic_ref<uint32_t> is_lent(const Buffer& rows) {
  return std::atomic_ref(*reinterpret_cast<uint32_t*>(rows.as<std::byte>() - kCacheLineBytes));
}

}  // namespace

SharedBatches::SharedBatches(const JobChannel& channel, const BufferPool& private_buffers)
    : channel_(channel),
      private_buffers_(private_buffers),
      shared_buffers_(kMaxIdleSharedBytes,
                      std::bind_front(&Runtime::allocate, &channel.runtime())) {}

BatchBuffer SharedBatches::for_pull(size_t server, size_t size_bytes) const {
  if (size_bytes <= BufferPool::kSmallBytes ||
      !channel_.shares_memory_with(channel_.servers[server])) {
    return {private_buffers_.take(size_bytes)};
  }
  const Buffer rows = shared_buffers_.take(size_bytes);
  return {rows, channel_.runtime().locate(rows.bytes())};
}

BatchBuffer SharedBatches::for_push(size_t server, size_t size_bytes) {
  if (lent_bytes() >= kMaxLentBytes) return {private_buffers_.take(size_bytes)};
  BatchBuffer push = for_pull(server, kCacheLineBytes + size_bytes);
  push.rows = push.rows.slice(kCacheLineBytes, size_bytes);
  return push;
}

void SharedBatches::lend(const BatchBuffer& push) {
  is_lent(push.rows).store(1, std::memory_order_relaxed);
  lent_.push_back(push.rows);
  lent_bytes_ += push.rows.size_bytes();
}

size_t SharedBatches::lent_bytes() {
  std::erase_if(lent_, [&](const Buffer& rows) {
    if (is_lent(rows).load(std::memory_order_acquire) != 0) return false;
    lent_bytes_ -= rows.size_bytes();
    return true;
  });
  return lent_bytes_;
}

std::optional<Buffer> borrow_push(const JobChannel& channel, MemberIndex worker,
                                  SharedBuffer shared, size_t size_bytes) {
  const std::optional<Buffer> whole = channel.map(worker, shared, kCacheLineBytes + size_bytes);
  if (!whole) return std::nullopt;
  const Buffer rows = whole->slice(kCacheLineBytes, size_bytes);
  const auto give_back = [rows](void*) { is_lent(rows).store(0, std::memory_order_release); };
  return Buffer(std::shared_ptr<void>(rows.as<std::byte>(), give_back), rows.bytes());
}

}  // namespace plait::ps
