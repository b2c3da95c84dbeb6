#include "engine/hazards.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

namespace plait::detail {
namespace {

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

// Before a push_back.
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

// The regions that overlap `range`, as they are.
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

void Hazards::add(Node& call, const Claim& claim) {
  if (claim.holds_up_calls) {
    add(call, claim.reads, claim.writes);
  } else {
    if (entries() >= sweep_at_) sweep();
    for (const MemoryRange range : claim.reads.view()) add_loose(call, range, false, false);
    for (const MemoryRange range : claim.writes.view()) add_loose(call, range, true, false);
  }
  for (const MemoryRange range : claim.strided_reads.view()) add_loose(call, range, false, true);
  for (const MemoryRange range : claim.strided_writes.view()) add_loose(call, range, true, true);
}

void Hazards::add_reader(Node& node, MemoryRange range) {
  if (range.begin >= range.end) return;
  if (!loose_.empty() && !node.is_call()) {
    loose_.filter(range,
                  [&](const LooseAccess& access) { return follow_loose(node, access, false); });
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
    if (reader.unfinished()) add_dependant(*reader.node, node, false);
    return reader.unfinished();
  };
  if (!overlapping_readers_.empty()) overlapping_readers_.cut(range, follow_reader);
  if (!loose_.empty() && !node.is_call()) {
    loose_.cut(range, [&](const LooseAccess& access) { return follow_loose(node, access, true); });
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
  if (count <= kFew) return;
  // Joins the regions. If one of them was spoiled, `node` is skipped and so spoils them all.
  const auto first = regions_.find(range.begin);
  first->second.end = range.end;
  regions_.erase(std::next(first), std::next(last));
}

void Hazards::add_loose(Node& call, MemoryRange range, bool writes, bool strided) {
  if (range.begin >= range.end) return;
  const auto counts = [&](const Access& earlier) {
    return earlier.unfinished() && !(strided && earlier.node->is_call());
  };
  const auto follow_reader = [&](const Access& reader) {
    if (counts(reader)) add_dependant(*reader.node, call, false);
    return reader.unfinished();
  };
  for (const auto& [begin, region] : overlapping(regions_, range)) {
    if (!region.writer.unfinished() || counts(region.writer)) follow_writer(call, region);
    if (writes) std::ranges::for_each(region.readers, follow_reader);
  }
  if (writes) overlapping_readers_.filter(range, follow_reader);
  loose_.add(range, {{&call, call.serial}, writes},
             [&](const LooseAccess& earlier) { return matters(earlier); });
}

bool Hazards::is_clear(const Claim& claim) const {
  return is_clear(claim.reads, false, false) && is_clear(claim.writes, true, false) &&
         is_clear(claim.strided_reads, false, true) && is_clear(claim.strided_writes, true, true);
}

bool Hazards::is_clear(const MemoryRanges& ranges, bool writes, bool strided) const {
  const auto counts = [&](const Access& earlier) {
    return earlier.unfinished() && !(strided && earlier.node->is_call());
  };
  for (const MemoryRange range : ranges.view()) {
    if (range.begin >= range.end) continue;
    for (const auto& [begin, region] : overlapping(regions_, range)) {
      if (region.spoiled || has_failed(region.writer) || counts(region.writer)) return false;
      if (writes && std::ranges::any_of(region.readers, counts)) return false;
    }
    if (writes && overlapping_readers_.any_of(range, counts)) return false;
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
  for (auto& [begin, region] : regions_) region.spoiled = false;
}

bool Hazards::has_failed(const Access& access) const {
  return !failed_.empty() && failed_.contains(access.serial);
}

bool Hazards::is_failed_call(const Access& access) const {
  if (failed_calls_.empty()) return false;
  const auto call = failed_calls_.find(access.serial);
  return call != failed_calls_.end() && !*call->second;
}

bool Hazards::matters(const LooseAccess& access) const {
  return access.unfinished() || (access.writes && (has_failed(access) || is_failed_call(access)));
}

// Whether a reader of `range` is cheap to record in regions. `first` is its first_region().
bool Hazards::fits_regions(Regions::const_iterator first, MemoryRange range) const {
  size_t count = 0;
  for (auto entry = first; entry != regions_.end() && entry->first < range.end; ++entry) {
    const Region& region = entry->second;
    const bool splits = entry->first < range.begin || region.end > range.end;
    if (++count > kFew || (splits && region.readers.size() > kFew)) return false;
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

// Returns the upper part.
Hazards::Regions::iterator Hazards::split(Regions::iterator region, uintptr_t at) {
  std::erase_if(region->second.readers, [](const Access& reader) { return !reader.unfinished(); });
  const auto upper = insert(std::next(region), at, region->second);
  region->second.end = at;
  return upper;
}

void Hazards::follow_writer(Node& node, const Region& region) const {
  if (region.writer.unfinished()) {
    add_dependant(*region.writer.node, node, true);
  } else if (region.spoiled || has_failed(region.writer) ||
             (is_failed_call(region.writer) && !node.is_call())) {
    node.skip = true;
  }
}

// Returns whether `access` still matters.
bool Hazards::follow_loose(Node& node, const LooseAccess& access, bool writes) const {
  if (!matters(access)) return false;
  if (!access.unfinished()) {
    node.skip = true;
  } else if (writes || access.writes) {
    add_dependant(*access.node, node, access.writes);
  }
  return true;
}

void Hazards::sweep() {
  std::erase_if(failed_calls_, [](const auto& call) { return call.second->load(); });
  overlapping_readers_.filter_all(
      [](MemoryRange, const Access& reader) { return reader.unfinished(); });
  loose_.filter_all([&](MemoryRange range, const LooseAccess& access) {
    if (!access.writes || !has_failed(access)) return matters(access);
    for_each_region(first_region(regions_, range.begin), range,
                    [](Region& region) { region.spoiled = true; });
    return false;
  });
  for (auto entry = regions_.begin(); entry != regions_.end();) {
    Region& region = entry->second;
    region.spoiled |= has_failed(region.writer);
    if (region.spoiled || region.writer.unfinished() || is_failed_call(region.writer) ||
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
