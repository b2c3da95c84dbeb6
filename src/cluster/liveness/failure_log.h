#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "base/failure.h"
#include "base/loop.h"
#include "cluster/protocol.h"

namespace plait {

class Messenger;

// "`cause`; after that, `consequence`", as a PeerError that blames the ranks of `cause`.
Failure consequence_of(const Failure& cause, std::string_view consequence);

// The failures that the job's ranks have seen, in whatever group. It tells root causes from the
// ranks that only gave up because of them. Runs under the loop's lock.
//
// Each rank keeps one report and tells the whole job whenever it changes. A rank that is accused of
// being late answers with its own report, if it has seen a failure, and the accuser then takes the
// accusation back. So it does once a later collective with that rank has succeeded. A shrink clears
// its survivors.
class FailureLog final : private Loop::Client {
 public:
  // A moment on this rank. A group takes one as it forms, since older failures are not its concern.
  enum class Mark : uint64_t {};

  explicit FailureLog(Messenger& messenger) : messenger_(messenger) {}
  ~FailureLog() override;

  Mark mark() const { return Mark{reports_taken_}; }

  // This rank has seen `failure`. Only a PeerError or TimeoutError that names other ranks counts.
  void note(const Failure& failure);
  // This rank has finished a shrink. `left_behind` may still run.
  void note_shrink(std::span<const Rank> survivors, std::span<const Rank> left_behind);
  void on_report(Rank author, Reader& body);

  // The failure that `rank` has seen after `since` and has not recovered from, or null.
  const Failure* cause(Rank rank, Mark since) const;
  // If `failure` is a PeerError that blames ranks which have a cause(), puts the causes first.
  Failure explain(Failure failure, Mark since) const;
  // The positions in `ranks` of those that died, are unreachable or are accused.
  std::vector<Rank> failed_among(std::span<const Rank> ranks) const;

 private:
  struct Report {
    uint64_t number = 0;        // Counts its author's changes.
    std::vector<Rank> accused;  // Late, or out of the job when they were needed. Ascending.
    std::optional<Failure> cause;
    Mark cause_since{};
  };

  bool poll() override { return false; }
  void tick(Time now) override;
  Topics topics() const override {
    return publish_later_ || !issued_before_.empty() ? kMessageTopic : 0;
  }

  bool accuses(Rank author, Rank rank) const;
  void set_cause(Report& report, Failure cause);
  void clear(Rank rank);
  void watch_groups_of_accused();
  bool withdraw_stale_accusations();
  bool is_root_cause(const Failure& failure) const;
  void publish();
  void publish_soon();
  void tell(std::span<const Rank> ranks);

  Messenger& messenger_;
  std::map<Rank, Report> reports_;  // By author, with this rank's.
  std::set<Rank> accused_;          // At least those that any report accuses.
  // For the working groups with a rank that this one accuses: the collectives issued before that.
  std::map<GroupId, uint64_t> issued_before_;
  uint64_t reports_taken_ = 0;
  Time next_publication_;
  bool publish_later_ = false;
};

}  // namespace plait
