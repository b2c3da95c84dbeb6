#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/node.h"
#include "engine/range_index.h"
#include "plait/instruction.h"

namespace plait::detail {

// Remembers who last wrote and read each byte, to find what a new instruction must wait for.
// An instruction that ends well costs nothing here: stale entries are swept out now and then.
// Memory is in proportion to the number of accesses, however they overlap.
class Hazards {
 public:
  // Makes `node` a dependant of the unfinished instructions that it conflicts with, and sets its
  // `skip` if it uses the result of one that failed.
  void add(Node& node, const MemoryRanges& reads, const MemoryRanges& writes);
  void add(Node& call, const Claim& claim);
  // Whether add() would neither make the call wait nor skip it.
  bool is_clear(const Claim& claim) const;

  // What `node` writes is spoiled, until forget_failures().
  void note_failure(const Node& node);
  void forget_failures();

 private:
  struct Access {
    Node* node = nullptr;
    uint64_t serial = 0;

    bool unfinished() const { return node != nullptr && node->serial == serial; }
  };
  // By a call that no other call waits for.
  struct LooseAccess : Access {
    bool writes = false;
  };
  // Bytes with the same history.
  struct Region {
    uintptr_t end = 0;
    Access writer;
    std::vector<Access> readers;  // Since `writer`. More may be in `overlapping_readers_`.
    bool spoiled = false;
  };
  using Regions = std::map<uintptr_t, Region>;  // Disjoint, by first address.

  static constexpr size_t kMinSweep = 256;
  // How many regions one access may be recorded in, and how many readers it may copy by a split.
  static constexpr size_t kFew = 8;

  size_t entries() const { return regions_.size() + overlapping_readers_.size() + loose_.size(); }
  template <typename Visit>
  Regions::iterator for_each_region(Regions::iterator first, MemoryRange range, Visit visit);
  bool fits_regions(Regions::const_iterator first, MemoryRange range) const;
  Regions::iterator insert(Regions::iterator before, uintptr_t begin, const Region& region);
  Regions::iterator split(Regions::iterator region, uintptr_t at);
  void add_reader(Node& node, MemoryRange range);
  void add_writer(Node& node, MemoryRange range);
  void add_loose(Node& call, MemoryRange range, bool writes, bool strided);
  void follow_writer(Node& node, const Region& region) const;
  bool follow_loose(Node& node, const LooseAccess& access, bool writes) const;
  bool is_clear(const MemoryRanges& ranges, bool writes, bool strided) const;
  bool has_failed(const Access& access) const;
  bool is_failed_call(const Access& access) const;
  bool matters(const LooseAccess& access) const;
  void sweep();

  Regions regions_;
  std::vector<Regions::node_type> spare_;
  RangeIndex<Access> overlapping_readers_;  // Those that would be costly to keep in regions.
  RangeIndex<LooseAccess> loose_;
  std::unordered_set<uint64_t> failed_;  // Serials, until sweep() marks their regions as spoiled.
  std::unordered_map<uint64_t, Reported> failed_calls_;  // By serial.
  size_t sweep_at_ = kMinSweep;
};

}  // namespace plait::detail
