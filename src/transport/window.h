#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/wait.h"

namespace plait {

// Where a user's buffer lies in the memory that its process shares.
struct SharedBuffer {
  uint64_t allocation = 0;
  uint64_t allocation_bytes = 0;  // 0: the buffer is not shared.
  uint64_t offset = 0;

  explicit operator bool() const { return allocation_bytes != 0; }
};

// Memory that some processes of one host share, and the means to reach their users' buffers.
// It stays valid when they end. Any number of threads may use it at once, without a lock.
class Window {
 public:
  virtual ~Window() = default;

  virtual std::byte* data() = 0;

  // Wakes the other processes if they sleep on `topics`.
  virtual void ring_others(Topics topics) = 0;

  virtual SharedBuffer locate(const void* data, size_t size_bytes) = 0;

  // A buffer of the process at index `other` among those that the window was made with. It stays
  // mapped while the result is held.
  virtual std::shared_ptr<std::byte> map(size_t other, const SharedBuffer& buffer) = 0;

  // Copies from any memory of that process. False if the system does not allow it, or it has ended.
  virtual bool read(size_t other, uint64_t address, std::span<std::byte> to) = 0;

  // Cuts the whole pages of a located buffer off from all peers, losing their contents.
  virtual void revoke(void* data, size_t size_bytes) = 0;

  // What revoke() counts as a page.
  virtual size_t page_bytes() const = 0;
};

}  // namespace plait
