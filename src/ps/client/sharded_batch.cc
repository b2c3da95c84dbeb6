// Deduplicates a worker's batch of keys and sorts it by partition. It only builds the new object,
// and touches no shared state.

#include "ps/client/sharded_batch.h"

#include <bit>
#include <numeric>

namespace plait::ps {
namespace {

void find_distinct(ShardedBatch& batch) {
  // A hash table with linear probing. While it fits the cache it is at most a quarter full, since
  // each collision costs a mispredicted branch.
  const size_t count = batch.keys.size();
  const size_t capacity = std::bit_ceil(count * (count <= 1 << 16 ? 4 : 2));
  std::vector<uint32_t> seen(capacity);  // An index into `distinct` plus one, or 0 if free.
  batch.distinct.resize(count);
  batch.positions.resize(count);
  uint32_t distinct_count = 0;
  for (uint32_t position = 0; position < count; ++position) {
    const Key key = batch.keys[position];
    size_t i = hash_key(key) >> 32 & (capacity - 1);
    while (seen[i] != 0 && batch.distinct[seen[i] - 1] != key) i = (i + 1) & (capacity - 1);
    if (seen[i] != 0) {
      batch.repeats.push_back({position, seen[i] - 1});
      continue;
    }
    batch.distinct[distinct_count] = key;
    batch.positions[distinct_count] = position;
    seen[i] = ++distinct_count;
  }
  batch.distinct.resize(distinct_count);
  batch.positions.resize(distinct_count);
}

// A stable counting sort. `moved_to` first holds each key's partition, and then its new index.
void sort_by_partition(ShardedBatch& batch, const TableShape& shape, size_t partitions) {
  std::vector<uint32_t> moved_to(batch.distinct.size());
  for (size_t index = 0; index < moved_to.size(); ++index) {
    moved_to[index] = shape.partition_of(batch.distinct[index], partitions);
    ++batch.starts[moved_to[index] + 1];
  }
  std::partial_sum(batch.starts.begin(), batch.starts.end(), batch.starts.begin());
  std::vector<size_t> next = batch.starts;
  std::vector<Key> distinct(moved_to.size());
  std::vector<uint32_t> positions(moved_to.size());
  for (size_t index = 0; index < moved_to.size(); ++index) {
    moved_to[index] = next[moved_to[index]]++;
    distinct[moved_to[index]] = batch.distinct[index];
    positions[moved_to[index]] = batch.positions[index];
  }
  for (ShardedBatch::Repeat& repeat : batch.repeats) repeat.index = moved_to[repeat.index];
  batch.distinct = std::move(distinct);
  batch.positions = std::move(positions);
}

}  // namespace

ShardedBatch::ShardedBatch(std::span<const Key> batch_keys, const TableShape& shape,
                           size_t partitions)
    : keys(batch_keys.begin(), batch_keys.end()), starts(partitions + 1) {
  find_distinct(*this);
  if (partitions > 1) sort_by_partition(*this, shape, partitions);
  starts.back() = distinct.size();
}

}  // namespace plait::ps
