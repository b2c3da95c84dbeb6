#pragma once

#include "collective/algorithms.h"

namespace plait {

// all_gather and all_to_all by reading the peers' memory through the kernel, which copies each byte
// once where staging copies it twice. That pays when every member both sends and receives, and the
// parts stay in the cache. Two steps.
//
// The first such call is also the probe: if the system refuses any read, all members fall back to
// staging, for that call and for good.
class PeerReads {
 public:
  // Before the first step. If this member's parts are of a fitting size, it says where they lie.
  PeerReads(Workbench& bench, const Call& call);
  PeerReads(const PeerReads&) = delete;
  PeerReads& operator=(const PeerReads&) = delete;
  // If the call is cut short, tells the peers that what they read may be wrong.
  ~PeerReads();

  bool offered() const { return offered_; }
  // After the first step: how many members have offered their parts, and so have staged nothing.
  int offers() const;
  // No peer reads, or will.
  void end() { offered_ = false; }

  // Needs an offer from all. Returns false, on all members, if any could not read.
  Routine<bool> read_all();

 private:
  bool fits(uint64_t largest_count) const;

  Workbench& bench_;
  const Call& call_;
  const size_t box_bytes_;
  bool offered_;
};

}  // namespace plait
