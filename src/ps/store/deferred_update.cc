// Holds the gradients of a completed training step until they are applied to a table. It hands them
// out in portions: arbitrary rows, or those that a pull needs. Only the server's thread uses a
// DeferredUpdate, so there is no lock.

#include "ps/store/deferred_update.h"

#include <algorithm>
#include <bit>

namespace plait::ps {
namespace {

// A Bloom filter with one hash function. It passes its own keys, and up to about one in 32 others.
class KeyFilter {
 public:
  explicit KeyFilter(std::span<const Key> keys)
      : words_(std::bit_ceil(std::max<size_t>(keys.size() / 2, 2))),
        shift_(64 - std::countr_zero(64 * words_.size())) {
    for (const Key key : keys) words_[bit(key) / 64] |= uint64_t{1} << bit(key) % 64;
  }

  bool may_hold(Key key) const { return (words_[bit(key) / 64] >> bit(key) % 64 & 1) != 0; }

 private:
  // A weak hash is enough: a false positive only updates a row early.
  uint64_t bit(Key key) const { return static_cast<uint64_t>(key) * 0x9e3779b97f4a7c15 >> shift_; }

  std::vector<uint64_t> words_;
  int shift_;
};

}  // namespace

DeferredUpdate::DeferredUpdate(std::vector<RowChunk> chunks, size_t dim, RecentPulls& pulls,
                               const UpdateParams& params, uint64_t steps_done)
    : update(params), step(steps_done), chunks_(std::move(chunks)) {
  for (const RowChunk& chunk : chunks_) size_ += chunk.keys.size();
  keys_.resize(size_);
  hints_.resize(size_);
  gradients_.resize(size_);
  size_t first = 0;
  for (const RowChunk& chunk : chunks_) {
    std::ranges::copy(chunk.keys, &keys_[first]);
    pulls.recall(std::span(keys_).subspan(first, chunk.keys.size()), &hints_[first]);
    for (size_t i = 0; i < chunk.keys.size(); ++i) gradients_[first++] = chunk.values + i * dim;
  }
}

DeferredUpdate::Rows DeferredUpdate::take_any(size_t max_count) {
  const size_t count = std::min(max_count, size_);
  size_ -= count;
  return {std::span(keys_).subspan(size_, count), std::span(hints_).subspan(size_, count),
          std::span(gradients_).subspan(size_, count)};
}

DeferredUpdate::Rows DeferredUpdate::take_for(std::span<const Key> keys) {
  const KeyFilter wanted(keys);
  size_t end = size_;  // Wanted rows are swapped into [end, size_).
  for (size_t i = size_; i-- > 0;) {
    if (!wanted.may_hold(keys_[i])) continue;
    --end;
    std::swap(keys_[i], keys_[end]);
    std::swap(hints_[i], hints_[end]);
    std::swap(gradients_[i], gradients_[end]);
  }
  return take_any(size_ - end);
}

}  // namespace plait::ps
