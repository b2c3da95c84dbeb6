#pragma once

#include <array>
#include <memory>
#include <optional>

#include "collective/hosts/hierarchy.h"
#include "group/group_services.h"

namespace plait {

// What one member's collectives run on. Ordered calls (matched by their position) and keyed calls
// (matched by a key) each have a workspace, which is memory shared with the group's members on this
// host, and, if there are other hosts, a Hierarchy, which runs calls between hosts.
//
// Callers hold the event loop's lock, which guards it. As an exception, the thread that has
// reserved the engine stream of the ordered calls may use ordered() without that lock if the group
// is on one host.
class GroupWorkspaces {
 public:
  GroupWorkspaces(const GroupServices& services, Channel& channel);

  bool span_hosts() const { return topology_.host_count() > 1; }  // Needs no lock.

  // Creates the shared memory, or looks whether its creator has sent it. Returns whether the
  // workspaces are open now; call it only until they are. Fails the group if the creator has gone
  // without sending the memory.
  bool open();
  // The process that creates the shared memory.
  ProcessId creator() const { return channel_.members()[creator_]; }
  // These two follow a successful open(), and must not be used for a call after release().
  CollectiveContext& ordered() { return *contexts_[0]; }
  CollectiveContext& keyed() { return *contexts_[1]; }

  void on_message(MemberIndex member, MessageKind kind, Reader& body);
  void tick();

  // The group has closed, so shared memory that has yet to arrive is not wanted.
  void decline();
  // Frees the shared memory and the staging buffers. Needs no lock once no call can run.
  void release();

 private:
  const GroupServices& services_;
  Channel& channel_;
  const Topology topology_;
  const MemberIndex creator_;       // The member with this host's lowest rank.
  std::unique_ptr<Window> window_;  // Holds both workspaces.
  // By CallOrder.
  std::array<std::optional<CollectiveContext>, 2> contexts_;
  std::array<std::optional<Hierarchy>, 2> hierarchies_;
};

}  // namespace plait
