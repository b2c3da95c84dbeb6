#pragma once

#include <algorithm>
#include <deque>
#include <span>
#include <vector>

#include "ps/row_map.h"

namespace plait::ps {

// Where the latest pulls found their rows. A push mostly has the keys of such a pull, and then
// saves a cache miss in the index for each.
class RecentPulls {
 public:
  void remember(std::span<const Key> keys, std::span<const RowMap::Guess> places) {
    if (keys.size() > kMaxKeys) return;
    while (key_count_ + keys.size() > kMaxKeys || pulls_.size() == kMaxPulls) {
      forget(pulls_.begin());
    }
    pulls_.push_back({{keys.begin(), keys.end()}, {places.begin(), places.end()}});
    key_count_ += keys.size();
  }

  // Gives the places that a pull of just these keys found, and forgets it. Else RowMap::kUnknown.
  void recall(std::span<const Key> keys, RowMap::Guess* places) {
    const auto found = std::ranges::find_if(
        pulls_, [&](const Pull& pull) { return std::ranges::equal(pull.keys, keys); });
    if (found == pulls_.end()) {
      std::fill_n(places, keys.size(), RowMap::kUnknown);
      return;
    }
    std::ranges::copy(found->places, places);
    forget(found);
  }

 private:
  static constexpr size_t kMaxKeys = 64 << 10;
  static constexpr size_t kMaxPulls = 128;

  struct Pull {
    std::vector<Key> keys;
    std::vector<RowMap::Guess> places;
  };

  void forget(const std::deque<Pull>::iterator& pull) {
    key_count_ -= pull->keys.size();
    pulls_.erase(pull);
  }

  std::deque<Pull> pulls_;  // The oldest first.
  size_t key_count_ = 0;
};

}  // namespace plait::ps
