#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/pages.h"
#include "ps/spec.h"

namespace plait::ps {

// What precedes a row's floats.
struct Row {
  Key key;
  // Twice the step of its last use, plus one if that changed the weights. It wraps.
  uint32_t stamp;
  uint32_t count : 30;  // Of pulls that held the key.
  uint32_t saved : 1;   // The last checkpoint holds the key,
  uint32_t clean : 1;   // and these very bytes.

  float* values() { return reinterpret_cast<float*>(this + 1); }
};
static_assert(sizeof(Row) == 16);

// Rows of one size by key. They lie without gaps in blocks that never move. The index is cut into
// segments that grow one at a time, and without reading a row.
//
// Many threads may find and visit while none inserts or erases.
class RowMap {
 public:
  // The most that the index takes for a key: 8 bytes, in segments that are at least half full.
  static constexpr size_t kIndexBytes = 16;
  static constexpr size_t kMaxRows = UINT32_MAX - 1;
  // The number of a key's row, most likely. Any value is safe.
  using Guess = uint32_t;
  static constexpr Guess kUnknown = UINT32_MAX;

  // With `first_key` it needs no index: keys are inserted in order from there, and never erased.
  explicit RowMap(size_t floats, std::optional<Key> first_key = std::nullopt);

  size_t size() const { return size_; }
  size_t stride_bytes() const { return stride_bytes_; }
  Row& at(size_t number) const {
    const size_t within = number & ((size_t{1} << block_shift_) - 1);
    return *reinterpret_cast<Row*>(blocks_[number >> block_shift_].data() + within * stride_bytes_);
  }

  Row* find(Key key) const { return find(key, hash_key(key)); }
  // `key` must be new. The row's floats are undefined.
  Row& insert(Key key);
  // The last row takes its place.
  void erase(Key key);
  // Gives back the memory of erased rows.
  void shrink();
  // Starts to load what find() or insert() will read first.
  void prefetch(Key key) const { prefetch_slot(hash_key(key)); }

  // Fills in the places that are kUnknown, without reading a row.
  void guess(std::span<const Key> keys, Guess* places) const;

  // Calls `body(i, row or null)` for each key, having loaded the row's first `warm_bytes` early.
  // Wrong guesses cost only time.
  template <typename Body>
  void visit(std::span<const Key> keys, const Guess* places, size_t warm_bytes, Body&& body) const {
    constexpr size_t kAhead = 64;                     // Rows between a load and its use.
    warm_bytes = std::min<size_t>(warm_bytes, 1024);  // The processor goes on from there.
    for (size_t lead = 0; lead < keys.size() + kAhead; ++lead) {
      if (lead < keys.size() && places[lead] < size_) prefetch_row(&at(places[lead]), warm_bytes);
      if (lead < kAhead) continue;
      const size_t i = lead - kAhead;
      Row* const row = places[i] < size_ ? &at(places[i]) : nullptr;
      body(i, row != nullptr && row->key == keys[i] ? row : find(keys[i]));
    }
  }

 private:
  struct Slot {
    uint32_t tag;  // The hash's upper half, which also gives the slot's home.
    uint32_t row;  // Its number plus one; 0 is a free slot.
  };
  // Linear probing.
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

  // The first slot with this hash's tag whose row `fits`.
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
  // kMaxRows or more if it has none.
  size_t dense_number(Key key) const {
    return std::min(static_cast<size_t>(key) - static_cast<size_t>(*first_key_), kMaxRows);
  }
  Row* find(Key key, uint64_t hash) const;

  [[gnu::always_inline]] void prefetch_slot(uint64_t hash) const {
    const Segment& segment = segments_[hash % kSegments];
    __builtin_prefetch(segment.slots() + segment.home(hash >> 32));
  }
  [[gnu::always_inline]] static void prefetch_row(const Row* row, size_t size_bytes) {
    const char* const start = reinterpret_cast<const char*>(row);
    for (const char* line = start - address_of(start) % kCacheLineBytes; line < start + size_bytes;
         line += kCacheLineBytes) {
      __builtin_prefetch(line, 0, 2);  // To the second level, which has more loads under way.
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
