#include "cluster/channel.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace plait {

Channel::Channel(Messenger& messenger, Membership membership, Listener& listener)
    : messenger_(messenger),
      membership_(std::move(membership)),
      listener_(listener),
      formed_at_(membership_.requested_at.value_or(messenger.failures().mark())) {
  for (Rank member = 0; member < size(); ++member) {
    const Rank rank = members()[member];
    member_of_rank_[rank] = member;
    if (rank == messenger_.rank()) self_ = member;
    if (rank < members()[leader_]) leader_ = member;
    if (messenger_.departure(rank) != nullptr) gone_.push_back(member);
  }
  messenger_.attach(id(), *this);
}

Channel* Channel::find(const Messenger& messenger, GroupId group) {
  return group <= kLastReservedGroup ? nullptr : static_cast<Channel*>(messenger.mailbox(group));
}

std::vector<Rank> Channel::ranks_of(std::span<const Rank> members) const {
  std::vector<Rank> ranks;
  ranks.reserve(members.size());
  for (const Rank member : members) ranks.push_back(membership_.members[member]);
  return ranks;
}

std::optional<Rank> Channel::member_of(Rank rank) const {
  const auto found = member_of_rank_.find(rank);
  return found == member_of_rank_.end() ? std::nullopt : std::optional(found->second);
}

std::string Channel::title() const { return "group " + quote(name()); }

void Channel::send(Rank member, MessageKind kind, Urgency urgency, Bytes head, Bytes body) {
  messenger_.send(members()[member], id(), kind, urgency, head, body);
}

void Channel::send_to_others(MessageKind kind, Urgency urgency, Bytes body) {
  for (Rank member = 0; member < size(); ++member) {
    if (member != self_) send(member, kind, urgency, body);
  }
}

bool Channel::has_room(Rank member, size_t body_bytes) {
  return messenger_.has_room(members()[member], body_bytes);
}

const Departure* Channel::departure_of_rank(Rank rank) const {
  static const Departure left_group{Departure::Kind::left_group};
  const Departure* const departure = messenger_.departure(rank);
  if (!ranks_that_left_.contains(rank)) return departure;
  // It is known to be out of this group, whatever became of it afterwards.
  const bool left_job = departure != nullptr && departure->kind == Departure::Kind::left_job;
  return left_job ? departure : &left_group;
}

Failure Channel::blame(std::string_view context, std::span<const Rank> members) const {
  // Ranks often leave because another has died, so the dead alone are blamed if there are any.
  std::vector<Rank> blamed;
  for (const Rank member : members) {
    if (!departure(member)->intended()) blamed.push_back(member);
  }
  if (blamed.empty()) blamed.assign(members.begin(), members.end());
  Failure failure{Failure::Kind::peer, std::string(context), ranks_of(blamed)};
  const char* separator = ": ";
  for (const Rank rank : failure.ranks) {
    failure.text += std::exchange(separator, ", and ");
    failure.text += messenger_.describe(rank, *departure_of_rank(rank));
  }
  return failure;
}

Failure Channel::as_told(const Failure& failure) const {
  if (failure.kind == Failure::Kind::peer || failure.kind == Failure::Kind::timeout) return failure;
  const Rank rank = messenger_.rank();
  Failure told{Failure::Kind::peer,
               concat(messenger_.roster()[rank].describe(), " gave up: ", failure.text),
               {rank}};
  // Any other failure, such as a lack of memory, is a root cause of its own.
  if (failure.kind != Failure::Kind::cancelled) return told;
  return messenger_.failures().explain(std::move(told), formed_at_);
}

void Channel::fail(const Failure& own) {
  if (failure_) return;
  FailureLog& log = messenger_.failures();
  Failure failure = heard_ ? heard_->failure : log.explain(own, formed_at_);
  log.note(failure);  // First, so that whoever hears of the failure finds its ranks in the log.
  Writer body;
  as_told(failure).write(body.put(listener_.finished_calls()));
  messenger_.tell(members(), id(), MessageKind::failed, body.bytes());
  record(std::move(failure));
}

void Channel::leave(Failure failure, bool with_context) {
  if (std::exchange(left_, true)) return;
  // A member that has yet to hear why the group has failed would otherwise blame this one.
  Writer body;
  if (heard_) heard_->failure.write(body.put(heard_->finished_calls));
  messenger_.tell(members(), id(), with_context ? MessageKind::leave_context : MessageKind::leave,
                  body.bytes());
  messenger_.detach(id());
  record(std::move(failure));
}

void Channel::hear_failure(Reader& body) {
  Heard heard{body.get<uint64_t>(), Failure::read(body)};
  messenger_.require_ranks(heard.failure.ranks);
  if (failure_) return;
  messenger_.failures().note(heard.failure);
  if (!heard_) heard_ = heard;
  heard_->finished_calls = std::min(heard_->finished_calls, heard.finished_calls);
  resume_failure();
}

void Channel::resume_failure() {
  if (heard_ && !failure_ && !listener_.is_finishing(heard_->finished_calls))
    record(heard_->failure);
}

void Channel::record(Failure failure) {
  if (failure_) return;
  failure_ = std::move(failure);
  listener_.on_trouble();
}

void Channel::on_message(Rank sender, MessageKind kind, Reader& body) {
  const auto member = member_of_rank_.find(sender);
  Reader::require(member != member_of_rank_.end());
  if (kind == MessageKind::leave || kind == MessageKind::leave_context) {
    if (!body.rest().empty()) hear_failure(body);
    if (kind == MessageKind::leave_context) closed_contexts_.push_back(sender);
    ranks_that_left_.insert(sender);
    on_departures({&sender, 1});
  } else if (kind == MessageKind::failed) {
    hear_failure(body);
  } else {
    listener_.on_message(member->second, kind, body);
  }
}

void Channel::on_departures(std::span<const Rank> ranks) {
  bool concerned = false;
  for (const Rank rank : ranks) {
    const auto member = member_of_rank_.find(rank);
    if (member == member_of_rank_.end()) continue;
    if (std::ranges::find(gone_, member->second) == gone_.end()) gone_.push_back(member->second);
    concerned = true;
  }
  if (concerned) listener_.on_trouble();
}

}  // namespace plait
