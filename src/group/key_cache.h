#pragma once

#include <cstdint>
#include <list>
#include <unordered_map>
#include <utility>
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
  Residual residual = {};
};

// The parameters of a group's most recently used keys, by the key's hash. Members run keyed calls
// in one order, so all of them evict the same keys. Callers hold the event loop's lock, which
// guards it.
class KeyCache {
 public:
  // `capacity` must not be 0. A program may make a new key for each call, so the residuals of keys
  // that have been used only once are limited to `new_residual_bytes`.
  explicit KeyCache(size_t capacity, size_t new_residual_bytes = SIZE_MAX)
      : capacity_(capacity), max_new_bytes_(new_residual_bytes) {}

  // Null if unknown. Counts as a use. The result is valid until that key is erased or evicted.
  KeyParameters* find(uint64_t key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    new_bytes_ -= std::exchange(found->second->new_bytes, 0);
    return &found->second->parameters;
  }

  // The key must be unknown. A full cache evicts its least recently used key.
  void insert(uint64_t key, KeyParameters parameters) {
    if (entries_.size() == capacity_) erase(entries_.back().key);
    const size_t new_bytes = parameters.residual.values.size() * sizeof(float);
    entries_.push_front({key, std::move(parameters), new_bytes});
    index_[key] = entries_.begin();
    new_bytes_ += new_bytes;
    for (auto oldest = entries_.rbegin(); new_bytes_ > max_new_bytes_; ++oldest) {
      if (oldest->new_bytes != 0) oldest->parameters.residual = {};
      new_bytes_ -= std::exchange(oldest->new_bytes, 0);
    }
  }

  void erase(uint64_t key) {
    const auto entry = index_.extract(key);
    if (!entry) return;
    new_bytes_ -= entry.mapped()->new_bytes;
    entries_.erase(entry.mapped());
  }

 private:
  struct Entry {
    uint64_t key;
    KeyParameters parameters;
    size_t new_bytes;  // The size of its residual until the key's second use, and then 0.
  };

  const size_t capacity_;
  const size_t max_new_bytes_;
  size_t new_bytes_ = 0;
  std::list<Entry> entries_;  // The most recently used first.
  std::unordered_map<uint64_t, std::list<Entry>::iterator> index_;
};

}  // namespace plait
