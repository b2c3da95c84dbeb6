#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/pages.h"
#include "ps/table_spec.h"

namespace plait::ps {

// The header that precedes a row's floats, in memory and in checkpoint files.
struct Row {
  Key key;
  // Twice the training step of the row's last use, plus one if that use changed the weights. It
  // wraps around.
  uint32_t stamp;
  uint32_t count : 30;  // How many pulls with `create` have asked for the key, up to kMaxCount.
  uint32_t saved : 1;   // The last checkpoint holds this key.
  uint32_t clean : 1;   // The row has not changed since that checkpoint.

  float* values() { return reinterpret_cast<float*>(this + 1); }
};
static_assert(sizeof(Row) == 16);

// A hash map from keys to rows of one size. Rows are numbered from 0, and lie without gaps in
// blocks that never move. The index is cut into segments, which grow one at a time and without
// reading a row, so no insert pauses for long.
//
// There is no lock. Many threads may find and visit at once, provided that none inserts or erases.
class RowMap {
 public:
  // The index's memory for a key: a slot of 8 bytes, in a segment that is half full. Segments are
  // emptier only at their minimum size, or between erase() and shrink().
  static constexpr size_t kIndexBytes = 16;
  static constexpr size_t kMaxRows = UINT32_MAX - 1;
  // The likely number of a key's row. It is checked before use, so any value is safe.
  using Hint = uint32_t;
  static constexpr Hint kNoHint = UINT32_MAX;

  // Each row has `floats` floats after its header. `first_key` is for a dense table, which needs no
  // index: its keys must be inserted in order from `first_key` on, and never erased.
  explicit RowMap(size_t floats, std::optional<Key> first_key = std::nullopt);

  size_t size() const { return size_; }
  size_t stride_bytes() const { return stride_bytes_; }
  Row& at(size_t number) const {
    const size_t within = number & ((size_t{1} << block_shift_) - 1);
    return *reinterpret_cast<Row*>(blocks_[number >> block_shift_].data() + within * stride_bytes_);
  }

  // Null if the key is absent. Pointers and references to rows are valid until the next erase().
  Row* find(Key key) const;
  // `key` must be new. The row's floats are undefined.
  Row& insert(Key key);
  Row& find_or_insert(Key key) {
    Row* const row = find(key);
    return row != nullptr ? *row : insert(key);
  }
  // Does nothing if the key is absent. The last row moves into the gap, and so changes its number.
  void erase(Key key);
  // Gives back the memory of erased rows.
  void shrink();
  // Starts to load what find() or insert() will read first.
  void prefetch(Key key) const { prefetch_slot(hash_key(key)); }

  // `hints` has an element for each key. Replaces those that are kNoHint by a lookup in the index.
  // It reads no row, so a hint may be wrong.
  void fill_hints(std::span<const Key> keys, Hint* hints) const;

  // Calls `body(i, row or null)` for each key, having prefetched the row's first `warm_bytes`. A
  // wrong hint costs only time.
  template <typename Body>
  void visit(std::span<const Key> keys, const Hint* hints, size_t warm_bytes, Body&& body) const {
    constexpr size_t kAhead = 64;                     // Rows between a prefetch and its use.
    warm_bytes = std::min<size_t>(warm_bytes, 1024);  // The hardware prefetches the rest.
    for (size_t lead = 0; lead < keys.size() + kAhead; ++lead) {
      if (lead < keys.size() && hints[lead] < size_) prefetch_row(&at(hints[lead]), warm_bytes);
      if (lead < kAhead) continue;
      const size_t i = lead - kAhead;
      Row* const row = hints[i] < size_ ? &at(hints[i]) : nullptr;
      body(i, row != nullptr && row->key == keys[i] ? row : find(keys[i]));
    }
  }

 private:
  struct Slot {
    uint32_t tag;  // The upper half of the key's hash. It determines the slot's home.
    uint32_t row;  // The row's number plus one, or 0 in a free slot.
  };
  // A hash table with linear probing. A slot's "home" is where the probe for its tag starts.
  struct Segment {
    Pages pages;
    size_t capacity = 0;
    size_t size = 0;

    Slot* slots() const { return reinterpret_cast<Slot*>(pages.data()); }
    size_t home(uint32_t tag) const { return tag * capacity >> 32; }
    size_t next(size_t slot) const { return slot + 1 == capacity ? 0 : slot + 1; }
    void place(Slot slot) const;
    void resize(size_t slot_count);
  };
  static constexpr size_t kSegments = 16;

  // The first slot with this hash's tag for which `fits(row number)` holds, or null.
  template <typename Fits>
  Slot* probe(uint64_t hash, Fits fits) const {
    const Segment& segment = segments_[hash % kSegments];
    if (segment.size == 0) return nullptr;
    const auto tag = static_cast<uint32_t>(hash >> 32);
    for (size_t i = segment.home(tag);; i = segment.next(i)) {
      Slot& slot = segment.slots()[i];
      if (slot.row == 0) return nullptr;
      if (slot.tag == tag && fits(slot.row - 1)) return &slot;
    }
  }
  Slot* slot_of(Key key, uint64_t hash) const {
    return probe(hash, [&](size_t number) { return at(number).key == key; });
  }
  // The row number of a key in a dense table. It is size() or more if the key is out of range.
  size_t dense_number(Key key) const {
    return std::min(static_cast<size_t>(key) - static_cast<size_t>(*first_key_), kMaxRows);
  }

  [[gnu::always_inline]] void prefetch_slot(uint64_t hash) const {
    const Segment& segment = segments_[hash % kSegments];
    __builtin_prefetch(segment.slots() + segment.home(hash >> 32));
  }
  [[gnu::always_inline]] static void prefetch_row(const Row* row, size_t size_bytes) {
    const char* const start = reinterpret_cast<const char*>(row);
    for (const char* line = start - address_of(start) % kCacheLineBytes; line < start + size_bytes;
         line += kCacheLineBytes) {
      __builtin_prefetch(line, 0, 2);  // Into the L2 cache, which allows more misses in flight.
    }
  }

  size_t stride_bytes_;
  size_t block_shift_;
  std::optional<Key> first_key_;
  size_t size_ = 0;
  std::vector<Pages> blocks_;
  std::array<Segment, kSegments> segments_;
};

}  // namespace plait::ps
