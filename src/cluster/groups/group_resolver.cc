// A member's side of forming groups: it sends this rank's requests to each group's leader (its
// lowest rank) and waits for the answers. As a relay, it also passes on the requests and answers of
// other ranks of its host. A shrink, in which a failed group's survivors form a new group, has no
// leader: any member announces the new group. Callers hold the event loop's lock.

#include "cluster/groups/group_resolver.h"

#include <algorithm>
#include <utility>

namespace plait {
namespace {

// As RequestId::rank, it addresses a message to every member.
constexpr Rank kEveryMember = -1;
// The request number of a reminder, a repeated announcement (see remind()). No request has it.
constexpr uint64_t kReminder = 0;
// Shrink::MemberState::left_out, as it is in a `survivors` message, which has a state for each
// member.
constexpr uint8_t kLeftOut = 1;

ProcessId leader_of(const GroupRequest& request) { return std::ranges::min(request.members); }

}  // namespace

GroupResolver::GroupResolver(Messenger& messenger) : messenger_(messenger) {
  messenger_.mailboxes().attach(kNoGroup, *this);
}

GroupResolver::~GroupResolver() {
  messenger_.mailboxes().detach(kNoGroup);
  messenger_.loop().remove(*this);
}

GroupResolver& GroupResolver::of(const Messenger& messenger) {
  return *static_cast<GroupResolver*>(messenger.mailboxes().find(kNoGroup));
}

void GroupResolver::send(ProcessId to, MessageKind kind, RequestId id, Bytes body) {
  messenger_.send(to, kNoGroup, kind, Urgency::urgent, bytes_of(id), body);
}

// The rank to which this one sends the request: the leader, or this host's relay.
ProcessId GroupResolver::contact_for(const GroupRequest& request) const {
  const ProcessId leader = leader_of(request);
  if (roster_.is_local(leader)) return leader;
  const Topology& topology = roster_.topology();
  const ProcessId relay = topology.first_among(topology.own_host(), request.members);
  return relay == messenger_.rank() ? leader : relay;
}

uint64_t GroupResolver::form(GroupRequest request, Seconds timeout, OnFormed on_formed) {
  const uint64_t number = ++last_number_;
  const ProcessId contact = contact_for(request);
  send(contact, MessageKind::join, {number, messenger_.rank()},
       Writer().put(request.parent).put_text(request.name).put_list(request.members).bytes());
  Wait& wait = add_wait(number, std::move(on_formed));
  wait.request = std::move(request);
  wait.contact = contact;
  wait.missing = {contact};
  wait.requested_at = messenger_.failure_log().mark();
  wait.operation.attach(messenger_.loop().pending(), *this, PendingOperation::Kind::blocking);
  wait.operation.start(messenger_.loop().now(), timeout);
  return number;
}

void GroupResolver::expect(uint64_t number, std::string name, GroupId shrunk,
                           std::function<bool(ProcessId)> follows, OnFormed on_formed) {
  unreplaced_[number] = shrunk;
  Wait& wait = add_wait(number, std::move(on_formed));
  wait.request.name = std::move(name);
  wait.follows = std::move(follows);
}

GroupResolver::Wait& GroupResolver::add_wait(uint64_t number, OnFormed on_formed) {
  Wait& wait = waits_[number];
  wait.on_formed = std::move(on_formed);
  messenger_.mailboxes().expect_groups(/*expect=*/true);
  messenger_.loop().activate(*this);
  return wait;
}

void GroupResolver::cancel(uint64_t number, const Failure& failure) {
  const auto wait = waits_.find(number);
  if (wait != waits_.end() && !wait->second.request.members.empty()) {
    send(wait->second.contact, MessageKind::withdraw, {number, messenger_.rank()});
  }
  finish(number, failure);
}

void GroupResolver::cancel_all(const Failure& failure) {
  while (!waits_.empty()) cancel(waits_.begin()->first, failure);
}

void GroupResolver::cancel_subgroups(GroupId parent, const Failure& failure) {
  for (auto wait = waits_.begin(); wait != waits_.end();) {
    const uint64_t number = wait->first;
    if (wait->second.request.parent == parent) cancel(number, failure);
    wait = waits_.upper_bound(number);  // The callback may have ended other waits too.
  }
}

void GroupResolver::finish(uint64_t number, Formed outcome) {
  const auto wait = waits_.extract(number);
  if (!wait) return;
  wait.mapped().operation.end();
  const auto* const membership = std::get_if<Membership>(&outcome);
  const GroupId id = membership != nullptr ? membership->id : kNoGroup;
  if (membership == nullptr && wait.mapped().request.parent != kNoGroup) {
    messenger_.failure_log().note(std::get<Failure>(outcome));
  }
  wait.mapped().on_formed(std::move(outcome));
  if (id != kNoGroup) messenger_.mailboxes().deliver_early(id);
  for (Membership& group : std::exchange(deferred_reminders_, {})) {
    accept(kReminder, group.id, std::move(group.members));
  }
  messenger_.mailboxes().expect_groups(!waits_.empty());
}

void GroupResolver::on_message(ProcessId sender, MessageKind kind, Reader& body) {
  if (kind == MessageKind::shrinking) return shrink_alerts_.on_alert(sender, body);
  if (kind == MessageKind::evict_ack) {
    Reader::require(!roster_.is_local(sender));
    return messenger_.failure_detector().end_with_reset(sender, /*on=*/false);
  }
  const auto id = body.get<RequestId>();
  if (kind == MessageKind::join) return on_join(sender, id, body);
  if (kind == MessageKind::withdraw) {
    const auto relayed = relayed_.extract(id);
    return relayed ? send(leader_of(relayed.mapped()), kind, id) : leader_.on_withdraw(id);
  }
  if (id.rank == messenger_.rank() || id.rank == kEveryMember) {
    return on_answer(sender, kind, id, body);
  }
  // It is an answer for a rank whose relay this one is.
  roster_.require_ranks({id.rank});
  if (kind != MessageKind::waiting) relayed_.erase(id);
  send(id.rank, kind, id, body.rest());
}

void GroupResolver::on_join(ProcessId sender, RequestId id, Reader& body) {
  const Bytes whole = body.rest();
  GroupRequest request{body.get<GroupId>(), body.get_text(), body.get_list<Rank>()};
  roster_.require_ranks(request.members);
  Reader::require(has_rank(request.members, sender) && has_rank(request.members, id.rank));
  messenger_.loop().activate(*this);
  const ProcessId leader = leader_of(request);
  if (leader == messenger_.rank()) return leader_.on_join(sender, id, request);
  // This rank is the relay. From now on the member waits for the leader, not for this rank.
  Reader::require(sender == id.rank);
  messenger_.send(sender, kNoGroup, MessageKind::waiting, Urgency::lazy, bytes_of(id),
                  Writer().put_list(std::vector<Rank>{leader}).bytes());
  send(leader, MessageKind::join, id, whole);
  relayed_.emplace(id, std::move(request));
}

void GroupResolver::on_answer(ProcessId sender, MessageKind kind, RequestId id, Reader& body) {
  const auto leave_if_accepted = [&] {
    if (leaderless_.contains(id.number)) force_leave(sender, leaderless_.at(id.number));
  };
  if (kind == MessageKind::waiting) {
    auto missing = body.get_list<Rank>();
    roster_.require_ranks(missing);
    if (waits_.contains(id.number)) waits_.at(id.number).missing = std::move(missing);
  } else if (kind == MessageKind::evict) {
    const auto shrunk = body.get<GroupId>();
    if (!has_rank(body.get_list<Rank>(), messenger_.rank())) return;
    force_leave(sender, shrunk);
    leave_if_accepted();
    messenger_.send(sender, kNoGroup, MessageKind::evict_ack, Urgency::urgent);
  } else if (kind == MessageKind::not_formed) {
    leave_if_accepted();
    Failure failure = Failure::read(body);
    roster_.require_ranks(failure.ranks);
    finish(id.number, std::move(failure));
  } else {
    Reader::require(kind == MessageKind::formed);
    on_announcement(sender, id, body);
  }
}

void GroupResolver::on_announcement(ProcessId sender, RequestId id, Reader& body) {
  const auto group = body.get<GroupId>();
  auto members = body.get_list<Rank>();
  roster_.require_ranks(members);
  // Gossip brings an announcement to all ranks, also to those outside the group.
  const bool is_member = has_rank(members, messenger_.rank());
  Reader::require(group != kNoGroup && (is_member || id.rank == kEveryMember));
  if (!is_member) return;
  if (const auto shrunk = unreplaced_.find(id.number); shrunk != unreplaced_.end()) {
    const auto wait = waits_.find(id.number);
    if (wait == waits_.end()) {
      force_leave(sender, shrunk->second);
    } else if (!wait->second.follows(sender)) {
      return;
    }
  }
  accept(id.number, group, std::move(members));
}

void GroupResolver::announce(uint64_t number, GroupId id, const std::vector<Rank>& members) {
  const Writer body = Writer().put(RequestId{number, kEveryMember}).put(id).put_list(members);
  messenger_.multicast(members, kNoGroup, MessageKind::formed, body.bytes());
}

void GroupResolver::remind(GroupId id, const std::vector<Rank>& members) {
  // A group without a leader needs no reminder, since each of its members has announced it.
  const auto is_it = [&](const auto& accepted) { return accepted.second == id; };
  if (std::ranges::none_of(leaderless_, is_it)) announce(kReminder, id, members);
}

void GroupResolver::refuse(RequestId request, const Failure& reason) {
  send(request.rank, MessageKind::not_formed, request, to_wire(reason).bytes());
}

void GroupResolver::evict(uint64_t number, GroupId shrunk, const std::vector<Rank>& ranks) {
  if (ranks.empty()) return;
  // Turns resets on. Each rank's `evict_ack` turns them off again.
  for (const ProcessId rank : ranks) messenger_.failure_detector().end_with_reset(rank, true);
  const Writer body = Writer().put(RequestId{number, kEveryMember}).put(shrunk).put_list(ranks);
  messenger_.failure_detector().publish({kNoGroup, MessageKind::evict}, body.bytes());
}

// Makes this rank leave `group`, by handing the group a `survivors` message from `sender` that
// counts nobody.
void GroupResolver::force_leave(ProcessId sender, GroupId group) {
  const Channel* const channel = Channel::find(messenger_, group);
  if (channel == nullptr || !channel->has_member(sender)) return;
  const Writer view = Writer().put_list(std::vector<uint8_t>(channel->size(), kLeftOut));
  messenger_.mailboxes().deliver(sender, {group, MessageKind::survivors}, view.bytes());
}

void GroupResolver::accept(uint64_t number, GroupId id, std::vector<Rank> members) {
  leader_.on_answered(id);
  if (messenger_.mailboxes().find(id) != nullptr) return;
  // A reminder names no request. If this rank still waits for a group of those members, the answer
  // to that request or its failure is yet to come. Look at the reminder after that.
  const auto same = [&](const auto& wait) { return wait.second.request.members == members; };
  if (number == kReminder && std::ranges::any_of(waits_, same)) {
    return deferred_reminders_.push_back({id, {}, std::move(members)});
  }
  if (!waits_.contains(number)) {
    // This rank has given up on the group, but too late: the others count on it. So leave the
    // group, and decline its window (its shared memory).
    messenger_.multicast(members, id, MessageKind::leave);
    return messenger_.transport().decline_window(static_cast<uint64_t>(id));
  }
  const Wait& wait = waits_.at(number);
  if (wait.request.members.empty()) {
    // Every member announces a group without a leader, so that all hear of it even if the first
    // dies halfway through.
    leaderless_[number] = id;
    unreplaced_.erase(number);
    announce(number, id, members);
  }
  finish(number,
         Membership{id, wait.request.display_name(), std::move(members), wait.requested_at});
}

Topics GroupResolver::topics() const {
  return waits_.empty() && relayed_.empty() && leader_.idle() ? 0 : kMessageTopic;
}

// Fails the requests that can no longer be answered.
void GroupResolver::tick(Time /*now*/) {
  leader_.tick();
  std::erase_if(relayed_, [&](const auto& relayed) {
    const auto failure = relayed.second.failure_if_gone(messenger_, leader_of(relayed.second));
    if (failure) refuse(relayed.first, *failure);
    return failure.has_value();
  });
  for (auto next = waits_.begin(); next != waits_.end();) {
    const uint64_t number = next->first;
    if (const GroupRequest& request = next->second.request; !request.members.empty()) {
      // Only the loss of the contact counts here. The leader judges the other members, since one
      // of them may have had its answer and be gone already.
      auto failure = request.failure_if_gone(messenger_, next->second.contact);
      if (!failure) failure = shrink_alerts_.deadlock(request.members, "in " + request.title());
      if (failure) cancel(number, *failure);
    }
    next = waits_.upper_bound(number);
  }
}

uint64_t GroupResolver::number_of(const PendingOperation& operation) const {
  const auto owns = [&](const auto& wait) { return &wait.second.operation == &operation; };
  return std::ranges::find_if(waits_, owns)->first;
}

WaitReport GroupResolver::describe(const PendingOperation& operation) const {
  const Wait& wait = waits_.at(number_of(operation));
  // The lowest rank that waits prints the warning for all.
  const bool lowest = std::ranges::all_of(wait.request.members, [&](ProcessId rank) {
    return rank >= messenger_.rank() || has_rank(wait.missing, rank);
  });
  return {.subject = wait.request.title(), .missing = wait.missing, .warns = lowest};
}

void GroupResolver::on_timeout(PendingOperation& operation) {
  cancel(number_of(operation), operation.timeout_failure());
}

}  // namespace plait
