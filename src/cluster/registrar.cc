#include "cluster/registrar.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/text.h"

namespace plait {
namespace {

std::string describe_list(const std::vector<Rank>& members) {
  if (std::ranges::is_sorted(members)) return describe_ranks(members);
  std::string text;
  for (const Rank rank : members) text += concat(text.empty() ? "ranks " : ", ", rank);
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

std::optional<Failure> GroupRequest::desertion(const Messenger& messenger, Rank rank) const {
  const Channel* const channel = Channel::find(messenger, parent);
  const Departure* const departure =
      channel != nullptr ? channel->departure_of_rank(rank) : messenger.departure(rank);
  if (departure == nullptr) return std::nullopt;
  return messenger.failures().explain(
      {Failure::Kind::peer, title() + ": " + messenger.describe(rank, *departure), {rank}},
      channel != nullptr ? channel->formed_at() : messenger.failures().mark());
}

void Registrar::on_join(Rank sender, RequestId ticket, GroupRequest request) {
  const Seat seat{ticket, sender};
  Gathering newcomer{std::move(request), {{ticket.member, seat}}};
  if (refuse_if_contradicted(newcomer)) return;
  // The same group may be asked for again before it has formed: requests pair up in order.
  auto gathering = std::ranges::find_if(gatherings_, [&](const Gathering& open) {
    return open.request.parent == newcomer.request.parent &&
           open.request.name == newcomer.request.name &&
           open.request.members == newcomer.request.members && !open.seats.contains(ticket.member);
  });
  if (gathering == gatherings_.end()) {
    gathering = gatherings_.insert(gatherings_.end(), std::move(newcomer));
  }
  gathering->seats[ticket.member] = seat;
  gathering->changed = true;
  if (gathering->seats.size() < gathering->request.members.size()) return;
  complete(*gathering);
  gatherings_.erase(gathering);
}

bool Registrar::refuse_if_contradicted(const Gathering& newcomer) {
  const GroupRequest& request = newcomer.request;
  const auto refusal = [&](std::string_view who, const GroupRequest& other) {
    return Failure{Failure::Kind::mismatch,
                   concat("ranks disagree on the members of group ", quote(request.display_name()),
                          "\n  ", who, ": ", describe_list(other.members), "\n  rank ",
                          newcomer.seats.begin()->first, ": ", describe_list(request.members))};
  };
  const auto rival = std::ranges::find_if(
      gatherings_, [&](const Gathering& open) { return contradict(open.request, request); });
  if (rival != gatherings_.end()) {
    std::vector<Rank> joined;
    for (const auto& [rank, seat] : rival->seats) joined.push_back(rank);
    const Failure failure = refusal(describe_ranks(joined), rival->request);
    refuse(*rival, failure);
    refuse(newcomer, failure);
    gatherings_.erase(rival);
    return true;
  }
  for (auto group = named_groups_.begin(); group != named_groups_.end();) {
    if (group->seen_open && messenger_.mailbox(group->id) == nullptr) {
      group = named_groups_.erase(group);
    } else if (contradict(group->request, request)) {
      refuse(newcomer, refusal("as it was formed", group->request));
      return true;
    } else {
      ++group;
    }
  }
  return false;
}

void Registrar::on_withdraw(RequestId ticket) {
  std::erase_if(gatherings_, [&](Gathering& gathering) {
    const auto joined = gathering.seats.find(ticket.member);
    if (joined == gathering.seats.end() || joined->second.ticket != ticket) return false;
    gathering.seats.erase(joined);
    gathering.changed = true;
    return gathering.seats.empty();
  });
}

void Registrar::complete(const Gathering& gathering) {
  const GroupId id{hash_mix(static_cast<uint64_t>(messenger_.rank()), ++groups_formed_)};
  if (!gathering.request.name.empty()) named_groups_.push_back({gathering.request, id});
  answer(gathering, MessageKind::formed, Urgency::urgent,
         Writer().put(id).put_list(gathering.request.members).bytes());
}

// A deputy gets its own answer last, since it may end as soon as it has it.
void Registrar::answer(const Gathering& gathering, MessageKind kind, Urgency urgency, Bytes body) {
  for (const bool relayed : {true, false}) {
    for (const auto& [rank, seat] : gathering.seats) {
      if ((seat.sender != rank) != relayed) continue;
      messenger_.send(seat.sender, kNoGroup, kind, urgency, bytes_of(seat.ticket), body);
    }
  }
}

void Registrar::on_answered(GroupId id) {
  for (NamedGroup& group : named_groups_) group.seen_open |= group.id == id;
}

void Registrar::refuse(const Gathering& gathering, const Failure& failure) {
  Writer body;
  failure.write(body);
  answer(gathering, MessageKind::not_formed, Urgency::urgent, body.bytes());
}

void Registrar::tick() {
  std::erase_if(gatherings_, [&](Gathering& gathering) {
    std::vector<Rank> missing;
    for (const Rank rank : gathering.request.members) {
      if (const auto failure = gathering.request.desertion(messenger_, rank)) {
        refuse(gathering, *failure);
        return true;
      }
      if (!gathering.seats.contains(rank)) missing.push_back(rank);
    }
    if (!std::exchange(gathering.changed, false)) return false;
    answer(gathering, MessageKind::waiting, Urgency::lazy, Writer().put_list(missing).bytes());
    return false;
  });
}

}  // namespace plait
