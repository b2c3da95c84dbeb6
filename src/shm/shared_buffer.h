#pragma once

#include <cstdint>

namespace plait {

// Where a buffer lies in its process's Arena, so that a peer can map it. A plain value.
struct SharedBuffer {
  uint64_t allocation = 0;        // The file offset of the allocation that holds it.
  uint64_t allocation_bytes = 0;  // 0: the buffer is not shared.
  uint64_t offset = 0;            // Within that allocation.

  explicit operator bool() const { return allocation_bytes != 0; }
};

}  // namespace plait
