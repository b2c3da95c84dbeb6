#include "ps/pending_update.h"

#include <algorithm>
#include <bit>

namespace plait::ps {
namespace {

// Holds its keys, and about one in 32 others.
class KeyFilter {
 public:
  explicit KeyFilter(std::span<const Key> keys)
      : words_(std::bit_ceil(std::max<size_t>(keys.size() / 2, 2))),
        shift_(64 - std::countr_zero(64 * words_.size())) {
    for (const Key key : keys) words_[bit(key) / 64] |= uint64_t{1} << bit(key) % 64;
  }

  bool may_hold(Key key) const { return (words_[bit(key) / 64] >> bit(key) % 64 & 1) != 0; }

 private:
  // Patterned keys may collide, which only takes their rows early.
  uint64_t bit(Key key) const { return static_cast<uint64_t>(key) * 0x9e3779b97f4a7c15 >> shift_; }

  std::vector<uint64_t> words_;
  int shift_;
};

}  // namespace

PendingUpdate::PendingUpdate(std::vector<Piece> pieces, size_t dim, RecentPulls& pulls)
    : pieces_(std::move(pieces)) {
  for (const Piece& piece : pieces_) size_ += piece.keys.size();
  keys_.resize(size_);
  places_.resize(size_);
  gradients_.resize(size_);
  size_t first = 0;
  for (const Piece& piece : pieces_) {
    std::ranges::copy(piece.keys, &keys_[first]);
    pulls.recall(std::span(keys_).subspan(first, piece.keys.size()), &places_[first]);
    for (size_t i = 0; i < piece.keys.size(); ++i) gradients_[first++] = piece.values + i * dim;
  }
}

PendingUpdate::Rows PendingUpdate::take_any(size_t max_count) {
  const size_t count = std::min(max_count, size_);
  size_ -= count;
  return {std::span(keys_).subspan(size_, count), std::span(places_).subspan(size_, count),
          std::span(gradients_).subspan(size_, count)};
}

PendingUpdate::Rows PendingUpdate::take_for(std::span<const Key> keys) {
  const KeyFilter wanted(keys);
  size_t end = size_;  // The wanted ones gather from here on.
  for (size_t i = size_; i-- > 0;) {
    if (!wanted.may_hold(keys_[i])) continue;
    --end;
    std::swap(keys_[i], keys_[end]);
    std::swap(places_[i], places_[end]);
    std::swap(gradients_[i], gradients_[end]);
  }
  return take_any(size_ - end);
}

}  // namespace plait::ps
