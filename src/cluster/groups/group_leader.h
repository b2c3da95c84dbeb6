#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cluster/groups/channel.h"

namespace plait {

// The group that a rank asks for. Every member must make an equal request.
struct GroupRequest {
  GroupId parent = kNoGroup;  // The group whose subgroup it is, if any.
  std::string name;           // If it is empty, the members alone identify the group.
  std::vector<Rank> members;  // Their ranks in the job.

  bool operator==(const GroupRequest&) const = default;
  // The given name, or one such as "ranks 0-2".
  std::string display_name() const;
  // 'forming group "ranks 0-2"'.
  std::string title() const;
  // A PeerError if `rank`, a member, has exited, has died, is unreachable or has left the parent
  // group.
  std::optional<Failure> failure_if_gone(Messenger& messenger, ProcessId rank) const;
};

// Starts every message about forming a group, and says whose request the message is about.
struct RequestId {
  uint64_t number = 0;  // Unique among that rank's requests.
  ProcessId rank = 0;
  uint32_t unused = 0;

  auto operator<=>(const RequestId&) const = default;
};

// Forms groups on their leader, the member with the lowest rank. It collects the members' requests,
// and answers them all once the group is complete, or cannot form. Part of GroupResolver; callers
// hold the event loop's lock, which guards it.
class GroupLeader {
 public:
  explicit GroupLeader(Messenger& messenger) : messenger_(messenger) {}

  // `sender` gets the answers. It is the member that asks, or a member of the same host that relays
  // for it.
  void on_join(ProcessId sender, RequestId id, const GroupRequest& request);
  void on_withdraw(RequestId id);
  // This rank, as a member, has received the answer for `group`.
  void on_answered(GroupId group);
  // Refuses the groups that can no longer form, and tells the members of the rest who is missing.
  void tick();
  // Whether no group is forming.
  bool idle() const { return forming_.empty(); }

 private:
  struct Joined {
    RequestId id;
    ProcessId sender;
  };
  struct FormingGroup {
    GroupRequest request;
    std::map<ProcessId, Joined> joined;
    bool changed = true;  // Since the last `waiting` message.
  };
  // A formed group whose name is taken for as long as it is open on this rank.
  struct NamedGroup {
    GroupRequest request;
    GroupId id;
    // Set by on_answered(). Until then the group is not open here yet, rather than closed.
    bool answered = false;
  };

  void answer(const FormingGroup& group, MessageKind kind, const Writer& body);
  bool refuse_if_contradicted(const FormingGroup& newcomer);

  Messenger& messenger_;
  std::list<FormingGroup> forming_;
  std::vector<NamedGroup> named_groups_;
  uint64_t groups_formed_ = 0;
};

}  // namespace plait
