#pragma once

#include <vector>

#include "ps/row_chunk.h"
#include "ps/row_kernels.h"

namespace plait::ps {

// One training step's gradients for one table, summed by key in the order in which they are added.
// It holds each key once however many pushes there are. A single push is kept as it arrived, with
// no copy and no index. Only the server's thread uses it, so there is no lock.
class GradientSum {
 public:
  // `kernels` and `buffers` must outlive it.
  GradientSum(size_t dim, const RowKernels& kernels, const BufferPool& buffers)
      : dim_(dim), kernels_(kernels), buffers_(buffers) {}

  // Call this before the chunks of each push. The chunks of one push must have no key in common.
  void begin_push() { may_repeat_ = !chunks_.empty(); }
  bool may_repeat() const { return may_repeat_; }
  // Both take over the memory of their argument, and may overwrite it unless it is read-only.
  void add(RowChunk chunk);
  void add(GradientSum other);

  void scale(float factor);
  // The same sum, with read-only views of this one's memory.
  GradientSum view() const;

  const std::vector<RowChunk>& chunks() const { return chunks_; }
  std::vector<RowChunk> take_chunks() && { return std::move(chunks_); }

 private:
  struct Entry {
    Key key;
    float* sum;  // Null in a free entry.
  };

  RowChunk copy(const RowChunk& chunk, size_t count) const;
  void own_chunks();
  void index_chunks();
  Entry& entry_of(Key key);
  RowChunk merge(RowChunk chunk);

  size_t dim_;
  const RowKernels& kernels_;
  const BufferPool& buffers_;
  std::vector<RowChunk> chunks_;
  size_t key_count_ = 0;
  bool may_repeat_ = false;   // The current push may have keys that chunks_ has already.
  std::vector<Entry> index_;  // A hash table with linear probing, of the first `indexed_` chunks.
  size_t indexed_ = 0;
};

}  // namespace plait::ps
