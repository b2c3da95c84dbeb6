#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "base/wire.h"

namespace plait {

// Bytes and their owner. Copies and slices share them.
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
  Buffer slice(size_t offset, size_t size_bytes) const {
    return {owner_, bytes_.subspan(offset, size_bytes)};
  }
  const std::shared_ptr<void>& owner() const { return owner_; }

 private:
  std::shared_ptr<void> owner_;
  std::span<std::byte> bytes_;
};

// Reuses large buffers, since faulting in a batch's pages costs more than sending it.
// Safe on any thread. Buffers may outlive it.
class Buffers {
 public:
  using Allocate = std::function<std::shared_ptr<void>(size_t size_bytes)>;
  // Buffers up to this size come from the heap.
  static constexpr size_t kSmallBytes = 32 << 10;

  explicit Buffers(size_t max_idle_bytes, Allocate allocate = private_pages);

  // Uninitialised, and on a cache line.
  Buffer take(size_t size_bytes) const;
  Buffer copy(Bytes bytes) const;

 private:
  struct Shelves;

  static std::shared_ptr<void> private_pages(size_t size_bytes);

  Allocate allocate_;
  std::shared_ptr<Shelves> shelves_;
};

}  // namespace plait
