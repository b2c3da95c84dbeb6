#include "cluster/shrink_notices.h"

#include <algorithm>

#include "base/text.h"

namespace plait {
namespace {

// So that a message has room for them beside the longest failure.
constexpr size_t kEntriesPerNotice = 1024;

}  // namespace

void ShrinkNotices::begin(GroupId shrunk, std::optional<Failure> cause) {
  std::erase_if(own_, [&](const auto& own) { return messenger_.mailbox(own.first) == nullptr; });
  own_.insert_or_assign(shrunk, OwnShrink{std::move(cause)});
}

void ShrinkNotices::tell(GroupId shrunk, std::span<const Rank> absent) {
  OwnShrink& own = own_.at(shrunk);
  if (!own.cause || absent.empty()) return;
  std::vector<Entry> entries;
  for (const GroupId group : messenger_.groups()) {
    const Channel* const channel = Channel::find(messenger_, group);
    if (channel == nullptr || channel->failure() || channel->served_in_background()) continue;
    entries.push_back({group, channel->issued_calls()});
  }
  if (own.entries == entries) return;
  if (!own.entries) own.told.assign(absent.begin(), absent.end());
  for (const Rank rank : absent) {
    std::vector<Entry> shared = entries;
    std::erase_if(shared, [&](const Entry& entry) {
      return !Channel::find(messenger_, entry.group)->member_of(rank);
    });
    send(rank, shrunk, *own.cause, shared);
  }
  own.entries = std::move(entries);
}

void ShrinkNotices::send(Rank to, GroupId shrunk, const Failure& cause,
                         std::span<const Entry> entries) {
  do {
    const auto part = entries.first(std::min(entries.size(), kEntriesPerNotice));
    entries = entries.subspan(part.size());
    Writer body;
    cause.write(body.put(shrunk));
    body.put_list(std::vector(part.begin(), part.end()));
    messenger_.send(to, kNoGroup, MessageKind::shrinking, Urgency::urgent, body.bytes());
  } while (!entries.empty());
}

// After a success the entry stays, so that notices for the old group count for nothing.
void ShrinkNotices::end(GroupId shrunk, bool formed) {
  if (formed) return;
  for (const Rank rank : own_.at(shrunk).told) {
    messenger_.send(rank, kNoGroup, MessageKind::shrinking, Urgency::urgent, bytes_of(shrunk));
  }
  own_.erase(shrunk);
}

void ShrinkNotices::on_notice(Rank sender, Reader& body) {
  const Key key{body.get<GroupId>(), sender};
  if (body.rest().empty()) {
    heard_.erase(key);
    return;
  }
  Failure cause = Failure::read(body);
  messenger_.require_ranks(cause.ranks);
  const auto entries = body.get_list<Entry>();
  Heard& heard = heard_[key];
  heard.cause = std::move(cause);
  for (const Entry& entry : entries) heard.calls.insert_or_assign(entry.group, entry.calls);
  messenger_.loop().activate(*this);
}

const Channel* ShrinkNotices::shrunk_group(const Key& key) const {
  const Channel* const channel = Channel::find(messenger_, key.first);
  const bool lapsed = channel == nullptr || own_.contains(key.first) ||
                      channel->departure_of_rank(key.second) != nullptr;
  return lapsed ? nullptr : channel;
}

Failure ShrinkNotices::describe(const Key& key, std::string_view wait) const {
  return consequence_of(heard_.at(key).cause,
                        concat(messenger_.roster()[key.second].describe(), " went on to shrink ",
                               shrunk_group(key)->title(), " while rank ", messenger_.rank(),
                               " waited for it ", wait));
}

std::optional<Failure> ShrinkNotices::blocker(std::span<const Rank> ranks,
                                              std::string_view wait) const {
  for (const auto& [key, unused] : heard_) {
    if (shrunk_group(key) != nullptr && std::ranges::find(ranks, key.second) != ranks.end()) {
      return describe(key, wait);
    }
  }
  return std::nullopt;
}

void ShrinkNotices::tick(Time /*now*/) {
  std::erase_if(heard_, [&](const auto& heard) { return shrunk_group(heard.first) == nullptr; });
  for (const auto& [key, heard] : heard_) {
    for (const auto& [group, calls] : heard.calls) {
      Channel* const channel = Channel::find(messenger_, group);
      if (channel == nullptr || channel->failure()) continue;
      const std::optional<Rank> member = channel->member_of(key.second);
      if (member && channel->waits_beyond(*member, calls)) {
        channel->fail(describe(key, "in " + channel->title()));
      }
    }
  }
}

}  // namespace plait
