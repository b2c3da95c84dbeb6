#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "base/wire.h"

namespace plait {

// A span of bytes with shared ownership: copies and slices keep the same memory alive.
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::shared_ptr<void> owner, std::span<std::byte> bytes)
      : owner_(std::move(owner)), bytes_(bytes) {}

  size_t size_bytes() const { return bytes_.size(); }
  std::span<std::byte> bytes() const { return bytes_; }
  template <Plain T>
  T* as() const {
    return reinterpret_cast<T*>(bytes_.data());
  }
  // The slice must lie within this buffer; that is not checked.
  Buffer slice(size_t offset, size_t size_bytes) const {
    return {owner_, bytes_.subspan(offset, size_bytes)};
  }
  const std::shared_ptr<void>& owner() const { return owner_; }

 private:
  std::shared_ptr<void> owner_;
  std::span<std::byte> bytes_;
};

// Hands out buffers and reuses the large ones, since faulting in fresh pages costs more than
// sending their contents. Safe on any thread: a mutex guards the free lists. Buffers may outlive
// the pool.
class BufferPool {
 public:
  using Allocate = std::function<std::shared_ptr<void>(size_t size_bytes)>;
  // Buffers up to this size come from the heap.
  static constexpr size_t kSmallBytes = 32 << 10;

  // Keeps at most `max_idle_bytes` for reuse. `allocate` supplies the memory of large buffers.
  explicit BufferPool(size_t max_idle_bytes, Allocate allocate = private_pages);

  // Uninitialised, and aligned to a cache line.
  Buffer take(size_t size_bytes) const;
  Buffer copy(Bytes bytes) const;

 private:
  struct FreeLists;

  static std::shared_ptr<void> private_pages(size_t size_bytes);

  Allocate allocate_;
  std::shared_ptr<FreeLists> free_lists_;
};

}  // namespace plait
