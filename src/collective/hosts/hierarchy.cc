// Runs one collective at a time in a group that spans hosts: first the check that all members have
// made the same call, then the data. Also works out whom that call waits for, and whether it needs
// a member that is gone (has died or left, and so has a Departure). Callers hold the event loop's
// lock.

#include "collective/hosts/hierarchy.h"

#include <algorithm>

namespace plait {

Coroutine<bool> Hierarchy::attempt(CollectiveContext& context, const Call& call,
                                   uint32_t sequence) {
  gone_at_start_ = !channel_.gone().empty();
  probe_.begin(call.fingerprint(sequence), call.data.count);
  const HierarchicalCall collective{call,    sequence, channel_.self(), channel_.size(), topology_,
                                    context, lanes_,   staging_,        compressed_};
  const Agreement agreement = co_await agree_across_hosts(collective);
  if (agreement == Agreement::agreed) {
    Coroutine<bool> rest =
        reduces(call.operation) ? reduce_across_hosts(collective) : move_across_hosts(collective);
    co_await rest;
  }
  probe_.end();
  co_return agreement != Agreement::differs;
}

void Hierarchy::on_message(MemberIndex member, MessageKind kind, Reader& body,
                           const Workspace* workspace) {
  if (handler_of(kind) == MessageHandler::leader_streams) {
    return lanes_.on_message(member, kind, body);
  }
  probe_.on_message(member, kind, body, awaited(workspace));
  // Another member waits in a call that this member has yet to begin. Nobody can have finished that
  // call, so it needs the members that are gone. Only this member knows that, so it fails the
  // group.
  if (probe_.is_awaited() && !channel_.gone().empty()) {
    channel_.fail(channel_.blame("a collective of " + channel_.title(), channel_.gone()));
  }
}

// The members that this one waits for directly, on its streams or in its host's workspace (shared
// memory). Sorted.
std::vector<Rank> Hierarchy::awaited(const Workspace* workspace) const {
  std::vector<Rank> members = lanes_.awaited();
  if (workspace != nullptr) {
    for (const int index : workspace->missing())
      members.push_back(topology_.local_members()[index]);
  }
  std::ranges::sort(members);
  members.erase(std::unique(members.begin(), members.end()), members.end());
  return members;
}

std::vector<Straggler> Hierarchy::stragglers(const Workspace& workspace) const {
  const std::vector<Rank> members = awaited(&workspace);
  std::vector<Straggler> found = probe_.stragglers(members);
  if (!found.empty()) return found;
  for (const MemberIndex member : members) found.push_back({member});
  return found;
}

bool Hierarchy::peer_lost(const Workspace& workspace) const {
  // A member that was gone before this one began the call cannot have finished it.
  if (gone_at_start_) return true;
  const std::vector<Rank> members = awaited(&workspace);
  if (std::ranges::any_of(
          members, [&](MemberIndex member) { return channel_.departure(member) != nullptr; })) {
    return true;
  }
  // A silent partner may never have heard of the group, if the member that was to tell it has died.
  return probe_.has_gone_quiet(members) &&
         std::ranges::any_of(channel_.gone(), [&](MemberIndex member) {
           return !channel_.departure(member)->intended();
         });
}

}  // namespace plait
