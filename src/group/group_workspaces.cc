// Sets up and frees the shared memory on which a group's members on this host run collectives: one
// Window, which holds a workspace for ordered calls (matched by position) and one for keyed calls.
// Each kind has a Hierarchy to run it between hosts, to which this file passes its messages.
// Callers hold the event loop's lock, except for release().

#include "group/group_workspaces.h"

#include <algorithm>

#include "collective/chunk.h"

namespace plait {

GroupWorkspaces::GroupWorkspaces(const GroupServices& services, Channel& channel)
    : services_(services),
      channel_(channel),
      topology_(channel.topology()),
      creator_(std::ranges::min(topology_.local_members(), {},
                                [&](MemberIndex member) { return channel.members()[member]; })) {
  for (size_t order = 0; span_hosts() && order < hierarchies_.size(); ++order) {
    hierarchies_[order].emplace(channel, topology_, static_cast<CallOrder>(order), services.tuning);
  }
}

bool GroupWorkspaces::open() {
  services_.loop().assert_held();
  Messenger& messenger = channel_.messenger();
  const auto peer_of = [&](MemberIndex member) {
    return messenger.roster().peer(channel_.members()[member]);
  };
  const auto size = static_cast<int>(topology_.local_members().size());
  // Beyond two members, a slot (the buffer in which a member publishes data) is divided among the
  // readers. Each share needs room for a few aligned chunks.
  const size_t slot_bytes =
      std::max(services_.tuning.slot_bytes * (size > 2 ? 2 : 1), 2 * kChunkAlignmentBytes * size);
  const Workspace::Layout layout{size, slot_bytes, services_.tuning.fan_in};
  const size_t workspace_bytes = layout.size_bytes();
  const size_t window_bytes = contexts_.size() * workspace_bytes;
  std::vector<PeerId> others;
  for (const MemberIndex member : topology_.local_members()) {
    if (member != channel_.self()) others.push_back(peer_of(member));
  }
  const auto key = static_cast<uint64_t>(channel_.id());
  window_ = creator_ == channel_.self()
                ? messenger.transport().create_window(key, others, window_bytes)
                : messenger.transport().claim_window(key, peer_of(creator_), others, window_bytes);
  if (!window_) {
    if (channel_.departure(creator_) != nullptr) {
      channel_.fail(channel_.blame("forming " + channel_.title(), std::array<Rank, 1>{creator_}));
    }
    return false;
  }
  for (size_t order = 0; order < contexts_.size(); ++order) {
    const Workspace workspace(*window_, window_->data() + order * workspace_bytes,
                              topology_.local_index(channel_.self()), layout);
    Hierarchy* const hierarchy = span_hosts() ? &*hierarchies_[order] : nullptr;
    contexts_[order].emplace(
        CollectiveContext{workspace, services_.pool, services_.tuning, hierarchy});
  }
  return true;
}

void GroupWorkspaces::on_message(MemberIndex member, MessageKind kind, Reader& body) {
  const auto order = static_cast<size_t>(body.get<CallOrder>());
  Reader::require(order < hierarchies_.size() && span_hosts());
  hierarchies_[order]->on_message(member, kind, body,
                                  contexts_[order] ? &contexts_[order]->workspace : nullptr);
}

void GroupWorkspaces::tick() {
  services_.loop().assert_held();
  for (size_t order = 0; span_hosts() && order < contexts_.size(); ++order) {
    hierarchies_[order]->tick(contexts_[order]->workspace);
  }
}

void GroupWorkspaces::decline() {
  if (window_ || creator_ == channel_.self()) return;
  channel_.messenger().transport().decline_window(static_cast<uint64_t>(channel_.id()));
}

void GroupWorkspaces::release() {
  window_.reset();
  for (auto& hierarchy : hierarchies_) hierarchy.reset();
}

}  // namespace plait
