#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ps/table_spec.h"

namespace plait::ps {

// A batch of keys, deduplicated and grouped by their partitions. Immutable after construction, so a
// pull and a later push can share it.
struct ShardedBatch {
  static constexpr size_t kMaxKeys = INT32_MAX;

  // The key at keys[position] is distinct[index], and has appeared earlier in the batch.
  struct Repeat {
    uint32_t position;
    uint32_t index;
  };

  // Copies `batch_keys`. There may be at most kMaxKeys, and shape.holds() must be true of each.
  ShardedBatch(std::span<const Key> batch_keys, const TableShape& shape, size_t partitions);

  // How many distinct keys belong to `partition`.
  size_t count(size_t partition) const { return starts[partition + 1] - starts[partition]; }

  std::vector<Key> keys;  // As the user gave them.
  // Each key once. A partition's keys are adjacent, in the order of their first appearance.
  std::vector<Key> distinct;
  std::vector<size_t> starts;  // Each partition's first index in `distinct`, then distinct.size().
  std::vector<uint32_t> positions;  // For each distinct key, its first position in `keys`.
  std::vector<Repeat> repeats;      // All other positions, ascending.
};

}  // namespace plait::ps
