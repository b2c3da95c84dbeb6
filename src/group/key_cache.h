#pragma once

#include <cstdint>
#include <list>
#include <unordered_map>
#include <vector>

#include "collective/call.h"

namespace plait {

// What a key was last resolved to.
struct KeyParameters {
  Fingerprint fingerprint;
  Extent extent;
  bool has_shape;  // Only a broadcast that found its source has.
  std::vector<int64_t> shape;
};

// The most recently used keys. Members run keyed calls in one order, so all hold the same keys.
class KeyCache {
 public:
  explicit KeyCache(size_t capacity) : capacity_(capacity) {}

  // Null if unknown. Counts as a use.
  const KeyParameters* find(uint64_t key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  // The key must be unknown.
  void insert(uint64_t key, KeyParameters parameters) {
    if (entries_.size() == capacity_) erase(entries_.back().first);
    entries_.emplace_front(key, std::move(parameters));
    index_[key] = entries_.begin();
  }

  void erase(uint64_t key) {
    if (const auto entry = index_.extract(key)) entries_.erase(entry.mapped());
  }

 private:
  using Entries = std::list<std::pair<uint64_t, KeyParameters>>;

  const size_t capacity_;
  Entries entries_;  // The last used first.
  std::unordered_map<uint64_t, Entries::iterator> index_;
};

}  // namespace plait
