#pragma once

#include <vector>

#include "base/coroutine.h"
#include "collective/call.h"
#include "collective/local/workspace.h"
#include "collective/tuning.h"
#include "plait/pool.h"

// The entry points of the collective algorithms. Each is a coroutine that never blocks: whoever
// polls it does the waiting. Each first checks that all members have made the same call, and
// returns false, with no output touched, if they disagree: hence "attempt". True means that the
// call is complete on this member.

namespace plait {

class Hierarchy;

// What the algorithms work with on one member, for one call at a time. It has no lock: it belongs
// to whoever runs that call. That is a thread that holds the event loop's lock, or a blocking
// caller that has reserved the engine stream on which the group's calls run in turn
// (Stream::try_enter()).
struct CollectiveContext {
  Workspace workspace;  // Shared memory, with the members of this host.
  Pool& pool;
  const Tuning& tuning;
  Hierarchy* hierarchy = nullptr;  // Null if the whole group is on one host.
  bool may_read_peers = true;      // See PeerReads. Equal on all members.
  // The reduce kernel's arguments, one for each member of this host. They are kept here so that a
  // small call need not allocate them.
  std::vector<const void*> inputs = std::vector<const void*>(workspace.size());
  std::vector<void*> outputs = std::vector<void*>(workspace.size());
  std::vector<double> factors = std::vector<double>(workspace.size());
};

// Runs the algorithm for `call` among all members of the group, and borrows `call` until it ends.
// `sequence` goes into the Fingerprint that the members compare, so it must be equal on all
// members.
Coroutine<bool> attempt(CollectiveContext& context, const Call& call, uint32_t sequence);

// Likewise, among the members of this host only. A disagreement takes exactly one
// Workspace::step().
Coroutine<bool> attempt_on_host(CollectiveContext& context, const Call& call, uint32_t sequence);

// For attempt_on_host(), after Workspace::begin(): all_reduce, reduce and reduce_scatter.
Coroutine<bool> run_reduction(CollectiveContext& context, const Call& call);

// Likewise: the collectives that only move data.
Coroutine<bool> run_movement(CollectiveContext& context, const Call& call);

}  // namespace plait
