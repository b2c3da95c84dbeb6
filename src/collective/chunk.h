#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "base/arithmetic.h"
#include "base/ids.h"

// How the collective algorithms divide arrays into chunks, and copy them. A Chunk is a plain value,
// and nothing here is shared.

namespace plait {

// The boundaries between chunks of bytes fall on multiples of this. Every element size divides it,
// so no boundary splits an element.
inline constexpr size_t kChunkAlignmentBytes = kCacheLineBytes;

// A range of an array. Both fields count bytes, except in hosts/reduction.cc, where they count
// elements.
struct Chunk {
  size_t start = 0;
  size_t size = 0;

  // Divides this chunk into pieces of `chunk_size`, and returns piece `index`. The last piece may
  // be shorter, and those beyond it are empty.
  Chunk at(size_t index, size_t chunk_size) const {
    const size_t offset = std::min(index * chunk_size, size);
    return {start + offset, std::min(chunk_size, size - offset)};
  }
  // Divides this chunk of bytes into `count` (not 0) slices, and returns slice `index`. Their size
  // is rounded up to kChunkAlignmentBytes, so the last ones may be short or empty: 100 bytes in
  // four give 64, 36, 0 and 0.
  Chunk slice(size_t index, size_t count) const {
    return at(index, round_up(divide_up(size, count), kChunkAlignmentBytes));
  }
};

// The index of `peer` among the members other than `self`; the two must differ. A buffer with a
// chunk for each other member is laid out in that order. It is also the index by which a Window (a
// host's shared memory, transport/window.h) names another process.
inline size_t peer_index(MemberIndex self, MemberIndex peer) {
  return peer < self ? size_t(peer) : size_t(peer) - 1;
}

// The inverse of peer_index().
inline MemberIndex peer_at(MemberIndex self, size_t index) {
  return static_cast<Rank>(index < size_t(self) ? index : index + 1);
}

// memcpy that allows null pointers with a size of zero, and does nothing if `to` is `from`.
inline void copy_bytes(void* to, const void* from, size_t size) {
  if (size != 0 && to != from) std::memcpy(to, from, size);
}

}  // namespace plait
