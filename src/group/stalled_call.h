#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/pending_operations.h"
#include "cluster/groups/channel.h"
#include "collective/algorithms.h"
#include "group/group_services.h"
#include "plait/engine.h"

namespace plait {

// A snapshot of a call that waits for other members, from which warnings and errors are written. It
// is a plain value. Nothing in this file has shared state, but every function that takes a Channel
// needs the event loop's lock. Each `Rank` here is a rank within the group, not within the job.
struct StalledCall {
  std::string subject;        // Such as "collective #41".
  std::string call;           // Such as "barrier()".
  std::vector<Rank> waiting;  // The members that are in the call. Sorted.
  std::vector<Rank> missing;  // The members that they wait for. Sorted.
  std::string detail = {};
  std::string call_site = {};  // Of this member. May be empty.

  // For the collective that runs in `context`. If it is `numbered` (members pair their calls by
  // order, not by key), the detail gives the last call of the first few missing members.
  static StalledCall in_context(const Channel& channel, const CollectiveContext& context,
                                const Call& call, std::string subject, bool numbered);

  // The PeerError that blames the members that are `gone`.
  Failure peer_lost_failure(const Channel& channel, std::span<const Rank> gone) const;
  // For the registry of pending operations. Only the first of the waiting members prints the
  // warning.
  WaitReport report(const Channel& channel) const;
};

// The report of a call that cannot start before some of this rank's instructions (tasks in the
// engine) have ended.
WaitReport awaiting_instructions(const Engine& engine, const Channel& channel,
                                 const Request& request);

// The members that hold up the collective that runs in `context`. Only for the thread that runs
// that collective.
std::vector<Rank> missing_members(const CollectiveContext& context);
// Whether that collective, which cannot go on now, needs a member that is gone (has died or left).
bool peer_lost(const Channel& channel, const CollectiveContext& context);

}  // namespace plait
