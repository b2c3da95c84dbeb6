// Reads a store's rows as records for a new replica, and applies them there. It belongs to the
// Server's thread, so there is no lock.

#include "ps/server/fill.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace plait::ps {

void apply_records(Store& store, const Records& records) {
  Shard& shard = store.shard(records.table);
  const bool are_rows = records.kind == Records::Kind::rows;
  RowMap& map = are_rows ? shard.rows : shard.candidates;
  const size_t stride = records.kind == Records::Kind::absent ? sizeof(Key) : map.stride_bytes();
  const Bytes bytes = records.bytes.bytes();
  Reader::require(bytes.size() % stride == 0);
  const auto key_at = [&](size_t offset) { return Reader(bytes.subspan(offset)).get<Key>(); };
  for (size_t offset = 0; offset < bytes.size(); offset += stride) {
    if (const size_t ahead = offset + 8 * stride; ahead < bytes.size()) map.prefetch(key_at(ahead));
    const Key key = key_at(offset);
    if (records.kind != Records::Kind::candidates) shard.candidates.erase(key);
    if (!are_rows) shard.rows.erase(key);
    if (records.kind == Records::Kind::absent) continue;
    std::memcpy(&map.find_or_insert(key), &bytes[offset], stride);
  }
}

Fill::Fill(Store& store, const BufferPool& buffers) : store_(store), buffers_(buffers) {
  for (const auto& [table, shard] : store.shards) {
    tables_.push_back(table);
    shard->refused_keys.emplace();
  }
}

Fill::~Fill() {
  for (const auto& [table, shard] : store_.shards) shard->refused_keys.reset();
}

std::optional<Records> Fill::next(size_t max_bytes) {
  while (!tables_.empty()) {
    const Shard& shard = store_.shard(tables_.back());
    const RowMap& map = kind_ == Records::Kind::rows ? shard.rows : shard.candidates;
    left_ = std::min(left_, map.size());
    if (const size_t count = std::min(left_, divide_up(max_bytes, map.stride_bytes()))) {
      left_ -= count;
      const Buffer bytes = buffers_.take(count * map.stride_bytes());
      for (size_t i = 0; i < count; ++i) {
        std::memcpy(bytes.as<std::byte>() + i * map.stride_bytes(), &map.at(left_ + i),
                    map.stride_bytes());
      }
      return Records{tables_.back(), kind_, bytes};
    }
    left_ = SIZE_MAX;
    if (std::exchange(kind_, Records::Kind::rows) == Records::Kind::candidates) continue;
    kind_ = Records::Kind::candidates;
    tables_.pop_back();
  }
  return std::nullopt;
}

// The entry may have added a table, which lists its keys from now on.
std::vector<Records> Fill::take_refused() {
  std::vector<Records> all;
  for (const auto& [table, shard] : store_.shards) {
    const std::optional<std::vector<Key>> keys =
        std::exchange(shard->refused_keys, std::vector<Key>());
    if (!keys || keys->empty()) continue;
    Writer candidates;
    Writer absent;
    for (const Key key : *keys) {
      if (const Row* const candidate = shard->candidates.find(key)) {
        candidates.put(*candidate);
      } else if (shard->rows.find(key) == nullptr) {
        absent.put(key);
      }
    }
    all.push_back({table, Records::Kind::candidates, buffers_.copy(candidates.bytes())});
    all.push_back({table, Records::Kind::absent, buffers_.copy(absent.bytes())});
  }
  return all;
}

}  // namespace plait::ps
