#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "guard/call.h"

namespace plait::guard {

struct GroupState;

// The calls that belong together: one collective's, or a send and its receive.
struct Match {
  struct Arrival {
    ProcessId rank;
    MemberIndex member;
    uint64_t call;
    Time time;
    bool reached = false;
  };

  GroupState* group;
  Event first;
  size_t size;  // How many calls it takes.
  std::vector<Arrival> arrivals = {};
  uint64_t balance = 0;
  size_t reached = 0;
  bool source_reached = false;
  bool retired = false;
};

// A group as the coordinator sees it. The counts are of collectives, by member.
struct GroupState {
  uint64_t id;
  std::string name;
  std::vector<Rank> members;
  std::vector<int64_t> made = std::vector<int64_t>(members.size());
  std::vector<int64_t> reached = made;
  std::deque<std::shared_ptr<Match>> open = {};  // The collectives from number `retired + 1` on.
  int64_t retired = 0;
  int64_t compared = 0;  // The latest number that all members are known to agree on.
  size_t departed = 0;   // Members.
  bool has_differed = false;
  bool transfers_have_differed = false;
  // The unpaired sends, or else receives, by sender, receiver and tag.
  std::map<std::tuple<Rank, Rank, int64_t>, std::deque<std::shared_ptr<Match>>> transfers = {};
};

// Pairs the ranks' calls, compares them, and replays the order in which they depend on each other.
// It sends nothing and reads no clock. One thread uses it at a time.
//
// A rank has "made" a call once its event is here. It has "reached" the call once every result that
// it completed earlier is made only of calls that are reached too. So if all members have reached a
// call, no call that fed it can still turn out to differ. That match is then "retired". The events
// that a rank has not reached are its "backlog".
class Matcher {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    // At most once for a group's collectives, and once for its sends.
    virtual void on_difference(const std::shared_ptr<Match>& match) = 0;
    // All members have made that collective.
    virtual void on_all_arrived(const Match& match) = 0;
    // Sends and receives can no longer be paired.
    virtual void on_lost_track() = 0;
  };

  // A call that a rank has completed. It is unmet until the ranks that its data comes from have
  // reached that call.
  struct Dependency {
    uint64_t call;
    bool on_device;
  };

  // Borrows `listener`. `pairs_transfers` must be false unless it will see all events of the job.
  Matcher(int size, bool pairs_transfers, Listener& listener);

  // These two throw Error if their argument contradicts an earlier one.
  void declare(ProcessId rank, const Declaration& declaration);
  void apply(ProcessId rank, const Event& event);
  // From now on only a device waits for the calls that `rank` never made; threads do not.
  void depart(ProcessId rank);
  // Replays what has become possible, and returns the ranks whose state may have changed.
  std::vector<Rank> advance();

  // The number of steps that the rank's events have added to its backlog so far.
  uint64_t steps(ProcessId rank) const;
  bool pairs_transfers() const { return pairs_transfers_; }
  uint64_t settled(ProcessId rank) const { return ranks_[rank].first_call; }
  std::optional<Dependency> unmet_dependency(ProcessId rank) const;
  // Replays the rank's backlog as if its unmet dependency were met.
  void skip_dependency(ProcessId rank);

  // The call that keeps one of the guard's own waits from ending, or kNoCall if it may end.
  // `steps` is what steps() was when the wait began.
  uint64_t awaited_call(ProcessId rank, const WaitState& wait, uint64_t steps);
  // No verification will wait for the rank's calls below that index.
  void skip_verification(ProcessId rank, uint64_t below);

  // The ranks that have yet to reach that open call. If its data comes from one of them, only that
  // one counts.
  std::vector<Rank> unreached(ProcessId rank, uint64_t call) const;
  // The same for the ranks that have yet to make the call of that wait.
  std::vector<Rank> absent(ProcessId rank, const WaitState& wait) const;
  // The same for any open match.
  std::vector<Rank> absent(const Match& match) const;
  // A lower bound on the total of calls that `late` must make to catch up with `rank` in the group
  // of `call`. It is always more than `late` is known to have made.
  uint64_t calls_due(ProcessId late, ProcessId rank, uint64_t call) const;

 private:
  struct OpenCall {
    std::shared_ptr<Match> match;  // Null once it is retired, or if it has none.
    size_t arrival = 0;            // Its position in the match.
    Needs needs = Needs::nobody;
    Rank peer = kAnyMember;
    bool is_source = false;
    bool on_device = false;
    bool gated = false;
  };
  struct Step {
    uint64_t call;
    bool completes;  // Otherwise it makes the call.
  };
  struct Membership {
    GroupState* group;
    MemberIndex member;
    int64_t last_gated = 0;  // The number of a collective.
  };
  struct RankState {
    std::unordered_map<uint64_t, Membership> groups;
    std::deque<OpenCall> calls;  // From the index `first_call` on.
    uint64_t first_call = 0;
    uint64_t first_gated = 0;  // No call below it is gated.
    std::deque<Step> backlog;
    uint64_t steps_done = 0;
    uint64_t probed = 0;   // steps() when the last probe began.
    uint64_t drained = 0;  // Likewise, for the last probe that found the devices idle.
    bool departed = false;
    bool changed = false;  // It is in `changed_`.
    bool listed = false;   // It is in the result of the running advance().
  };

  const OpenCall* find(ProcessId rank, uint64_t call) const;
  OpenCall* find(ProcessId rank, uint64_t call);
  void make(ProcessId rank, const Event& event);
  void complete(ProcessId rank, uint64_t call);
  std::shared_ptr<Match> new_match(GroupState& group, const Event& event, size_t size);
  std::shared_ptr<Match> match_collective(const Membership& place, const Event& event);
  std::shared_ptr<Match> match_transfer(const Membership& place, const Event& event);
  void compare(const std::shared_ptr<Match>& match, const Event& event);
  void drop_oldest_call(ProcessId rank);
  void lose_track();

  void replay(ProcessId rank);
  void reach(OpenCall& call);
  bool has_data(ProcessId rank, uint64_t call) const;
  bool only_departed(const std::vector<Rank>& ranks) const;
  void retire(Match& match);
  void retire_up_to(GroupState& group, int64_t number);
  void touch(ProcessId rank);

  Listener& listener_;
  bool pairs_transfers_;
  size_t unpaired_ = 0;
  std::unordered_map<uint64_t, GroupState> groups_;
  std::vector<RankState> ranks_;
  std::vector<Rank> changed_;
  std::vector<std::shared_ptr<Match>> spare_;
};

}  // namespace plait::guard
