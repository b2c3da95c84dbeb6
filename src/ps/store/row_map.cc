// The hash map in which a parameter server keeps a table's rows. There is no lock: lookups may run
// on many threads at once, but insert(), erase() and shrink() need exclusive access.

#include "ps/store/row_map.h"

#include <bit>
#include <cstring>

#include "base/text.h"

namespace plait::ps {
namespace {

// A block's number of rows is the largest power of two that fits in this size.
constexpr size_t kBlockBytes = 128 << 20;
constexpr size_t kMinSlots = 512;

}  // namespace

void RowMap::Segment::place(Slot slot) const {
  size_t i = home(slot.tag);
  while (slots()[i].row != 0) i = next(i);
  slots()[i] = slot;
}

void RowMap::Segment::resize(size_t slot_count) {
  slot_count = std::max(slot_count, kMinSlots);
  Segment resized{Pages(slot_count * sizeof(Slot), /*small_bytes=*/0), slot_count, size};
  for (const Slot slot : std::span(slots(), capacity)) {
    if (slot.row != 0) resized.place(slot);
  }
  *this = std::move(resized);
}

RowMap::RowMap(size_t floats, std::optional<Key> first_key)
    : stride_bytes_(round_up(sizeof(Row) + floats * sizeof(float), alignof(Row))),
      block_shift_(std::bit_width(kBlockBytes / stride_bytes_) - 1),
      first_key_(first_key) {}

Row* RowMap::find(Key key) const {
  if (first_key_) return dense_number(key) < size_ ? &at(dense_number(key)) : nullptr;
  const Slot* const slot = slot_of(key, hash_key(key));
  return slot != nullptr ? &at(slot->row - 1) : nullptr;
}

void RowMap::fill_hints(std::span<const Key> keys, Hint* hints) const {
  if (first_key_) {
    std::ranges::transform(keys, hints, [&](Key key) { return dense_number(key); });
    return;
  }
  constexpr size_t kAhead = 16;  // Keys between the prefetch of a slot and its use.
  std::array<uint64_t, kAhead> hashes{};
  for (size_t lead = 0; lead < keys.size() + kAhead; ++lead) {
    uint64_t& hash = hashes[lead % kAhead];
    if (lead >= kAhead && hints[lead - kAhead] == kNoHint) {
      const Slot* const slot = probe(hash, [](size_t) { return true; });
      hints[lead - kAhead] = slot != nullptr ? slot->row - 1 : kMaxRows;
    }
    if (lead < keys.size() && hints[lead] == kNoHint) prefetch_slot(hash = hash_key(keys[lead]));
  }
}

Row& RowMap::insert(Key key) {
  if (size_ == kMaxRows) {
    throw Error(str_format("a server holds at most {} rows of a table; add servers", kMaxRows));
  }
  if (size_ >> block_shift_ == blocks_.size()) {
    // The first block starts with small pages, so that a small table does not occupy a huge page.
    blocks_.emplace_back(stride_bytes_ << block_shift_, blocks_.empty() ? kHugePageBytes : 0);
  }
  if (!first_key_) {
    const uint64_t hash = hash_key(key);
    Segment& segment = segments_[hash % kSegments];
    if (4 * (segment.size + 1) > 3 * segment.capacity) segment.resize(2 * segment.size);
    segment.place({static_cast<uint32_t>(hash >> 32), static_cast<uint32_t>(size_ + 1)});
    ++segment.size;
  }
  return at(size_++) = Row{key, 0, 0, 0, 0};
}

void RowMap::erase(Key key) {
  const uint64_t hash = hash_key(key);
  const Slot* const found = slot_of(key, hash);
  if (found == nullptr) return;
  const uint32_t number = found->row - 1;

  // Backward-shift deletion: later slots move into the hole, unless their probe starts after it.
  Segment& segment = segments_[hash % kSegments];
  Slot* const slots = segment.slots();
  const auto distance = [&](size_t from, size_t to) {
    return to >= from ? to - from : to + segment.capacity - from;
  };
  size_t hole = found - slots;
  for (size_t i = segment.next(hole); slots[i].row != 0; i = segment.next(i)) {
    if (distance(segment.home(slots[i].tag), i) < distance(hole, i)) continue;
    slots[hole] = slots[i];
    hole = i;
  }
  slots[hole] = {};
  --segment.size;

  // Move the last row into the gap.
  if (number == --size_) return;
  const Row& last = at(size_);
  slot_of(last.key, hash_key(last.key))->row = number + 1;
  std::memcpy(&at(number), &last, stride_bytes_);
}

void RowMap::shrink() {
  blocks_.resize(divide_up(size_, size_t{1} << block_shift_));
  if (!blocks_.empty()) {
    blocks_.back().keep((size_ - ((blocks_.size() - 1) << block_shift_)) * stride_bytes_);
  }
  for (Segment& segment : segments_) {
    if (segment.capacity > std::max(2 * segment.size, kMinSlots)) segment.resize(2 * segment.size);
  }
}

}  // namespace plait::ps
