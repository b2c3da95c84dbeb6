#pragma once

#include <span>

#include "base/arithmetic.h"
#include "base/buffer_pool.h"
#include "plait/ps.h"

// How the rows of a request are cut up and laid out between a worker and a server. Parts are small
// enough to stay in the cache, and one side computes on a part while the other fills the next.
// These are plain values without locks.

namespace plait::ps {

// An Array of float32 that keeps the Buffer's memory alive.
inline Array to_array(const Buffer& floats, std::span<const int64_t> shape) {
  Array array(floats.bytes().data(), DataType::float32, shape);
  array.set_owner(floats.owner());
  return array;
}

// A buffer that holds distinct keys, and then `dim` floats for each. Copies share the memory, and
// keep it alive if the Buffer owns it.
struct RowChunk {
  static size_t size_bytes(size_t count, size_t dim) {
    return count * (sizeof(Key) + dim * sizeof(float));
  }
  RowChunk(Buffer memory, size_t count)
      : buffer(std::move(memory)),
        keys(buffer.as<Key>(), count),
        values(reinterpret_cast<float*>(keys.data() + count)) {}

  Buffer buffer;
  std::span<Key> keys;
  float* values;
  bool read_only = false;  // Another replica reads the memory, or the worker may send it again.
};

// Some rows of one table. The body of a pull or a push starts with a list of these. That list, each
// part's RowChunk and each part's pulled weights start on a cache line.
struct Part {
  static size_t padded(size_t size_bytes) { return round_up(size_bytes, kCacheLineBytes); }
  static size_t list_bytes(size_t count) { return padded(count * sizeof(Part)); }
  // The first `count` parts of `body`. Throws Error if it is too short.
  static std::span<const Part> list_in(const Buffer& body, size_t count) {
    Reader::require(count <= body.size_bytes() && list_bytes(count) <= body.size_bytes());
    return {body.as<const Part>(), count};
  }

  size_t weights_bytes(size_t dim) const { return padded(count * dim * sizeof(float)); }
  size_t chunk_bytes(size_t dim) const { return padded(RowChunk::size_bytes(count, dim)); }

  uint64_t table = 0;
  uint32_t count = 0;
  uint8_t is_first = 0;      // Of this table's parts in the worker's call.
  uint8_t create = 0;        // Whether a pull may add rows.
  uint8_t ends_message = 0;  // A pull's rows up to here are sent, or announced, together.
  uint8_t unused = 0;
};

}  // namespace plait::ps
