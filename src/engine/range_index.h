#pragma once

#include <bit>
#include <cstdint>
#include <iterator>
#include <map>
#include <utility>

#include "plait/instruction.h"

namespace plait::detail {

// A multimap from address ranges, which may overlap, to values. It finds the entries that overlap a
// given range. Each value takes one entry, whatever it overlaps. It has no lock: its holder guards
// it.
//
// Entries are sorted by the bit width of their length, and then by their first address. Within one
// width, those that overlap a range begin less than 2^width bytes before it. No range may be empty.
template <typename Value>
class RangeIndex {
 public:
  bool empty() const { return entries_.empty(); }
  size_t size() const { return entries_.size(); }

  void add(MemoryRange range, const Value& value) {
    entries_.emplace(position_of(range), Entry{range, value});
  }

  // Like add(), but it may replace an entry of the same Position for which `keep(value)` is false.
  // Programs use the same arrays again and again, so this seldom allocates.
  template <typename Keep>
  void add(MemoryRange range, const Value& value, Keep keep) {
    const auto entry = entries_.lower_bound(position_of(range));
    if (entry != entries_.end() && entry->first == position_of(range) &&
        !keep(entry->second.value)) {
      entry->second = {range, value};
    } else {
      entries_.emplace_hint(entry, position_of(range), Entry{range, value});
    }
  }

  // Whether `test(value)` holds for an entry that overlaps `range`.
  template <typename Test>
  bool any_of(MemoryRange range, Test test) const {
    auto entry = next_overlap(entries_, entries_.begin(), range);
    while (entry != entries_.end() && !test(entry->second.value)) {
      entry = next_overlap(entries_, std::next(entry), range);
    }
    return entry != entries_.end();
  }

  // Calls `keep(value)` for each entry that overlaps `range`, and drops it if that is false.
  template <typename Keep>
  void filter(MemoryRange range, Keep keep) {
    erase_overlaps_if(range, [&](const Entry& entry) { return !keep(entry.value); });
  }

  // Like filter(), but an entry that is kept loses its bytes within `range`.
  template <typename Keep>
  void cut(MemoryRange range, Keep keep) {
    erase_overlaps_if(range, [&](const Entry& entry) {
      if (!keep(entry.value)) return true;
      MemoryRange below = entry.range;
      MemoryRange above = entry.range;
      below.end = range.begin;
      above.begin = range.end;
      if (below.begin < below.end) add(below, entry.value);
      if (above.begin < above.end) add(above, entry.value);
      return true;
    });
  }

  // Calls `keep(range, value)` for every entry, and drops it if that is false.
  template <typename Keep>
  void filter_all(Keep keep) {
    std::erase_if(entries_,
                  [&](const auto& entry) { return !keep(entry.second.range, entry.second.value); });
  }

 private:
  using Position = std::pair<int, uintptr_t>;  // The length's bit width, and the first address.
  struct Entry {
    MemoryRange range;
    Value value;
  };

  static Position position_of(MemoryRange range) {
    return {static_cast<int>(std::bit_width(range.end - range.begin)), range.begin};
  }

  // The first entry from `entry` on that overlaps `range`.
  template <typename Entries, typename Iterator>
  static Iterator next_overlap(Entries& entries, Iterator entry, MemoryRange range) {
    while (entry != entries.end()) {
      const auto [width, begin] = entry->first;
      const uintptr_t longest = UINTPTR_MAX >> (8 * sizeof(uintptr_t) - width);
      if (begin >= range.end) {
        entry = entries.lower_bound({width + 1, 0});
      } else if (entry->second.range.end > range.begin) {
        break;
      } else if (range.begin - begin > longest) {
        entry = entries.lower_bound({width, range.begin - longest});
      } else {
        ++entry;
      }
    }
    return entry;
  }

  // `erase` may add entries that do not overlap `range`.
  template <typename Erase>
  void erase_overlaps_if(MemoryRange range, Erase erase) {
    auto entry = next_overlap(entries_, entries_.begin(), range);
    while (entry != entries_.end()) {
      entry = erase(entry->second) ? entries_.erase(entry) : std::next(entry);
      entry = next_overlap(entries_, entry, range);
    }
  }

  std::multimap<Position, Entry> entries_;
};

}  // namespace plait::detail
