#pragma once

#include <cstdint>
#include <list>
#include <unordered_map>
#include <vector>

#include "collective/call.h"

namespace plait {

// The collective that the members last agreed on under a key (a name by which they match it): its
// kind and its sizes, as in call.h.
struct KeyParameters {
  Fingerprint fingerprint;
  Extent extent;
  bool has_shape;  // Only for a broadcast whose root was found through `is_source`.
  std::vector<int64_t> shape;
};

// The parameters of a group's most recently used keys, by the key's hash. Members run keyed calls
// in one order, so all of them evict the same keys. Callers hold the event loop's lock, which
// guards it.
class KeyCache {
 public:
  // `capacity` must not be 0.
  explicit KeyCache(size_t capacity) : capacity_(capacity) {}

  // Null if unknown. Counts as a use. The result is valid until that key is erased or evicted.
  const KeyParameters* find(uint64_t key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  // The key must be unknown. A full cache evicts its least recently used key.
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
  Entries entries_;  // The most recently used first.
  std::unordered_map<uint64_t, Entries::iterator> index_;
};

}  // namespace plait
