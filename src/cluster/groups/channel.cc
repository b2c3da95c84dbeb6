// A group's messaging on one rank: it translates between members (indices in the group) and ranks
// (of the job), tracks which members are gone, and spreads and keeps the group's first failure.
// Callers hold the event loop's lock.

#include "cluster/groups/channel.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"

namespace plait {

Channel::Channel(Messenger& messenger, Membership membership, Delegate& delegate)
    : messenger_(messenger),
      membership_(std::move(membership)),
      delegate_(delegate),
      formed_at_(membership_.requested_at.value_or(messenger.failure_log().mark())) {
  for (MemberIndex member = 0; member < size(); ++member) {
    const ProcessId rank = members()[member];
    member_of_rank_[rank] = member;
    if (rank == messenger_.rank()) self_ = member;
    if (rank < members()[leader_]) leader_ = member;
    if (messenger_.roster().has_departed(rank)) gone_.push_back(member);
  }
  messenger_.mailboxes().attach(id(), *this);
}

// Every mailbox of a group that is not reserved is a Channel.
Channel* Channel::find(const Messenger& messenger, GroupId group) {
  return group <= kLastReservedGroup ? nullptr
                                     : static_cast<Channel*>(messenger.mailboxes().find(group));
}

std::vector<Channel*> Channel::healthy(const Messenger& messenger) {
  std::vector<Channel*> channels;
  for (const GroupId group : messenger.mailboxes().groups()) {
    Channel* const channel = find(messenger, group);
    if (channel != nullptr && !channel->has_failed()) channels.push_back(channel);
  }
  return channels;
}

std::vector<Rank> Channel::ranks_of(std::span<const Rank> members) const {
  std::vector<Rank> ranks;
  ranks.reserve(members.size());
  for (const MemberIndex member : members) ranks.push_back(membership_.members[member]);
  return ranks;
}

std::string Channel::title() const { return "group " + quote(name()); }

void Channel::send(MemberIndex member, MessageKind kind, Urgency urgency, Bytes head, Bytes body) {
  messenger_.send(members()[member], id(), kind, urgency, head, body);
}

void Channel::send_to_others(MessageKind kind, Urgency urgency, Bytes body) {
  for (MemberIndex member = 0; member < size(); ++member) {
    if (member != self_) send(member, kind, urgency, body);
  }
}

bool Channel::has_room(MemberIndex member, size_t body_bytes) {
  return messenger_.has_room(members()[member], body_bytes);
}

const Departure* Channel::departure_of_rank(ProcessId rank) const {
  static const Departure left_group{Departure::Kind::left_group};
  const Departure* const departure = messenger_.roster().departure(rank);
  if (!ranks_that_left_.contains(rank)) return departure;
  // The rank left this group on purpose, so a later death or timeout is not held against it.
  const bool left_job = departure != nullptr && departure->kind == Departure::Kind::left_job;
  return left_job ? departure : &left_group;
}

Failure Channel::blame(std::string_view context, std::span<const Rank> members) const {
  // Ranks often leave because another has died, so the dead alone are blamed if there are any.
  std::vector<Rank> blamed;
  for (const MemberIndex member : members) {
    if (!departure(member)->intended()) blamed.push_back(member);
  }
  if (blamed.empty()) blamed.assign(members.begin(), members.end());
  Failure failure{Failure::Kind::peer, std::string(context), ranks_of(blamed)};
  const char* separator = ": ";
  for (const ProcessId rank : failure.ranks) {
    failure.text += std::exchange(separator, ", and ");
    failure.text += messenger_.roster().describe(rank, *departure_of_rank(rank));
  }
  return failure;
}

Failure Channel::for_other_members(const Failure& failure) const {
  if (failure.kind == Failure::Kind::peer || failure.kind == Failure::Kind::timeout) return failure;
  const Process& self = messenger_.roster().self();
  Failure gave_up{Failure::Kind::peer, self.describe() + " gave up: " + failure.text, {self.rank}};
  // An abort (kind `cancelled`) may follow from a failure elsewhere. Any other failure, such as
  // lack of memory, is a root cause.
  if (failure.kind != Failure::Kind::cancelled) return gave_up;
  return messenger_.failure_log().explain(std::move(gave_up), formed_at_);
}

void Channel::fail(const Failure& own) {
  if (failure_) return;
  FailureLog& log = messenger_.failure_log();
  Failure failure = remote_failure_ ? remote_failure_->failure : log.explain(own, formed_at_);
  log.note(failure);  // First, so that whoever hears of the failure finds its ranks in the log.
  Writer body;
  for_other_members(failure).write(body.put(delegate_.finished_calls()));
  messenger_.multicast(members(), id(), MessageKind::failed, body.bytes());
  record(std::move(failure));
}

void Channel::leave(Failure failure, bool with_context) {
  if (std::exchange(left_, true)) return;
  // Pass on why the group has failed, or a member that has yet to hear of it would blame this one.
  Writer body;
  if (remote_failure_) remote_failure_->failure.write(body.put(remote_failure_->finished_calls));
  messenger_.multicast(members(), id(),
                       with_context ? MessageKind::leave_context : MessageKind::leave,
                       body.bytes());
  messenger_.mailboxes().detach(id());
  record(std::move(failure));
}

void Channel::on_failure_message(Reader& body) {
  RemoteFailure remote{body.get<uint64_t>(), Failure::read(body)};
  messenger_.roster().require_ranks(remote.failure.ranks);
  if (failure_) return;
  messenger_.failure_log().note(remote.failure);
  if (!remote_failure_) remote_failure_ = remote;
  remote_failure_->finished_calls =
      std::min(remote_failure_->finished_calls, remote.finished_calls);
  resume_failure();
}

void Channel::resume_failure() {
  if (!remote_failure_ || failure_ || delegate_.is_finishing(remote_failure_->finished_calls)) {
    return;
  }
  record(remote_failure_->failure);
}

void Channel::record(Failure failure) {
  if (failure_) return;
  failure_ = std::move(failure);
  delegate_.on_error();
}

void Channel::on_message(ProcessId sender, MessageKind kind, Reader& body) {
  const auto member = member_of_rank_.find(sender);
  Reader::require(member != member_of_rank_.end());
  if (handler_of(kind) != MessageHandler::channel) {
    return delegate_.on_message(member->second, kind, body);
  }
  if (kind == MessageKind::failed) return on_failure_message(body);
  // The sender leaves the group.
  if (!body.rest().empty()) on_failure_message(body);
  if (kind == MessageKind::leave_context) closed_contexts_.push_back(sender);
  ranks_that_left_.insert(sender);
  on_departures(std::array<Rank, 1>{sender});
}

void Channel::on_departures(std::span<const Rank> ranks) {
  bool concerned = false;
  for (const ProcessId rank : ranks) {
    if (!has_member(rank)) continue;
    if (std::ranges::count(gone_, member_of(rank)) == 0) gone_.push_back(member_of(rank));
    concerned = true;
  }
  if (concerned) delegate_.on_error();
}

}  // namespace plait
