#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "base/pending_operations.h"
#include "cluster/channel.h"
#include "cluster/messenger.h"
#include "cluster/registrar.h"
#include "cluster/shrink_notices.h"

namespace plait {

using Formed = std::variant<Membership, Failure>;
// Runs under the loop's lock. Given a membership, it must open the Channel before it returns.
using OnFormed = std::function<void(Formed)>;

// Forms groups. A group's lowest member leads it, and only its members take part: each sends one
// message and gets one back. On other sites than the leader's one member, the deputy, carries those
// messages, so that the leader talks to one rank of each site.
class Resolver final : private Messenger::Mailbox,
                       private Loop::Client,
                       private PendingOperation::Owner {
 public:
  explicit Resolver(Messenger& messenger);
  ~Resolver() override;

  // The one that was made with that messenger.
  static Resolver& of(const Messenger& messenger);

  // Calls `on_formed` once, later. Returns a ticket for cancel().
  uint64_t form(GroupRequest request, Seconds timeout, OnFormed on_formed);
  // Ends the wait with `failure`, if it still runs.
  void cancel(uint64_t ticket, const Failure& failure);
  void cancel_all(const Failure& failure);
  // The same for the subgroups of `parent` that are being formed.
  void cancel_subgroups(GroupId parent, const Failure& failure);

  // For protocols that agree on a group without a leader. All members expect() one ticket, and any
  // may then announce() the group, which calls everybody's `on_formed`.
  void expect(uint64_t ticket, std::string name, OnFormed on_formed);
  void announce(uint64_t ticket, GroupId id, const std::vector<Rank>& members);
  // Tells a group's members of it again, in case a rank went while it passed the answer on. Those
  // that have given up on it then say that they have left.
  void remind(GroupId id, const std::vector<Rank>& members);
  // Tells `rank` that this one no longer counts it. If it has formed the group all the same, from
  // older news, it leaves that, and so cannot go on beside the majority.
  void turn_out(uint64_t ticket, Rank rank, const Failure& reason);
  // The same for members of `shrunk` on other sites, whom a message may never reach. They cannot
  // learn of this rank's death before they have learnt this, and so never count it as a lost vote.
  void turn_out_remote(uint64_t ticket, GroupId shrunk, const std::vector<Rank>& ranks);
  ShrinkNotices& shrink_notices() { return shrink_notices_; }

 private:
  struct Wait {
    GroupRequest request;  // Without members if there is no leader.
    OnFormed on_formed;
    Rank contact = 0;  // The leader, or this site's deputy.
    std::vector<Rank> missing = {};
    std::optional<FailureLog::Mark> requested_at = {};  // Only with a leader.
    PendingOperation operation = {};                    // Only with a leader.
  };

  void on_message(Rank sender, MessageKind kind, Reader& body) override;
  Rank contact_for(const GroupRequest& request) const;
  void on_join(Rank sender, RequestId ticket, Reader& body);
  void on_withdraw(RequestId ticket);
  void on_turned_out(Rank sender, uint64_t ticket);
  void leave_out(Rank sender, GroupId group);
  void on_formed(uint64_t ticket, GroupId id, std::vector<Rank> members);
  bool poll() override { return false; }
  void tick(Time now) override;
  void check(uint64_t ticket, const Wait& wait);
  uint64_t ticket_of(const PendingOperation& operation) const;
  WaitReport describe(const PendingOperation& operation) const override;
  void on_timeout(PendingOperation& operation) override;
  Topics topics() const override;
  void finish(uint64_t ticket, Formed outcome);

  Messenger& messenger_;
  Registrar registrar_;
  ShrinkNotices shrink_notices_{messenger_};
  std::map<uint64_t, Wait> waits_;
  std::map<RequestId, GroupRequest> errands_;  // What this rank has passed on as a deputy.
  std::map<uint64_t, Membership> announced_;   // The groups that were formed without a leader.
  std::vector<Membership> reminders_;          // Put off until a wait has ended.
  uint64_t last_ticket_ = 0;
};

}  // namespace plait
