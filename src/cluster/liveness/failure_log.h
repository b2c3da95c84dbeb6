#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "base/loop.h"
#include "cluster/roster.h"

namespace plait {

class Messenger;

// "`cause`; after that, `consequence`", as a PeerError that blames the ranks of `cause`.
Failure consequence_of(const Failure& cause, std::string_view consequence);

// Collects the failures that the job's ranks have seen, in any group, so that errors blame the root
// cause and not the ranks that only gave up because of it. Callers hold the event loop's lock,
// which guards it.
//
// Each rank keeps one report: the failure that it has seen (its cause), and the ranks that it
// accuses of being late or gone. It sends the report to the whole job whenever the report changes.
// An accusation is withdrawn when the accused rank answers with a failure that made it late, when a
// later collective with that rank succeeds, or when that rank survives a shrink, in which a failed
// group's survivors form a new group.
class FailureLog final : private Loop::Pollable {
 public:
  // A position in this rank's log. A group takes one as it forms, to ignore older failures.
  enum class Mark : uint64_t {};

  FailureLog(Messenger& messenger, const Roster& roster) : messenger_(messenger), roster_(roster) {}
  ~FailureLog() override;

  Mark mark() const { return Mark{causes_seen_}; }

  // This rank has seen `failure`. Only a PeerError or TimeoutError that blames other ranks, and not
  // this one, counts.
  void note(const Failure& failure);
  // This rank has finished a shrink. `left_behind` are the other members that may still run. Both
  // lists hold ranks of the job.
  void note_shrink(std::span<const Rank> survivors, std::span<const Rank> left_behind);
  // Handles a `report` message. Throws Error if it is malformed.
  void on_report(ProcessId author, Reader& body);

  // The failure that `rank` has seen after `since` and has not recovered from. Null if there is
  // none, or if `rank` is unreachable. Valid until the log next changes.
  const Failure* cause(ProcessId rank, Mark since) const;
  // If `failure` is a PeerError that blames ranks which have a cause(), the result starts with that
  // cause and blames the cause's ranks instead.
  Failure explain(Failure failure, Mark since) const;
  // The positions in `ranks` of those that have died, are unreachable or are accused.
  std::vector<Rank> failed_among(std::span<const Rank> ranks) const;

 private:
  struct Report {
    uint64_t number = 0;     // Counts its author's changes, since reports may overtake one another.
    std::set<Rank> accused;  // They were late, or were gone when they were needed.
    std::optional<Failure> cause;
    Mark cause_since{};
  };

  bool poll() override { return false; }
  void tick(Time now) override;
  Topics topics() const override { return publish_due_ || !watched_.empty() ? kMessageTopic : 0; }

  Report& own_report();
  bool accuses(ProcessId author, ProcessId rank) const;
  void set_cause(Report& report, Failure cause);
  void clear(ProcessId rank);
  void watch_groups_of_accused();
  bool withdraw_stale_accusations();
  void publish();
  void send_report(std::span<const Rank> ranks);

  Messenger& messenger_;
  const Roster& roster_;
  std::map<ProcessId, Report> reports_;  // By author, this rank included.
  std::set<Rank> accused_;               // At least all ranks that any report accuses.
  // The healthy groups with a rank that this one accuses, and how many collectives each had issued
  // at the accusation. If a later one succeeds, that rank has caught up.
  std::map<GroupId, uint64_t> watched_;
  uint64_t causes_seen_ = 0;
  Time next_publication_;
  bool publish_due_ = false;
};

}  // namespace plait
