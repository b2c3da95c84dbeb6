#pragma once

#include <span>
#include <vector>

#include "ps/row_chunk.h"
#include "ps/row_kernels.h"
#include "ps/store/recent_pulls.h"

namespace plait::ps {

// The gradients of a completed training step that have not yet been applied to one table. Rows are
// independent, so the order changes no result: those that a pull needs go first, and the rest when
// the server is idle. Only the server's thread uses it, so there is no lock.
class DeferredUpdate {
 public:
  // Rows to update now. The views are valid until the next take_any() or take_for().
  struct Rows {
    std::span<const Key> keys;
    std::span<const RowMap::Hint> hints;
    std::span<const float* const> gradients;
  };

  // No key may appear twice in `chunks`. `pulls` supplies hints on where the rows are, and is used
  // only here. `steps_done` is the number of steps completed before this one.
  DeferredUpdate(std::vector<RowChunk> chunks, size_t dim, RecentPulls& pulls,
                 const UpdateParams& params, uint64_t steps_done);

  bool empty() const { return size_ == 0; }
  // Takes up to `max_count` of the remaining rows.
  Rows take_any(size_t max_count);
  // Takes the remaining rows of these keys, and perhaps a few others.
  Rows take_for(std::span<const Key> keys);

  // The arguments for Shard::push(): the constructor's `params` and `steps_done`.
  const UpdateParams update;
  const uint64_t step;

 private:
  std::vector<RowChunk> chunks_;  // They own the gradients.

  // Three parallel arrays, with an element for each row.
  std::vector<Key> keys_;
  std::vector<RowMap::Hint> hints_;
  std::vector<const float*> gradients_;
  size_t size_ = 0;  // The rows from this index on have been taken.
};

}  // namespace plait::ps
