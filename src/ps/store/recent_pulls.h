#pragma once

#include <algorithm>
#include <deque>
#include <span>
#include <vector>

#include "ps/store/row_map.h"

namespace plait::ps {

// Remembers the row numbers that the latest pulls found in one shard. A push mostly has the keys of
// such a pull, and then skips the RowMap's hash index, which saves a cache miss for each key. Only
// the server's thread uses it, so there is no lock.
class RecentPulls {
 public:
  // Copies the keys and their row numbers, `hints`. Forgets the oldest pulls to make room.
  void remember(std::span<const Key> keys, std::span<const RowMap::Hint> hints) {
    if (keys.size() > kMaxKeys) return;
    while (key_count_ + keys.size() > kMaxKeys || pulls_.size() == kMaxPulls) {
      forget(pulls_.begin());
    }
    pulls_.push_back({{keys.begin(), keys.end()}, {hints.begin(), hints.end()}});
    key_count_ += keys.size();
  }

  // If a pull had exactly these keys, copies its hints and forgets it. Otherwise fills `hints`,
  // which has room for each key, with RowMap::kNoHint.
  void recall(std::span<const Key> keys, RowMap::Hint* hints) {
    const auto found = std::ranges::find_if(
        pulls_, [&](const Entry& pull) { return std::ranges::equal(pull.keys, keys); });
    if (found == pulls_.end()) {
      std::fill_n(hints, keys.size(), RowMap::kNoHint);
      return;
    }
    std::ranges::copy(found->hints, hints);
    forget(found);
  }

 private:
  static constexpr size_t kMaxKeys = 64 << 10;
  static constexpr size_t kMaxPulls = 128;

  struct Entry {
    std::vector<Key> keys;
    std::vector<RowMap::Hint> hints;
  };

  void forget(const std::deque<Entry>::iterator& pull) {
    key_count_ -= pull->keys.size();
    pulls_.erase(pull);
  }

  std::deque<Entry> pulls_;  // The oldest first.
  size_t key_count_ = 0;
};

}  // namespace plait::ps
