#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "cluster/messenger.h"

namespace plait {

// Who belongs to a group. Every member keeps a copy.
struct Membership {
  GroupId id = kNoGroup;
  std::string name;
  std::vector<Rank> members;  // Each member's rank in the job.
  // The failure log's position when this rank asked for the group. If empty, the Channel takes the
  // position at its construction.
  std::optional<FailureLog::Mark> requested_at = std::nullopt;
};

// What a member has issued in a group, as far as the other members' calls can depend on it. Ordered
// collectives are matched by their order of issue, and keyed ones by a key.
struct IssuedCalls {
  enum Pending : uint8_t { kKeyed = 1, kSends = 2, kReceives = 4 };

  uint64_t collectives = 0;  // How many ordered collectives it has issued so far.
  uint64_t pending = 0;      // A Pending bit for each kind of which a call has not ended.

  bool operator==(const IssuedCalls&) const = default;
};

// A group's messaging, on one of its members. It sends to and receives from the other members,
// knows which of them are gone, and keeps the group's first failure. A "member" is an index into
// the group, and a "rank" is a process of the job.
//
// Callers hold the event loop's lock, which guards it. The membership is immutable, so any thread
// may read that without the lock.
class Channel final : private GroupMailbox {
 public:
  // The group's calls, as far as the protocols in src/cluster need to know them.
  class Delegate {
   public:
    virtual ~Delegate() = default;
    // For all kinds but those of MessageHandler::channel.
    virtual void on_message(MemberIndex member, MessageKind kind, Reader& body) = 0;
    // A member has gone, or the group has failed.
    virtual void on_error() = 0;
    // Between hosts a member can finish a call, and then fail, while the call's data is still on
    // its way to others. They must finish that call before they take on the failure. So a failure
    // carries its sender's finished_calls(), the number of ordered collectives that have ended
    // there (0 in a group on one host). It waits while is_finishing() says that one of those still
    // runs here.
    virtual uint64_t finished_calls() const = 0;
    virtual bool is_finishing(uint64_t calls) const = 0;
    virtual IssuedCalls issued_calls() const = 0;
    // The number of the latest ordered collective that has succeeded.
    virtual uint64_t latest_success() const = 0;
    // Whether a call here cannot end unless `member` issues more than `calls`.
    virtual bool waits_beyond(MemberIndex member, const IssuedCalls& calls) const = 0;
  };

  // Receives the group's messages from now until leave(). Borrows `messenger` and `delegate`.
  Channel(Messenger& messenger, Membership membership, Delegate& delegate);

  // Null unless this rank has that group open.
  static Channel* find(const Messenger& messenger, GroupId group);
  // This rank's open groups that have not failed.
  static std::vector<Channel*> healthy(const Messenger& messenger);

  Messenger& messenger() const { return messenger_; }
  const Delegate& delegate() const { return delegate_; }
  GroupId id() const { return membership_.id; }
  const std::string& name() const { return membership_.name; }
  const std::vector<Rank>& members() const { return membership_.members; }
  int size() const { return static_cast<int>(membership_.members.size()); }
  MemberIndex self() const { return self_; }
  // The member with the lowest rank.
  MemberIndex leader() const { return leader_; }
  // Turns indices into the group into ranks of the job.
  std::vector<Rank> ranks_of(std::span<const Rank> members) const;
  // Computed on each call.
  Topology topology() const {
    return Topology::of_group(messenger_.roster().processes(), members(), self_);
  }
  bool has_member(ProcessId rank) const { return member_of_rank_.contains(rank); }
  // That rank must be a member.
  MemberIndex member_of(ProcessId rank) const { return member_of_rank_.at(rank); }
  // 'group "world"'.
  std::string title() const;

  void send(MemberIndex member, MessageKind kind, Urgency urgency, Bytes head = {},
            Bytes body = {});
  void send_to_others(MessageKind kind, Urgency urgency, Bytes body = {});
  // Whether a message with a body of that size would leave at once; see Transport::has_room().
  bool has_room(MemberIndex member, size_t body_bytes);

  // Why that member is gone (see Departure), or null while it can take part. Leaving this group
  // counts as a departure here.
  const Departure* departure(MemberIndex member) const {
    return departure_of_rank(members()[member]);
  }
  const Departure* departure_of_rank(ProcessId rank) const;
  // The members that have a departure(), in the order in which they went.
  const std::vector<Rank>& gone() const { return gone_; }
  // A PeerError: "`context`: rank 3 (host b, pid 912) died", for those members, which are gone.
  Failure blame(std::string_view context, std::span<const Rank> members) const;

  // See Group::failed_ranks().
  std::vector<Rank> failed_members() const {
    return messenger_.failure_log().failed_among(members());
  }
  // The failure log's position when this rank began to join. Failures from before that, in other
  // groups, explain no failure of this one.
  FailureLog::Mark formed_at() const { return formed_at_; }

  // Says that a thread of Plait's shrinks this group while the program goes on. Such a shrink
  // alerts no other group (see ShrinkAlerts), and times out rather than leave out a member that is
  // late.
  void set_shrinks_in_background() { shrinks_in_background_ = true; }
  bool shrinks_in_background() const { return shrinks_in_background_; }

  const std::optional<Failure>& failure() const { return failure_; }
  bool has_failed() const { return failure_.has_value(); }
  // This member's `failure` as the other members should see it: a PeerError or a TimeoutError.
  Failure for_other_members(const Failure& failure) const;
  // Fails the group for all members. Only the first failure counts. If it blames ranks that have
  // given up because of a failure in another group, that earlier failure is named first.
  void fail(const Failure& own);
  // Call it when a call ends. Takes on another member's failure that Delegate::is_finishing() has
  // held back, if it no longer does.
  void resume_failure();
  // Tells the others that this member leaves, and fails the group here. No message is received
  // after that. `with_context` says that the group's whole Context closes. The process may stay,
  // with other contexts.
  void leave(Failure failure, bool with_context = false);
  // The ranks that have left `with_context`.
  const std::vector<Rank>& closed_contexts() const { return closed_contexts_; }
  // For an event loop that has failed: keeps the failure, unless there is one, and tells nobody.
  void abandon(const Failure& failure) {
    if (!failure_) failure_ = failure;
  }
  bool has_left() const { return left_; }

 private:
  void on_message(ProcessId sender, MessageKind kind, Reader& body) override;
  void on_departures(std::span<const Rank> ranks) override;
  void on_failure_message(Reader& body);
  void record(Failure failure);

  Messenger& messenger_;
  const Membership membership_;
  Delegate& delegate_;
  const FailureLog::Mark formed_at_;
  std::unordered_map<Rank, MemberIndex> member_of_rank_;
  MemberIndex self_ = 0;
  MemberIndex leader_ = 0;

  std::unordered_set<Rank> ranks_that_left_;
  std::vector<Rank> gone_;
  std::optional<Failure> failure_;
  struct RemoteFailure {
    uint64_t finished_calls;
    Failure failure;
  };
  std::optional<RemoteFailure> remote_failure_;  // The first that another member has sent.
  std::vector<Rank> closed_contexts_;
  bool left_ = false;
  bool shrinks_in_background_ = false;
};

}  // namespace plait
