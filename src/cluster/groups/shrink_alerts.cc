// Breaks the deadlock in which one rank waits for a member to join its shrink of a group, while
// that member waits for the rank in another group. (In a shrink, a failed group's survivors form a
// new group.) The shrinking rank sends alerts that list the calls it has issued, and a receiver
// that waits for a further call fails that wait. Callers hold the event loop's lock.

#include "cluster/groups/shrink_alerts.h"

#include <algorithm>

#include "base/text.h"

namespace plait {
namespace {

// This many entries fit in one message, together with the longest failure.
constexpr size_t kEntriesPerAlert = 1024;

}  // namespace

void ShrinkAlerts::begin(GroupId shrunk, std::optional<Failure> cause) {
  std::erase_if(own_,
                [&](const auto& own) { return messenger_.mailboxes().find(own.first) == nullptr; });
  own_.insert_or_assign(shrunk, OwnShrink{std::move(cause)});
}

void ShrinkAlerts::alert(GroupId shrunk, std::span<const Rank> absent) {
  OwnShrink& own = own_.at(shrunk);
  if (!own.cause || absent.empty()) return;
  std::vector<GroupCalls> entries;
  for (const Channel* channel : Channel::healthy(messenger_)) {
    entries.push_back({channel->id(), channel->delegate().issued_calls()});
  }
  if (own.entries == entries) return;
  if (!own.entries) own.alerted.assign(absent.begin(), absent.end());
  for (const ProcessId rank : absent) {
    std::vector<GroupCalls> shared = entries;
    std::erase_if(shared, [&](const GroupCalls& entry) {
      return !Channel::find(messenger_, entry.group)->has_member(rank);
    });
    send(rank, shrunk, *own.cause, shared);
  }
  own.entries = std::move(entries);
}

void ShrinkAlerts::send(ProcessId to, GroupId shrunk, const Failure& cause,
                        std::span<const GroupCalls> entries) {
  do {
    const auto part = entries.first(std::min(entries.size(), kEntriesPerAlert));
    entries = entries.subspan(part.size());
    Writer body;
    cause.write(body.put(shrunk));
    body.put_list(std::vector(part.begin(), part.end()));
    messenger_.send(to, kNoGroup, MessageKind::shrinking, Urgency::urgent, body.bytes());
  } while (!entries.empty());
}

// After a success the entry in `own_` stays, so that late alerts about the old group are ignored.
void ShrinkAlerts::end(GroupId shrunk, bool formed) {
  if (formed) return;
  for (const ProcessId rank : own_.at(shrunk).alerted) {
    messenger_.send(rank, kNoGroup, MessageKind::shrinking, Urgency::urgent, bytes_of(shrunk));
  }
  own_.erase(shrunk);
}

void ShrinkAlerts::on_alert(ProcessId sender, Reader& body) {
  const AlertId id{body.get<GroupId>(), sender};
  if (body.rest().empty()) {  // The sender's shrink has failed.
    alerts_.erase(id);
    return;
  }
  Failure cause = Failure::read(body);
  messenger_.roster().require_ranks(cause.ranks);
  const auto entries = body.get_list<GroupCalls>();
  Alert& received = alerts_[id];
  received.cause = std::move(cause);
  for (const GroupCalls& entry : entries) received.calls.insert_or_assign(entry.group, entry.calls);
  messenger_.loop().activate(*this);
}

const Channel* ShrinkAlerts::shrunk_group(const AlertId& id) const {
  const Channel* const channel = Channel::find(messenger_, id.first);
  const bool lapsed = channel == nullptr || own_.contains(id.first) ||
                      channel->departure_of_rank(id.second) != nullptr;
  return lapsed ? nullptr : channel;
}

Failure ShrinkAlerts::describe(const AlertId& id, std::string_view wait) const {
  return consequence_of(alerts_.at(id).cause,
                        str_format("{} went on to shrink {} while rank {} waited for it {}",
                                   messenger_.roster()[id.second].describe(),
                                   shrunk_group(id)->title(), messenger_.rank(), wait));
}

std::optional<Failure> ShrinkAlerts::deadlock(std::span<const Rank> ranks,
                                              std::string_view wait) const {
  for (const auto& [id, unused] : alerts_) {
    if (shrunk_group(id) != nullptr && has_rank(ranks, id.second)) return describe(id, wait);
  }
  return std::nullopt;
}

void ShrinkAlerts::tick(Time /*now*/) {
  std::erase_if(alerts_,
                [&](const auto& received) { return shrunk_group(received.first) == nullptr; });
  for (const auto& [id, received] : alerts_) {
    for (const auto& [group, calls] : received.calls) {
      Channel* const channel = Channel::find(messenger_, group);
      if (channel == nullptr || channel->has_failed() || !channel->has_member(id.second)) continue;
      if (channel->delegate().waits_beyond(channel->member_of(id.second), calls)) {
        channel->fail(describe(id, "in " + channel->title()));
      }
    }
  }
}

}  // namespace plait
