// Sums the gradients that workers push during one step, in place in the chunks that arrived first.
// Only the server's thread uses a GradientSum, so there is no lock.

#include "ps/server/gradient_sum.h"

#include <algorithm>
#include <bit>

namespace plait::ps {

// A copy of the chunk's first `count` rows.
RowChunk GradientSum::copy(const RowChunk& chunk, size_t count) const {
  RowChunk result(buffers_.take(RowChunk::size_bytes(count, dim_)), count);
  std::copy_n(chunk.keys.begin(), count, result.keys.begin());
  std::copy_n(chunk.values, count * dim_, result.values);
  return result;
}

// Replaces read-only chunks by copies. Indexed chunks are writable already.
void GradientSum::own_chunks() {
  for (RowChunk& chunk : std::span(chunks_).subspan(indexed_)) {
    if (chunk.read_only) chunk = copy(chunk, chunk.keys.size());
  }
}

void GradientSum::scale(float factor) {
  own_chunks();
  for (const RowChunk& chunk : chunks_) {
    for (float& value : std::span(chunk.values, chunk.keys.size() * dim_)) value *= factor;
  }
}

GradientSum GradientSum::view() const {
  GradientSum result(dim_, kernels_, buffers_);
  for (RowChunk chunk : chunks_) {
    chunk.read_only = true;
    result.add(std::move(chunk));
  }
  return result;
}

// The key's entry, or the free one where it belongs.
GradientSum::Entry& GradientSum::entry_of(Key key) {
  const size_t mask = index_.size() - 1;
  size_t i = hash_key(key) >> 32 & mask;
  while (index_[i].sum != nullptr && index_[i].key != key) i = (i + 1) & mask;
  return index_[i];
}

// Brings the index up to date with chunks_, and grows it so that it is at most half full.
void GradientSum::index_chunks() {
  own_chunks();
  if (2 * key_count_ > index_.size()) {
    index_.assign(std::bit_ceil(4 * key_count_), {});
    indexed_ = 0;
  }
  for (; indexed_ < chunks_.size(); ++indexed_) {
    const RowChunk& chunk = chunks_[indexed_];
    for (size_t i = 0; i < chunk.keys.size(); ++i) {
      entry_of(chunk.keys[i]) = {chunk.keys[i], chunk.values + i * dim_};
    }
  }
}

// Adds the rows of known keys to their sums, and returns a chunk with the rows of the new keys.
RowChunk GradientSum::merge(RowChunk chunk) {
  index_chunks();
  if (chunk.read_only) chunk = copy(chunk, chunk.keys.size());
  size_t count = chunk.keys.size();
  // A known key's row is overwritten with the last row. Go backwards, so that the last row has been
  // checked already.
  for (size_t i = count; i-- > 0;) {
    float* const sum = entry_of(chunk.keys[i]).sum;
    if (sum == nullptr) continue;
    kernels_.add(sum, chunk.values + i * dim_, dim_);
    if (i == --count) continue;
    chunk.keys[i] = chunk.keys[count];
    std::copy_n(chunk.values + count * dim_, dim_, chunk.values + i * dim_);
  }
  chunk.keys = chunk.keys.first(count);
  // Copy a chunk that is now less than half full, so that its large buffer can be freed.
  if (2 * RowChunk::size_bytes(count, dim_) >= chunk.buffer.size_bytes()) return chunk;
  return copy(chunk, count);
}

void GradientSum::add(RowChunk chunk) {
  if (may_repeat_ && !chunk.keys.empty()) chunk = merge(std::move(chunk));
  if (chunk.keys.empty()) return;
  key_count_ += chunk.keys.size();
  chunks_.push_back(std::move(chunk));
}

void GradientSum::add(GradientSum other) {
  begin_push();
  for (RowChunk& chunk : other.chunks_) add(std::move(chunk));
}

}  // namespace plait::ps
