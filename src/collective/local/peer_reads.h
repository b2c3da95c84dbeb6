#pragma once

#include "collective/algorithms.h"

namespace plait {

// Runs an all_gather or all_to_all on one host by reading the peers' memory through the kernel
// (process_vm_readv). That copies each byte once, where staging it in the workspace copies it
// twice. It pays when every member both sends and receives, and the parts stay in the cache. It
// takes two steps (exchanges among all members; see Workspace).
//
// The system may forbid such reads. If any read fails, all members fall back to staging, for that
// call and for all later ones on this CollectiveContext.
//
// An object serves one call and lives in its coroutine, so one thread at a time uses it.
class PeerReads {
 public:
  // Precedes the first step, and borrows both arguments. If the parts that this member sends are of
  // a fitting size, it offers them: it writes their addresses into its send buffer.
  PeerReads(CollectiveContext& context, const Call& call);
  PeerReads(const PeerReads&) = delete;
  PeerReads& operator=(const PeerReads&) = delete;
  // If the call is cut short, tells the peers that what they read may be wrong.
  ~PeerReads();

  bool offered() const { return offered_; }
  // After the first step: how many members have offered their parts, and so have staged nothing.
  int offers() const;
  // Says that no peer reads this member's parts, or will.
  void end() { offered_ = false; }

  // Needs an offer from all members. Fills the output, and takes the second step. Returns false, on
  // all members, if any could not read.
  Coroutine<bool> read_all();

 private:
  bool is_possible() const;
  // Whether a member whose largest part has that many elements offers its parts.
  bool fits(uint64_t largest) const;

  CollectiveContext& context_;
  const Call& call_;
  const size_t buffer_bytes_;
  bool offered_;
};

}  // namespace plait
