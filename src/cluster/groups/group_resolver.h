#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "cluster/groups/group_leader.h"
#include "cluster/groups/shrink_alerts.h"

namespace plait {

using Formed = std::variant<Membership, Failure>;
// Runs under the event loop's lock. Given a membership, it must open the Channel before it returns.
using OnFormed = std::function<void(Formed)>;

// Forms this rank's groups, and receives the messages to kNoGroup. Callers hold the event loop's
// lock, which guards it.
//
// Only a group's members take part. Each sends one request to the leader, the lowest of them, and
// gets one answer (see GroupLeader). On every host but the leader's, one member, the relay, passes
// those messages on, so that the leader talks to only one rank of each host.
//
// A shrink (see Shrink) forms a group of a failed group's survivors, without a leader. The resolver
// announces the new group, and tells the members that the shrink has left out.
class GroupResolver final : private GroupMailbox,
                            private Loop::Pollable,
                            private PendingOperation::Owner {
 public:
  explicit GroupResolver(Messenger& messenger);
  ~GroupResolver() override;

  // The resolver that was made with that messenger. There must be one.
  static GroupResolver& of(const Messenger& messenger);

  // Calls `on_formed` once, later. This rank must be among the request's members. Returns the
  // request's number, for cancel().
  uint64_t form(GroupRequest request, Seconds timeout, OnFormed on_formed);
  // Ends the wait for that request with `failure`, if it still runs.
  void cancel(uint64_t number, const Failure& failure);
  void cancel_all(const Failure& failure);
  // Like cancel(), for the subgroups of `parent` that are being formed.
  void cancel_subgroups(GroupId parent, const Failure& failure);
  // Announces a group to its members again, in case a relay was gone before it had passed the
  // leader's answer on. Members that have given up on the group then answer with `leave`.
  void remind(GroupId id, const std::vector<Rank>& members);

  // For a group without a leader, which replaces the group `shrunk`. All members expect() it under
  // one request number, which they choose. The first to accept() it announces it to the others.
  // They accept it too, if `follows` holds for that member's rank. A member that has given up by
  // then leaves both groups, so that it cannot shrink again and go on beside the others.
  void expect(uint64_t number, std::string name, GroupId shrunk,
              std::function<bool(ProcessId)> follows, OnFormed on_formed);
  // Ends the wait for that request with this group.
  void accept(uint64_t number, GroupId id, std::vector<Rank> members);
  // Fails a rank's request. If that rank has already accepted a group without a leader, from
  // outdated lists of survivors, it leaves that group, and so cannot go on beside the majority.
  void refuse(RequestId request, const Failure& reason);
  // Makes `ranks` leave `shrunk`, and any group with this rank in it that they have accepted under
  // `number`. They are on other hosts, which a direct message may never reach, so this goes by
  // gossip. Until an evicted rank acknowledges, it sees the end of this process as a reset, not as
  // a death. So it cannot win a majority by dropping this rank from the count without knowing of
  // its own eviction.
  void evict(uint64_t number, GroupId shrunk, const std::vector<Rank>& ranks);
  ShrinkAlerts& shrink_alerts() { return shrink_alerts_; }

 private:
  // A request of this rank that has no answer yet.
  struct Wait {
    GroupRequest request;  // Without a leader: only a name.
    OnFormed on_formed;
    std::function<bool(ProcessId)> follows = nullptr;  // Without a leader; see expect().
    ProcessId contact = 0;                             // The leader, or this host's relay.
    std::vector<Rank> missing = {};
    std::optional<FailureLog::Mark> requested_at = {};
    PendingOperation operation = {};
  };

  void on_message(ProcessId sender, MessageKind kind, Reader& body) override;
  bool poll() override { return false; }
  void tick(Time now) override;
  Topics topics() const override;
  WaitReport describe(const PendingOperation& operation) const override;
  void on_timeout(PendingOperation& operation) override;

  void send(ProcessId to, MessageKind kind, RequestId id, Bytes body = {});
  Wait& add_wait(uint64_t number, OnFormed on_formed);
  void on_announcement(ProcessId sender, RequestId id, Reader& body);
  void announce(uint64_t number, GroupId id, const std::vector<Rank>& members);
  ProcessId contact_for(const GroupRequest& request) const;
  void on_join(ProcessId sender, RequestId id, Reader& body);
  void on_answer(ProcessId sender, MessageKind kind, RequestId id, Reader& body);
  void force_leave(ProcessId sender, GroupId group);
  void finish(uint64_t number, Formed outcome);
  uint64_t number_of(const PendingOperation& operation) const;

  Messenger& messenger_;
  const Roster& roster_ = messenger_.roster();
  GroupLeader leader_{messenger_};
  ShrinkAlerts shrink_alerts_{messenger_};
  std::map<uint64_t, Wait> waits_;             // By request number.
  std::map<RequestId, GroupRequest> relayed_;  // Other ranks' requests that await the leader.
  std::map<uint64_t, GroupId> leaderless_;     // Accepted groups with no leader, by request number.
  // By request number, the `shrunk` group of expect(), until this rank accepts its replacement.
  std::map<uint64_t, GroupId> unreplaced_;
  std::vector<Membership> deferred_reminders_;  // From remind(); retried when a wait ends.
  uint64_t last_number_ = 0;
};

}  // namespace plait
