// On a new group's lowest rank, matches the members' requests with one another, and answers with
// the group's id, with who is missing, or with a refusal. Callers hold the event loop's lock.

#include "cluster/groups/group_leader.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/text.h"

namespace plait {
namespace {

std::string describe_list(const std::vector<Rank>& ranks) {
  if (std::ranges::is_sorted(ranks)) return describe_ranks(ranks);
  std::string text;
  for (const Rank rank : ranks) text += (text.empty() ? "ranks " : ", ") + std::to_string(rank);
  return text + " in that order";
}

// Whether two requests mean one group but differ on its members or their order.
bool contradict(const GroupRequest& a, const GroupRequest& b) {
  if (a.parent != b.parent || a.name != b.name || a.members == b.members) return false;
  return !a.name.empty() || std::ranges::is_permutation(a.members, b.members);
}

}  // namespace

std::string GroupRequest::display_name() const {
  return name.empty() ? describe_ranks(members) : name;
}

std::string GroupRequest::title() const { return "forming group " + quote(display_name()); }

std::optional<Failure> GroupRequest::failure_if_gone(Messenger& messenger, ProcessId rank) const {
  const Roster& roster = messenger.roster();
  const Channel* const channel = Channel::find(messenger, parent);
  const Departure* const gone = channel ? channel->departure_of_rank(rank) : roster.departure(rank);
  if (gone == nullptr) return std::nullopt;
  const FailureLog& log = messenger.failure_log();
  return log.explain({Failure::Kind::peer, title() + ": " + roster.describe(rank, *gone), {rank}},
                     channel ? channel->formed_at() : log.mark());
}

void GroupLeader::on_join(ProcessId sender, RequestId id, const GroupRequest& request) {
  FormingGroup newcomer{request, {{id.rank, {id, sender}}}};
  if (refuse_if_contradicted(newcomer)) return;
  // The same group may be asked for again before it has formed. Requests then pair up in order.
  auto group = std::ranges::find_if(forming_, [&](const FormingGroup& each) {
    return each.request == request && !each.joined.contains(id.rank);
  });
  if (group == forming_.end()) group = forming_.insert(group, std::move(newcomer));
  group->joined[id.rank] = {id, sender};
  group->changed = true;
  if (group->joined.size() < request.members.size()) return;
  const GroupId formed{hash_mix(static_cast<uint64_t>(messenger_.rank()), ++groups_formed_)};
  if (!request.name.empty()) named_groups_.push_back({request, formed});
  answer(*group, MessageKind::formed, Writer().put(formed).put_list(request.members));
  forming_.erase(group);
}

// A group that is still forming is refused together with the newcomer that contradicts it. One that
// has formed stays as it is. Returns whether the newcomer was refused.
bool GroupLeader::refuse_if_contradicted(const FormingGroup& newcomer) {
  const GroupRequest& request = newcomer.request;
  const auto contradicted = [&](const auto& group) { return contradict(group.request, request); };
  const auto refusal = [&](std::string_view who, const GroupRequest& other) {
    return to_wire(
        Failure{Failure::Kind::mismatch,
                str_format("ranks disagree on the members of group {}\n  {}: {}\n  rank {}: {}",
                           quote(request.display_name()), who, describe_list(other.members),
                           newcomer.joined.begin()->first, describe_list(request.members))});
  };
  if (const auto other = std::ranges::find_if(forming_, contradicted); other != forming_.end()) {
    std::vector<Rank> ranks;
    for (const auto& [rank, unused] : other->joined) ranks.push_back(rank);
    const Writer body = refusal(describe_ranks(ranks), other->request);
    answer(*other, MessageKind::not_formed, body);
    answer(newcomer, MessageKind::not_formed, body);
    forming_.erase(other);
    return true;
  }
  std::erase_if(named_groups_, [&](const NamedGroup& group) {
    return group.answered && messenger_.mailboxes().find(group.id) == nullptr;
  });
  const auto formed = std::ranges::find_if(named_groups_, contradicted);
  if (formed == named_groups_.end()) return false;
  answer(newcomer, MessageKind::not_formed, refusal("as it was formed", formed->request));
  return true;
}

void GroupLeader::on_withdraw(RequestId id) {
  std::erase_if(forming_, [&](FormingGroup& group) {
    if (!group.joined.contains(id.rank) || group.joined.at(id.rank).id != id) return false;
    group.joined.erase(id.rank);
    group.changed = true;
    return group.joined.empty();
  });
}

// A relay is a member that passes on the requests and answers of its host. It gets its own answer
// last, since it may exit as soon as it has that answer.
void GroupLeader::answer(const FormingGroup& group, MessageKind kind, const Writer& body) {
  const Urgency urgency = kind == MessageKind::waiting ? Urgency::lazy : Urgency::urgent;
  for (const bool relayed : {true, false}) {
    for (const auto& [rank, joined] : group.joined) {
      if ((joined.sender != rank) != relayed) continue;
      messenger_.send(joined.sender, kNoGroup, kind, urgency, bytes_of(joined.id), body.bytes());
    }
  }
}

void GroupLeader::on_answered(GroupId group) {
  for (NamedGroup& named : named_groups_) named.answered |= named.id == group;
}

void GroupLeader::tick() {
  std::erase_if(forming_, [&](FormingGroup& group) {
    std::vector<Rank> missing;
    for (const ProcessId rank : group.request.members) {
      if (const auto failure = group.request.failure_if_gone(messenger_, rank)) {
        answer(group, MessageKind::not_formed, to_wire(*failure));
        return true;
      }
      if (!group.joined.contains(rank)) missing.push_back(rank);
    }
    if (group.changed) answer(group, MessageKind::waiting, Writer().put_list(missing));
    group.changed = false;
    return false;
  });
}

}  // namespace plait
