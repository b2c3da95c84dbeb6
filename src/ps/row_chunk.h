#pragma once

#include <algorithm>
#include <span>

#include "base/arithmetic.h"
#include "base/buffer_pool.h"
#include "plait/ps.h"

// How a batch of rows is cut up and laid out between a worker and a server. Chunks are small enough
// to stay in the cache, and one side computes on a chunk while the other copies the next. Both
// types are plain values without locks.

namespace plait::ps {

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
};

// The chunks of one request. Worker and server each compute them from the number of rows.
class Chunking {
 public:
  Chunking() = default;
  Chunking(size_t rows, size_t dim)
      : rows_(rows),
        dim_(dim),
        chunk_rows_(std::max(divide_up(kChunkBytes, RowChunk::size_bytes(1, dim)),
                             divide_up(rows, kMaxChunks))) {}

  size_t chunks() const { return divide_up(rows_, chunk_rows_); }
  // A chunk's first row, and its number of rows.
  size_t first(size_t chunk) const { return chunk * chunk_rows_; }
  size_t count(size_t chunk) const { return std::min(chunk_rows_, rows_ - first(chunk)); }

  // The buffer of a pull holds only weights, without gaps. of_pull() and of_push() return one
  // chunk's slice of the whole buffer, `all`.
  size_t pull_bytes() const { return rows_ * dim_ * sizeof(float); }
  Buffer of_pull(const Buffer& all, size_t chunk) const {
    return all.slice(first(chunk) * dim_ * sizeof(float), count(chunk) * dim_ * sizeof(float));
  }
  // The buffer of a push holds RowChunks at equal distances, each starting on a cache line.
  size_t push_bytes() const {
    return rows_ == 0 ? 0 : offset(chunks() - 1) + chunk_bytes(chunks() - 1);
  }
  size_t chunk_bytes(size_t chunk) const { return RowChunk::size_bytes(count(chunk), dim_); }
  Buffer of_push(const Buffer& all, size_t chunk) const {
    return all.slice(offset(chunk), chunk_bytes(chunk));
  }

 private:
  static constexpr size_t kChunkBytes = 240 << 10;
  static constexpr size_t kMaxChunks = 256;

  size_t offset(size_t chunk) const { return chunk * round_up(chunk_bytes(0), kCacheLineBytes); }

  size_t rows_ = 0;
  size_t dim_ = 0;
  size_t chunk_rows_ = 1;
};

}  // namespace plait::ps
