// Tracks which instructions last wrote and read each range of memory, and adds a graph edge for
// each conflict with a new instruction. Callers hold the scheduler's lock, which guards all of it.
//
// A "call" is a call on a group, such as a collective. A "weak" access is one by a call that other
// calls do not wait for. "Poisoned" bytes were written by an instruction that failed or was
// skipped. A "region" is a run of bytes with the same last writer and the same readers.

#include "engine/hazards.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

namespace plait::detail {
namespace {

// Adds the edge from `earlier` to `later`, unless it is there already.
void add_dependant(Node& earlier, Node& later, bool uses_result) {
  if (&earlier == &later) return;
  if (earlier.is_call() && !earlier.skip && *earlier.reported) uses_result = false;
  Dependant& last =
      earlier.more_dependants.empty() ? earlier.first_dependant : earlier.more_dependants.back();
  if (last.node == &later) {
    last.uses_result |= uses_result;
    return;
  }
  if (last.node == nullptr) {
    last = {&later, uses_result};
  } else {
    earlier.more_dependants.push_back({&later, uses_result});
  }
  ++later.blockers;
}

// Drops the stale accesses if the next push_back() would reallocate.
template <typename Access, typename Stale>
void prune_if_full(std::vector<Access>& accesses, Stale stale) {
  if (accesses.size() < accesses.capacity()) return;
  std::erase_if(accesses, stale);
  accesses.reserve(2 * accesses.size());  // Keeps the pruning rare.
}

// The first region that ends after `address`.
template <typename Regions>
auto first_region(Regions& regions, uintptr_t address) {
  const auto region = regions.lower_bound(address);
  if (region == regions.begin() || (region != regions.end() && region->first == address)) {
    return region;
  }
  const auto before = std::prev(region);
  return before->second.end > address ? before : region;
}

// The regions that overlap `range`, without splitting any.
template <typename Regions>
auto overlapping(const Regions& regions, MemoryRange range) {
  return std::ranges::subrange(first_region(regions, range.begin), regions.lower_bound(range.end));
}

}  // namespace

void Hazards::add(Node& node, const MemoryRanges& reads, const MemoryRanges& writes) {
  if (entries() >= sweep_at_) sweep();
  for (const MemoryRange range : reads.view()) add_reader(node, range);
  for (const MemoryRange range : writes.view()) add_writer(node, range);
}

void Hazards::add(Node& call, const CallAccesses& accesses) {
  if (accesses.holds_up_calls) {
    add(call, accesses.reads, accesses.writes);
  } else {
    if (entries() >= sweep_at_) sweep();
    for (const MemoryRange range : accesses.reads.view())
      add_weak(call, range, /*writes=*/false, /*strided=*/false);
    for (const MemoryRange range : accesses.writes.view())
      add_weak(call, range, /*writes=*/true, /*strided=*/false);
  }
  for (const MemoryRange range : accesses.strided_reads.view())
    add_weak(call, range, /*writes=*/false, /*strided=*/true);
  for (const MemoryRange range : accesses.strided_writes.view())
    add_weak(call, range, /*writes=*/true, /*strided=*/true);
}

void Hazards::add_reader(Node& node, MemoryRange range) {
  if (range.begin >= range.end) return;
  if (!weak_accesses_.empty() && !node.is_call()) {
    weak_accesses_.filter(range, [&](const WeakAccess& access) {
      return follow_weak(node, access, /*writes=*/false);
    });
  }
  const auto first = first_region(regions_, range.begin);
  if (!fits_regions(first, range)) {
    for (const auto& [begin, region] : overlapping(regions_, range)) follow_writer(node, region);
    return overlapping_readers_.add(range, {&node, node.serial});
  }
  for_each_region(first, range, [&](Region& region) {
    follow_writer(node, region);
    prune_if_full(region.readers, [](const Access& reader) { return !reader.unfinished(); });
    region.readers.push_back({&node, node.serial});
  });
}

void Hazards::add_writer(Node& node, MemoryRange range) {
  if (range.begin >= range.end) return;
  const auto follow_reader = [&](const Access& reader) {
    if (reader.unfinished()) add_dependant(*reader.node, node, /*uses_result=*/false);
    return reader.unfinished();
  };
  if (!overlapping_readers_.empty()) overlapping_readers_.cut(range, follow_reader);
  if (!weak_accesses_.empty() && !node.is_call()) {
    weak_accesses_.cut(range, [&](const WeakAccess& access) {
      return follow_weak(node, access, /*writes=*/true);
    });
  }
  size_t count = 0;
  const auto last =
      for_each_region(first_region(regions_, range.begin), range, [&](Region& region) {
        follow_writer(node, region);
        for (const Access& reader : region.readers) follow_reader(reader);
        region.readers.clear();
        region.writer = {&node, node.serial};
        ++count;
      });
  if (count <= kMaxFanOut) return;
  // Merge the regions into one. If one of them was poisoned, `node` is skipped and so poisons them
  // all.
  const auto first = regions_.find(range.begin);
  first->second.end = range.end;
  regions_.erase(std::next(first), std::next(last));
}

void Hazards::add_weak(Node& call, MemoryRange range, bool writes, bool strided) {
  if (range.begin >= range.end) return;
  const auto follow_reader = [&](const Access& reader) {
    if (reader.delays_call(strided)) add_dependant(*reader.node, call, /*uses_result=*/false);
    return reader.unfinished();
  };
  for (const auto& [begin, region] : overlapping(regions_, range)) {
    if (!region.writer.unfinished() || region.writer.delays_call(strided))
      follow_writer(call, region);
    if (writes) std::ranges::for_each(region.readers, follow_reader);
  }
  if (writes) overlapping_readers_.filter(range, follow_reader);
  weak_accesses_.add(range, {{&call, call.serial}, writes},
                     [&](const WeakAccess& earlier) { return is_live(earlier); });
}

bool Hazards::is_clear(const CallAccesses& accesses) const {
  return is_clear(accesses.reads, /*writes=*/false, /*strided=*/false) &&
         is_clear(accesses.writes, /*writes=*/true, /*strided=*/false) &&
         is_clear(accesses.strided_reads, /*writes=*/false, /*strided=*/true) &&
         is_clear(accesses.strided_writes, /*writes=*/true, /*strided=*/true);
}

bool Hazards::is_clear(const MemoryRanges& ranges, bool writes, bool strided) const {
  const auto delays = [&](const Access& earlier) { return earlier.delays_call(strided); };
  for (const MemoryRange range : ranges.view()) {
    if (range.begin >= range.end) continue;
    for (const auto& [begin, region] : overlapping(regions_, range)) {
      if (region.poisoned || has_failed(region.writer) || delays(region.writer)) return false;
      if (writes && std::ranges::any_of(region.readers, delays)) return false;
    }
    if (writes && overlapping_readers_.any_of(range, delays)) return false;
  }
  return true;
}

void Hazards::note_failure(const Node& node) {
  if (failed_.size() + failed_calls_.size() >= sweep_at_) sweep();
  if (node.is_call() && !node.skip) {
    failed_calls_.emplace(node.serial, node.reported);
  } else {
    failed_.insert(node.serial);
  }
}

void Hazards::forget_failures() {
  failed_.clear();
  failed_calls_.clear();
  for (auto& [begin, region] : regions_) region.poisoned = false;
}

bool Hazards::has_failed(const Access& access) const {
  return !failed_.empty() && failed_.contains(access.serial);
}

// Whether the access is by a call that failed, and whose error the program has not yet seen.
bool Hazards::is_failed_call(const Access& access) const {
  if (failed_calls_.empty()) return false;
  const auto call = failed_calls_.find(access.serial);
  return call != failed_calls_.end() && !*call->second;
}

// Whether the access can still delay or skip a later instruction.
bool Hazards::is_live(const WeakAccess& access) const {
  return access.unfinished() || (access.writes && (has_failed(access) || is_failed_call(access)));
}

// Whether a reader of `range` is cheap to record in regions. `first` is its first_region().
bool Hazards::fits_regions(Regions::const_iterator first, MemoryRange range) const {
  size_t count = 0;
  for (auto entry = first; entry != regions_.end() && entry->first < range.end; ++entry) {
    const Region& region = entry->second;
    const bool splits = entry->first < range.begin || region.end > range.end;
    if (++count > kMaxFanOut || (splits && region.readers.size() > kMaxFanOut)) return false;
    if (region.end >= range.end) break;
  }
  return true;
}

// Cuts and adds regions until some of them cover exactly `range`, visits those, and returns the
// last. The range is not empty, and `first` is its first_region().
template <typename Visit>
Hazards::Regions::iterator Hazards::for_each_region(Regions::iterator first, MemoryRange range,
                                                    Visit visit) {
  auto region = first;
  if (region != regions_.end() && region->first < range.begin) region = split(region, range.begin);
  for (uintptr_t at = range.begin;; ++region) {
    if (region == regions_.end() || region->first > at) {
      Region gap;
      gap.end = region == regions_.end() ? range.end : std::min(range.end, region->first);
      region = insert(region, at, gap);
    } else if (region->second.end > range.end) {
      split(region, range.end);
    }
    visit(region->second);
    at = region->second.end;
    if (at == range.end) return region;
  }
}

Hazards::Regions::iterator Hazards::insert(Regions::iterator before, uintptr_t begin,
                                           const Region& region) {
  if (spare_.empty()) return regions_.emplace_hint(before, begin, region);
  Regions::node_type entry = std::move(spare_.back());
  spare_.pop_back();
  entry.key() = begin;
  entry.mapped() = region;
  return regions_.insert(before, std::move(entry));
}

// Splits a region at the address `at`, and returns the upper part.
Hazards::Regions::iterator Hazards::split(Regions::iterator region, uintptr_t at) {
  std::erase_if(region->second.readers, [](const Access& reader) { return !reader.unfinished(); });
  const auto upper = insert(std::next(region), at, region->second);
  region->second.end = at;
  return upper;
}

// Makes `node` wait for the region's writer, or skips `node` if that writer failed.
void Hazards::follow_writer(Node& node, const Region& region) const {
  if (region.writer.unfinished()) {
    add_dependant(*region.writer.node, node, /*uses_result=*/true);
  } else if (region.poisoned || has_failed(region.writer) ||
             (is_failed_call(region.writer) && !node.is_call())) {
    node.skip = true;
  }
}

// Makes `node` wait for a weak access that it conflicts with, or skips `node` if that access was a
// write that failed. `writes` is whether `node` writes. Returns whether `access` is still live.
bool Hazards::follow_weak(Node& node, const WeakAccess& access, bool writes) const {
  if (!is_live(access)) return false;
  if (!access.unfinished()) {
    node.skip = true;
  } else if (writes || access.writes) {
    add_dependant(*access.node, node, access.writes);
  }
  return true;
}

// Drops the entries of finished instructions, and turns recorded failures into poisoned regions.
void Hazards::sweep() {
  std::erase_if(failed_calls_, [](const auto& call) { return call.second->load(); });
  overlapping_readers_.filter_all(
      [](MemoryRange, const Access& reader) { return reader.unfinished(); });
  weak_accesses_.filter_all([&](MemoryRange range, const WeakAccess& access) {
    if (!access.writes || !has_failed(access)) return is_live(access);
    for_each_region(first_region(regions_, range.begin), range,
                    [](Region& region) { region.poisoned = true; });
    return false;
  });
  for (auto entry = regions_.begin(); entry != regions_.end();) {
    Region& region = entry->second;
    region.poisoned |= has_failed(region.writer);
    if (region.poisoned || region.writer.unfinished() || is_failed_call(region.writer) ||
        std::ranges::any_of(region.readers, &Access::unfinished)) {
      ++entry;
    } else {
      spare_.push_back(regions_.extract(entry++));
    }
  }
  failed_.clear();
  sweep_at_ = std::max(kMinSweep, 2 * (entries() + failed_calls_.size()));
}

}  // namespace plait::detail
