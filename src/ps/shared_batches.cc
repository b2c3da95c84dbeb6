#include "ps/loans.h"

#include <atomic>

#include "runtime/runtime.h"

namespace plait::ps {
namespace {

constexpr size_t kMaxLentBytes = 32 << 20;
constexpr size_t kMaxIdleSharedBytes = 128 << 20;

// A push's rows follow a cache line that starts with this flag. Release: the worker acquires it
// before it writes the memory again.
std::atomic_ref<uint32_t> is_lent(const Buffer& rows) {
  return std::atomic_ref(*reinterpret_cast<uint32_t*>(rows.as<std::byte>() - kCacheLineBytes));
}

}  // namespace

Lender::Lender(const Link& link, const Buffers& private_buffers)
    : link_(link),
      private_buffers_(private_buffers),
      shared_buffers_(kMaxIdleSharedBytes,
                      [&runtime = link.runtime()](size_t size) { return runtime.allocate(size); }) {
}

Cargo Lender::for_pull(size_t server, size_t size_bytes) const {
  if (size_bytes <= Buffers::kSmallBytes || !link_.is_near(link_.servers[server])) {
    return {private_buffers_.take(size_bytes)};
  }
  const Buffer rows = shared_buffers_.take(size_bytes);
  return {rows, link_.runtime().locate(rows.bytes())};
}

Cargo Lender::for_push(size_t server, size_t size_bytes) {
  if (lent_bytes() >= kMaxLentBytes) return {private_buffers_.take(size_bytes)};
  Cargo cargo = for_pull(server, kCacheLineBytes + size_bytes);
  cargo.rows = cargo.rows.slice(kCacheLineBytes, size_bytes);
  return cargo;
}

void Lender::lend(const Cargo& push) {
  is_lent(push.rows).store(1, std::memory_order_relaxed);
  lent_.push_back(push.rows);
  lent_bytes_ += push.rows.size_bytes();
}

size_t Lender::lent_bytes() {
  std::erase_if(lent_, [&](const Buffer& rows) {
    if (is_lent(rows).load(std::memory_order_acquire) != 0) return false;
    lent_bytes_ -= rows.size_bytes();
    return true;
  });
  return lent_bytes_;
}

std::optional<Buffer> borrow_push(const Link& link, Rank worker, SharedBuffer place,
                                  size_t size_bytes) {
  const std::optional<Buffer> whole = link.map(worker, place, kCacheLineBytes + size_bytes);
  if (!whole) return std::nullopt;
  const Buffer rows = whole->slice(kCacheLineBytes, size_bytes);
  const auto give_back = [rows](void*) { is_lent(rows).store(0, std::memory_order_release); };
  return Buffer(std::shared_ptr<void>(rows.as<std::byte>(), give_back), rows.bytes());
}

}  // namespace plait::ps
