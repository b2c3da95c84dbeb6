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

// Finds the data hazards of a new instruction: remembers which instructions last wrote and read
// each byte, and adds the edges from those that it must wait for. Callers hold the scheduler's
// lock, which guards it. A "call" is a call on a group, such as a collective; see call_accesses.h.
//
// Bytes are "poisoned" if their writer failed or was skipped; an instruction that touches them is
// skipped too. An instruction that succeeds costs nothing here when it ends: stale entries are
// swept out now and then. Memory is in proportion to the number of accesses, however they overlap.
class Hazards {
 public:
  // Makes `node` a dependant of the unfinished instructions that it conflicts with, and sets its
  // `skip` if it uses the result of one that failed.
  void add(Node& node, const MemoryRanges& reads, const MemoryRanges& writes);
  void add(Node& call, const CallAccesses& accesses);
  // Whether add() would neither make the call wait nor skip it.
  bool is_clear(const CallAccesses& accesses) const;

  // Poisons what `node` writes, until forget_failures().
  void note_failure(const Node& node);
  void forget_failures();

 private:
  // Nodes are reused, so `serial`, the instruction's number, tells whether `node` is still the
  // instruction that made the access.
  struct Access {
    Node* node = nullptr;
    uint64_t serial = 0;

    bool unfinished() const { return node != nullptr && node->serial == serial; }
    // Whether a later call waits for this access. If the later call's range is `strided`, it does
    // not wait for another call: the two may only interleave, and a needless wait between calls can
    // deadlock the ranks.
    bool delays_call(bool strided) const { return unfinished() && !(strided && node->is_call()); }
  };
  // An access for which instructions wait, but calls do not: any access by a send, a receive or a
  // keyed call, and a strided access by any call.
  struct WeakAccess : Access {
    bool writes = false;
  };
  // Adjacent bytes that have the same last writer and the same readers.
  struct Region {
    uintptr_t end = 0;
    Access writer;
    std::vector<Access> readers;  // Since `writer`. More may be in `overlapping_readers_`.
    bool poisoned = false;
  };
  using Regions = std::map<uintptr_t, Region>;  // Disjoint, by first address.

  static constexpr size_t kMinSweep = 256;
  // The most regions that one access is recorded in. Splitting a region copies its readers, so this
  // is also the most readers of a region that a new reader may split.
  static constexpr size_t kMaxFanOut = 8;

  size_t entries() const {
    return regions_.size() + overlapping_readers_.size() + weak_accesses_.size();
  }
  template <typename Visit>
  Regions::iterator for_each_region(Regions::iterator first, MemoryRange range, Visit visit);
  bool fits_regions(Regions::const_iterator first, MemoryRange range) const;
  Regions::iterator insert(Regions::iterator before, uintptr_t begin, const Region& region);
  Regions::iterator split(Regions::iterator region, uintptr_t at);
  void add_reader(Node& node, MemoryRange range);
  void add_writer(Node& node, MemoryRange range);
  void add_weak(Node& call, MemoryRange range, bool writes, bool strided);
  // These two make `node` wait for an earlier access, or skip it if that was a write that failed.
  // The second returns whether the access can still affect later instructions.
  void follow_writer(Node& node, const Region& region) const;
  bool follow_weak(Node& node, const WeakAccess& access, bool writes) const;
  bool is_clear(const MemoryRanges& ranges, bool writes, bool strided) const;
  bool has_failed(const Access& access) const;
  bool is_failed_call(const Access& access) const;
  bool is_live(const WeakAccess& access) const;
  void sweep();

  Regions regions_;
  std::vector<Regions::node_type> spare_;   // Map nodes for reuse.
  RangeIndex<Access> overlapping_readers_;  // Readers that would be costly to keep in regions.
  RangeIndex<WeakAccess> weak_accesses_;
  std::unordered_set<uint64_t> failed_;  // Serials, until sweep() poisons their regions.
  // By serial. The flag rises once the program has seen the call's error.
  std::unordered_map<uint64_t, ReportedFlag> failed_calls_;
  size_t sweep_at_ = kMinSweep;  // The number of entries at which to sweep next.
};

}  // namespace plait::detail
