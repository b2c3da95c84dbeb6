#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/pending_operations.h"
#include "cluster/channel.h"
#include "collective/algorithms.h"
#include "plait/engine.h"

namespace plait {

// A call that waits for other members, and what to say about it.
struct Stall {
  std::string subject;        // Such as "collective #41".
  std::string call;           // Such as "barrier()".
  std::vector<Rank> waiting;  // Members.
  std::vector<Rank> missing;
  std::string detail = {};

  // The collective that runs on `bench`.
  static Stall on_bench(const Channel& channel, const Workbench& bench, const Call& call,
                        std::string subject, bool numbered);

  // The PeerError for members that have gone.
  Failure deserted(const Channel& channel, std::span<const Rank> gone) const;
  // For the registry of pending operations. The first of the waiting members warns for all.
  WaitReport report(const Channel& channel) const;
};

// The report of a call that cannot start before some of this rank's instructions have ended.
WaitReport awaiting_instructions(const Engine& engine, const Channel& channel, const Call& call);

// Who holds up the collective that runs on `bench`.
std::vector<Rank> missing_members(const Workbench& bench);
// Whether that collective, which cannot go on now, needs a member that is gone.
bool is_deserted(const Channel& channel, const Workbench& bench);

}  // namespace plait
