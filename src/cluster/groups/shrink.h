#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cluster/groups/group_resolver.h"

namespace plait {

// Lets the survivors of a group agree on who they are, and forms a new group of them. Callers hold
// the event loop's lock, which guards it. A shrink has no leader, since any member may die
// meanwhile, and so costs each survivor a few small messages to every other member, sent directly.
//
// Each member sends all others its view: which members it still counts. A view only ever narrows,
// by departures (members that leave, die or become unreachable), by the others' views, and at a
// deadline by who has not answered. A member that has received its own view from all members in
// that view, and finds that they are a quorum, announces the new group. A member that receives a
// view without itself leaves the group.
// A member follows an announcement only if the announcer is in the last view that the member has
// sent. That announcer will agree to no other view, so no view that the member has sent can become
// a second group. Any other announcer may have gone on already, and counts against the quorum even
// once it has left this group. If it is on the member's host, it may also have fenced the member,
// so the member leaves.
//
// A quorum is a majority of the members that may still go on. An exact half is a quorum too if it
// has the lowest of those members, and has excluded the other half by name.
//
// Two members of one host may leave each other out at the same time. So each first writes its view
// into the other's shared-memory ring, and sends it to the rest only after it has found its own
// rings empty. At most one of the two gets that far. That member has then fenced the other: the
// other cannot go on, and no longer counts against the quorum if it was excluded by name.
//
// A shrink also decides whether the job grows (see runtime/growth.cc): it does if all survivors
// have voted for that. Members may accept different groups when one fails meanwhile. But a vote
// never changes and views only narrow, so once any member has decided to grow, every later group
// decides so too. A member that has accepted an earlier, larger group is evicted as usual.
class Shrink final : private Loop::Pollable, private PendingOperation::Owner {
 public:
  Shrink(Channel& channel, GroupResolver& resolver) : channel_(channel), resolver_(resolver) {}

  // Fails the old group, and calls `on_formed` once, later, with a group called `name`. `exclude`
  // holds indices into the old group. Only one shrink may run at a time.
  void start(const std::vector<Rank>& exclude, std::string name, Seconds timeout,
             OnFormed on_formed);
  // Call it after start(): that shrink then needs no quorum.
  void force() { forced_ = true; }
  // Call it after start(): at the deadline, that shrink excludes the members that have not
  // answered, if that makes a quorum. It ends with a PeerError once no quorum is possible.
  void exclude_late() { excludes_late_ = true; }
  // Call it after the group's first start(), or never. The vote holds for later shrinks too.
  void vote_to_grow() { votes_[channel_.self()] = true; }
  // Whether all members of that group, which a shrink has formed, have voted to grow.
  static bool grows(GroupId id) { return (static_cast<uint64_t>(id) & 1) != 0; }
  bool running() const { return running_; }
  void cancel(const Failure& failure) { resolver_.cancel(request_number(), failure); }

  // Handles a `survivors` message, which holds another member's view. It may come before start().
  void on_survivors(MemberIndex member, Reader& body);

 private:
  // A member's state only ever moves down this list. The values are on the wire.
  enum class MemberState : uint8_t {
    counted,
    left_out,  // It has departed, or has not answered in time.
    excluded,  // The program has named it in `exclude`.
    fenced,    // It is excluded, and is certain to learn that before it could go on.
  };
  using View = std::vector<MemberState>;  // By member.

  bool poll() override;
  void tick(Time now) override;
  Topics topics() const override { return running_ ? kMessageTopic : 0; }
  WaitReport describe(const PendingOperation& operation) const override;
  void on_timeout(PendingOperation& /*operation*/) override { check_deadline(loop().now()); }

  Loop& loop() const { return messenger_.loop(); }
  static uint64_t hash_counted(const View& view);
  // The number by which GroupResolver knows this shrink. All members compute the same one.
  uint64_t request_number() const;
  void demote(MemberIndex member, MemberState to);
  std::optional<Failure> fail_old_group(const std::vector<Rank>& exclude);
  void on_end(const Formed& outcome);
  bool on_announcement(ProcessId rank);
  bool begin_fencing();
  void continue_fencing();
  void send_view();
  void check_deadline(Time now);
  bool exclude_for_quorum();
  std::optional<Failure> failure_if_cut_off() const;
  Writer view_message() const;
  // False only if the member is known to have left or died. An unreachable one may still run.
  bool may_live(MemberIndex member) const;
  bool may_go_on(MemberIndex member) const;
  bool is_local(MemberIndex member) const { return roster_.is_local(channel_.members()[member]); }
  // The counted members whose latest view counts the same members as this member's (`agreeing`), or
  // the rest of them. In ascending order, as `present` must be below.
  std::vector<Rank> counted(bool agreeing) const;
  // The members that are not among `present`, and might go on in a group of their own.
  std::vector<Rank> possible_others(const std::vector<Rank>& present) const;
  bool is_quorum(const std::vector<Rank>& present) const;
  // The error that `member` gets when `by` has left it out.
  Failure exclusion(MemberIndex by, MemberIndex member) const;

  Channel& channel_;
  GroupResolver& resolver_;
  Messenger& messenger_ = channel_.messenger();
  const Roster& roster_ = messenger_.roster();
  View view_ = View(channel_.size());
  View sent_view_;  // As last sent to all members.
  // hash_counted() of each member's latest view, this member's included. 0 if it has sent none.
  std::vector<uint64_t> view_hashes_ = std::vector<uint64_t>(channel_.size());
  std::vector<bool> votes_ = std::vector<bool>(channel_.size());  // To grow, by member.
  // By member: it has announced a group into which this member has not followed it.
  std::vector<bool> moved_on_ = std::vector<bool>(channel_.size());
  std::optional<Failure> left_out_;  // Set once another member has left this one out.

  View fencing_view_ = view_;  // As of the last begin_fencing().
  std::vector<Rank> fencing_;  // The excluded members that have this member's view in their rings.
  std::optional<uint64_t> received_;  // While fencing: Messenger::received() at the last poll().

  bool running_ = false;
  bool forced_ = false;
  bool excludes_late_ = false;
  Seconds timeout_{};
  PendingOperation wait_{loop().pending(), *this, PendingOperation::Kind::blocking};
  Time view_changed_at_;  // When this member's view last narrowed, or was sent after that.
};

}  // namespace plait
