#include "cluster/resolver.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace plait {
namespace {

// Stands for the member in the ticket of a group without a leader.
constexpr Rank kEveryMember = -1;
// As in a `survivors` message.
constexpr uint8_t kLeftOut = 1;

Rank leader_of(const GroupRequest& request) { return std::ranges::min(request.members); }

bool contains(const std::vector<Rank>& ranks, Rank rank) {
  return std::ranges::find(ranks, rank) != ranks.end();
}

}  // namespace

Resolver::Resolver(Messenger& messenger) : messenger_(messenger), registrar_(messenger) {
  messenger_.attach(kNoGroup, *this);
}

Resolver::~Resolver() {
  messenger_.detach(kNoGroup);
  messenger_.loop().remove(*this);
}

Resolver& Resolver::of(const Messenger& messenger) {
  return *static_cast<Resolver*>(messenger.mailbox(kNoGroup));
}

Rank Resolver::contact_for(const GroupRequest& request) const {
  const Sites& sites = messenger_.sites();
  const Rank leader = leader_of(request);
  const int site = sites.of(messenger_.rank());
  if (sites.of(leader) == site) return leader;
  const Rank deputy = sites.first_among(site, request.members);
  return deputy == messenger_.rank() ? leader : deputy;
}

uint64_t Resolver::form(GroupRequest request, Seconds timeout, OnFormed on_formed) {
  const uint64_t ticket = ++last_ticket_;
  const Rank contact = contact_for(request);
  messenger_.send(
      contact, kNoGroup, MessageKind::join, Urgency::urgent,
      bytes_of(RequestId{ticket, messenger_.rank()}),
      Writer().put(request.parent).put_text(request.name).put_list(request.members).bytes());
  expect(ticket, {}, std::move(on_formed));
  Wait& wait = waits_.at(ticket);
  wait.request = std::move(request);
  wait.contact = contact;
  wait.missing = {contact};
  wait.requested_at = messenger_.failures().mark();
  wait.operation.attach(messenger_.loop().pending(), *this, PendingOperation::Kind::blocking);
  wait.operation.start(messenger_.loop().now(), timeout);
  return ticket;
}

void Resolver::expect(uint64_t ticket, std::string name, OnFormed on_formed) {
  Wait& wait = waits_[ticket];
  wait.request.name = std::move(name);
  wait.on_formed = std::move(on_formed);
  messenger_.expect_groups(true);
  messenger_.loop().activate(*this);
}

void Resolver::announce(uint64_t ticket, GroupId id, const std::vector<Rank>& members) {
  on_formed(ticket, id, members);
}

void Resolver::cancel(uint64_t ticket, const Failure& failure) {
  const auto wait = waits_.find(ticket);
  if (wait == waits_.end()) return;
  if (!wait->second.request.members.empty()) {
    messenger_.send(wait->second.contact, kNoGroup, MessageKind::withdraw, Urgency::urgent,
                    bytes_of(RequestId{ticket, messenger_.rank()}));
  }
  finish(ticket, failure);
}

void Resolver::cancel_all(const Failure& failure) {
  while (!waits_.empty()) cancel(waits_.begin()->first, failure);
}

void Resolver::cancel_subgroups(GroupId parent, const Failure& failure) {
  for (auto wait = waits_.begin(); wait != waits_.end();) {
    const uint64_t ticket = wait->first;
    if (wait->second.request.parent == parent) cancel(ticket, failure);
    wait = waits_.upper_bound(ticket);
  }
}

void Resolver::finish(uint64_t ticket, Formed outcome) {
  const auto wait = waits_.extract(ticket);
  if (!wait) return;
  wait.mapped().operation.end();
  const auto* const membership = std::get_if<Membership>(&outcome);
  const GroupId id = membership != nullptr ? membership->id : kNoGroup;
  if (membership == nullptr && wait.mapped().request.parent != kNoGroup) {
    messenger_.failures().note(std::get<Failure>(outcome));
  }
  wait.mapped().on_formed(std::move(outcome));
  if (id != kNoGroup) messenger_.deliver_early(id);
  for (Membership& group : std::exchange(reminders_, {})) {
    on_formed(0, group.id, std::move(group.members));
  }
  messenger_.expect_groups(!waits_.empty());
}

void Resolver::on_join(Rank sender, RequestId ticket, Reader& body) {
  const Bytes whole = body.rest();
  GroupRequest request{body.get<GroupId>(), body.get_text(), body.get_list<Rank>()};
  messenger_.require_ranks(request.members);
  Reader::require(contains(request.members, sender) && contains(request.members, ticket.member));
  messenger_.loop().activate(*this);
  const Rank leader = leader_of(request);
  if (leader == messenger_.rank()) return registrar_.on_join(sender, ticket, std::move(request));
  Reader::require(sender == ticket.member);
  messenger_.send(sender, kNoGroup, MessageKind::waiting, Urgency::lazy, bytes_of(ticket),
                  Writer().put_list(std::vector{leader}).bytes());
  messenger_.send(leader, kNoGroup, MessageKind::join, Urgency::urgent, bytes_of(ticket), whole);
  errands_.emplace(ticket, std::move(request));
}

void Resolver::on_withdraw(RequestId ticket) {
  const auto errand = errands_.extract(ticket);
  if (!errand) return registrar_.on_withdraw(ticket);
  messenger_.send(leader_of(errand.mapped()), kNoGroup, MessageKind::withdraw, Urgency::urgent,
                  bytes_of(ticket));
}

void Resolver::on_message(Rank sender, MessageKind kind, Reader& body) {
  if (kind == MessageKind::shrinking) return shrink_notices_.on_notice(sender, body);
  if (kind == MessageKind::turned_out_heard) {
    Reader::require(messenger_.sites().of(sender) != messenger_.sites().of(messenger_.rank()));
    return messenger_.end_with_reset(sender, false);
  }
  const auto head = body.get<RequestId>();
  const uint64_t ticket = head.number;
  if (kind == MessageKind::join) {
    on_join(sender, head, body);
  } else if (kind == MessageKind::withdraw) {
    on_withdraw(head);
  } else if (head.member != messenger_.rank() && head.member != kEveryMember) {
    messenger_.require_ranks({head.member});
    if (kind != MessageKind::waiting) errands_.erase(head);
    messenger_.send(head.member, kNoGroup, kind, Urgency::urgent, bytes_of(head), body.rest());
  } else if (kind == MessageKind::waiting) {
    auto missing = body.get_list<Rank>();
    messenger_.require_ranks(missing);
    if (waits_.contains(ticket)) waits_.at(ticket).missing = std::move(missing);
  } else if (kind == MessageKind::turned_out) {
    const auto shrunk = body.get<GroupId>();
    if (!contains(body.get_list<Rank>(), messenger_.rank())) return;
    leave_out(sender, shrunk);
    on_turned_out(sender, ticket);
    messenger_.send(sender, kNoGroup, MessageKind::turned_out_heard, Urgency::urgent);
  } else if (kind == MessageKind::not_formed) {
    on_turned_out(sender, ticket);
    Failure failure = Failure::read(body);
    messenger_.require_ranks(failure.ranks);
    finish(ticket, std::move(failure));
  } else {
    const auto id = body.get<GroupId>();
    auto members = body.get_list<Rank>();
    messenger_.require_ranks(members);
    const bool is_member = contains(members, messenger_.rank());
    Reader::require(kind == MessageKind::formed && id != kNoGroup &&
                    (is_member || head.member == kEveryMember));
    if (is_member) on_formed(ticket, id, std::move(members));
  }
}

void Resolver::remind(GroupId id, const std::vector<Rank>& members) {
  // Every member has passed such a group on already.
  if (std::ranges::any_of(announced_, [&](const auto& group) { return group.second.id == id; })) {
    return;
  }
  messenger_.tell(members, kNoGroup, MessageKind::formed,
                  Writer().put(RequestId{0, kEveryMember}).put(id).put_list(members).bytes());
}

void Resolver::turn_out(uint64_t ticket, Rank rank, const Failure& reason) {
  Writer body;
  reason.write(body);
  messenger_.send(rank, kNoGroup, MessageKind::not_formed, Urgency::urgent,
                  bytes_of(RequestId{ticket, rank}), body.bytes());
}

void Resolver::turn_out_remote(uint64_t ticket, GroupId shrunk, const std::vector<Rank>& ranks) {
  if (ranks.empty()) return;
  for (const Rank rank : ranks) messenger_.end_with_reset(rank, true);
  messenger_.publish(
      MessageKind::turned_out,
      Writer().put(RequestId{ticket, kEveryMember}).put(shrunk).put_list(ranks).bytes());
}

void Resolver::on_turned_out(Rank sender, uint64_t ticket) {
  const auto group = announced_.find(ticket);
  if (group != announced_.end()) leave_out(sender, group->second.id);
}

// The group takes it as a view without this rank.
void Resolver::leave_out(Rank sender, GroupId group) {
  const Channel* const channel = Channel::find(messenger_, group);
  if (channel == nullptr || !channel->member_of(sender)) return;
  const Writer nobody = Writer().put_list(std::vector<uint8_t>(channel->size(), kLeftOut));
  Reader view(nobody.bytes());
  messenger_.mailbox(group)->on_message(sender, MessageKind::survivors, view);
}

void Resolver::on_formed(uint64_t ticket, GroupId id, std::vector<Rank> members) {
  registrar_.on_answered(id);
  if (messenger_.mailbox(id) != nullptr) return;
  const auto wait = waits_.find(ticket);
  // A reminder has no ticket. If this rank still waits, its answer or its failure is yet to come.
  const auto same = [&](const auto& open) { return open.second.request.members == members; };
  if (ticket == 0 && std::ranges::any_of(waits_, same)) {
    reminders_.push_back({id, {}, std::move(members)});
    return;
  }
  if (wait == waits_.end()) {
    // This rank gave up just too late, and the others count on it.
    messenger_.tell(members, id, MessageKind::leave);
    messenger_.transport().decline_window(static_cast<uint64_t>(id));
    return;
  }
  const GroupRequest& request = wait->second.request;
  if (request.members.empty()) {
    announced_[ticket] = {id, {}, members};
    // Passed on, so that all hear of it even if the one who announced it dies halfway.
    messenger_.tell(
        members, kNoGroup, MessageKind::formed,
        Writer().put(RequestId{ticket, kEveryMember}).put(id).put_list(members).bytes());
  }
  finish(ticket,
         Membership{id, request.display_name(), std::move(members), wait->second.requested_at});
}

Topics Resolver::topics() const {
  return waits_.empty() && errands_.empty() && registrar_.idle() ? 0 : kMessageTopic;
}

void Resolver::tick(Time /*now*/) {
  registrar_.tick();
  std::erase_if(errands_, [&](const auto& errand) {
    const auto& [ticket, request] = errand;
    const std::optional<Failure> failure = request.desertion(messenger_, leader_of(request));
    if (!failure) return false;
    Writer body;
    failure->write(body);
    messenger_.send(ticket.member, kNoGroup, MessageKind::not_formed, Urgency::urgent,
                    bytes_of(ticket), body.bytes());
    return true;
  });
  for (auto wait = waits_.begin(); wait != waits_.end();) {
    const uint64_t ticket = wait->first;
    if (!wait->second.request.members.empty()) check(ticket, wait->second);
    wait = waits_.upper_bound(ticket);
  }
}

void Resolver::check(uint64_t ticket, const Wait& wait) {
  // Only the leader can judge the others: one may have had its answer and be gone already.
  if (const auto failure = wait.request.desertion(messenger_, wait.contact)) {
    return cancel(ticket, *failure);
  }
  const std::string where = "in " + wait.request.title();
  if (const auto failure = shrink_notices_.blocker(wait.request.members, where)) {
    return cancel(ticket, *failure);
  }
}

uint64_t Resolver::ticket_of(const PendingOperation& operation) const {
  const auto owns = [&](const auto& wait) { return &wait.second.operation == &operation; };
  return std::ranges::find_if(waits_, owns)->first;
}

WaitReport Resolver::describe(const PendingOperation& operation) const {
  const Wait& wait = waits_.at(ticket_of(operation));
  // The lowest rank that waits speaks for all.
  const bool lowest = std::ranges::all_of(wait.request.members, [&](Rank rank) {
    return rank >= messenger_.rank() || contains(wait.missing, rank);
  });
  return {.subject = wait.request.title(), .missing = wait.missing, .warns = lowest};
}

void Resolver::on_timeout(PendingOperation& operation) {
  cancel(ticket_of(operation), operation.timeout_failure());
}

}  // namespace plait
