#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "simulator/job.h"

namespace plait::sim {

// Draws a scenario's faults, injects them, and says which errors they may cause.
class Faults {
 public:
  struct Fault {
    enum class Kind : uint8_t { pause, stall, crash, crash_in_send, exit, abort, cut, vanish };

    Kind kind;
    Rank victim;
    int moment;  // Counts the victim's phases: its start is 0, then each batch and each shrink.
    Duration delay;
    bool when_shrinking = false;  // In place of `moment`.
    Cut cut = Cut::silent;
    std::optional<Rank> other_end = {};  // A cut is from this rank's host, or else from all.
  };

  // `group_of` gives the group that a rank works in, or null.
  Faults(Job& job, Random& random, int count, int moments,
         std::function<GroupCore*(Rank)> group_of);

  // "; crash of rank 1 at moment 2", for each.
  std::string describe() const;
  // That rank begins its next phase. Schedules the faults that are due then.
  void on_moment(SimRank& rank, bool shrinking);

  bool errors_allowed() const { return errors_allowed_; }
  bool timeouts_allowed() const { return timeouts_allowed_; }
  bool exited_early() const { return exited_early_; }
  // The fault, if there is just one and all ranks had started before it.
  const Fault* sole_fault() const {
    return faults_.size() == 1 && !at_start_ ? faults_.data() : nullptr;
  }
  std::vector<Rank> ranks_on_host_of(Rank rank) const;

 private:
  void inject(const Fault& fault, SimRank& victim);
  void cut(const Fault& fault);

  Job& job_;
  Random& random_;
  const std::function<GroupCore*(Rank)> group_of_;
  std::vector<Fault> faults_;
  std::vector<int> moments_;  // By rank.
  bool errors_allowed_ = false;
  bool timeouts_allowed_ = false;
  bool exited_early_ = false;
  bool at_start_ = false;
};

}  // namespace plait::sim
