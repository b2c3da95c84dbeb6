#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/failure.h"
#include "cluster/messenger.h"

namespace plait {

// The resolver's answer, which every member keeps.
struct Membership {
  GroupId id = kNoGroup;
  std::string name;
  std::vector<Rank> members;  // Each member's rank in the world.
  // When this rank asked for the group. Without it, the moment at which the group formed counts.
  std::optional<FailureLog::Mark> requested_at = std::nullopt;
};

// What a member has issued in a group, as far as the other members' calls can depend on it.
struct IssuedCalls {
  enum Pending : uint8_t { kKeyed = 1, kSends = 2, kReceives = 4 };

  uint64_t collectives = 0;  // All so far that have no key.
  uint64_t pending = 0;      // The kinds of which it has a call that has not ended.

  bool operator==(const IssuedCalls&) const = default;
};

// One member's line to the others of its group. It knows who is gone and keeps the group's first
// error. "Member" means an index into the group, "rank" a rank of the world.
class Channel final : private Messenger::Mailbox {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void on_message(Rank member, MessageKind kind, Reader& body) = 0;
    // A member has gone, or the group has failed.
    virtual void on_trouble() = 0;
    // Between hosts a member can finish a call, and fail, while the call's data is still on its way
    // to others. Its failure then waits for them: these give how many calls this member has
    // finished, and whether it is still in one of the first `calls`.
    virtual uint64_t finished_calls() const = 0;
    virtual bool is_finishing(uint64_t calls) const = 0;
    virtual IssuedCalls issued_calls() const = 0;
    // The number of the latest collective without a key that has succeeded.
    virtual uint64_t latest_success() const = 0;
    // Whether a call here cannot end unless `member` issues more than `calls`.
    virtual bool waits_beyond(Rank member, const IssuedCalls& calls) const = 0;
  };

  Channel(Messenger& messenger, Membership membership, Listener& listener);

  // Null unless this rank has that group open.
  static Channel* find(const Messenger& messenger, GroupId group);

  Messenger& messenger() const { return messenger_; }
  GroupId id() const { return membership_.id; }
  const std::string& name() const { return membership_.name; }
  const std::vector<Rank>& members() const { return membership_.members; }
  int size() const { return static_cast<int>(membership_.members.size()); }
  Rank self() const { return self_; }
  // The member with the lowest rank.
  Rank leader() const { return leader_; }
  std::vector<Rank> ranks_of(std::span<const Rank> members) const;
  std::optional<Rank> member_of(Rank rank) const;
  // 'group "world"'.
  std::string title() const;

  void send(Rank member, MessageKind kind, Urgency urgency, Bytes head = {}, Bytes body = {});
  void send_to_others(MessageKind kind, Urgency urgency, Bytes body = {});
  bool has_room(Rank member, size_t body_bytes);

  // Null while it can take part.
  const Departure* departure(Rank member) const { return departure_of_rank(members()[member]); }
  const Departure* departure_of_rank(Rank rank) const;
  // In order of departure.
  const std::vector<Rank>& gone() const { return gone_; }
  // A PeerError: "`context`: rank 3 (host b, pid 912) died", for those members, which are gone.
  Failure blame(std::string_view context, std::span<const Rank> members) const;

  // See Group::failed_ranks().
  std::vector<Rank> failed_members() const { return messenger_.failures().failed_among(members()); }
  // When this rank began to join. Earlier failures of other groups explain none of this one.
  FailureLog::Mark formed_at() const { return formed_at_; }

  IssuedCalls issued_calls() const { return listener_.issued_calls(); }
  uint64_t latest_success() const { return listener_.latest_success(); }
  bool waits_beyond(Rank member, const IssuedCalls& calls) const {
    return listener_.waits_beyond(member, calls);
  }
  // A thread of this rank answers the members whatever the other threads do, so a shrink of another
  // group on this rank keeps nobody waiting in this one.
  void set_served_in_background() { served_in_background_ = true; }
  bool served_in_background() const { return served_in_background_; }

  const std::optional<Failure>& failure() const { return failure_; }
  // How another member is told of that failure of this one.
  Failure as_told(const Failure& failure) const;
  // Breaks the group for all members. Only the first failure counts. If it blames ranks that have
  // given up because of a failure in another group, that one is named first.
  void fail(const Failure& own);
  // Takes on a failure that has waited for a call, if that has ended.
  void resume_failure();
  // Tells the others, and breaks the group for this member alone. No messages come after it.
  // `with_context` says that the group's context closes. Its process may stay, with other contexts.
  void leave(Failure failure, bool with_context = false);
  // The ranks of the world that have left in that way.
  const std::vector<Rank>& closed_contexts() const { return closed_contexts_; }
  // For a loop that has failed: keeps the failure, unless there is one, and tells nobody.
  void abandon(const Failure& failure) {
    if (!failure_) failure_ = failure;
  }
  bool has_left() const { return left_; }

 private:
  void on_message(Rank sender, MessageKind kind, Reader& body) override;
  void on_departures(std::span<const Rank> ranks) override;
  void hear_failure(Reader& body);
  void record(Failure failure);

  Messenger& messenger_;
  const Membership membership_;
  Listener& listener_;
  const FailureLog::Mark formed_at_;
  std::unordered_map<Rank, Rank> member_of_rank_;
  Rank self_ = 0;
  Rank leader_ = 0;

  std::unordered_set<Rank> ranks_that_left_;
  std::vector<Rank> gone_;
  std::optional<Failure> failure_;
  struct Heard {
    uint64_t finished_calls;
    Failure failure;
  };
  std::optional<Heard> heard_;  // The first that another member told.
  std::vector<Rank> closed_contexts_;
  bool left_ = false;
  bool served_in_background_ = false;
};

}  // namespace plait
