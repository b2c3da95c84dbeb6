#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cluster/groups/channel.h"

namespace plait {

// Breaks the deadlock between a rank that shrinks a group (forms a new one of its survivors) and a
// member of that group which still waits for the rank in another group. Callers hold the event
// loop's lock, which guards it.
//
// The shrinking rank sends an alert to each member that has not joined the shrink. The alert lists
// the calls that the rank has issued in the other groups which the two share. A member that waits
// for any further call fails the group in which it waits. Groups without such a wait are left
// alone.
class ShrinkAlerts final : private Loop::Pollable {
 public:
  explicit ShrinkAlerts(Messenger& messenger) : messenger_(messenger) {}
  ~ShrinkAlerts() override { messenger_.loop().remove(*this); }

  // This rank starts to shrink that group. `cause` is the failure that has led to the shrink;
  // without one, no alerts are sent.
  void begin(GroupId shrunk, std::optional<Failure> cause);
  // Sends alerts to `absent`, the ranks that have not joined the shrink, unless this rank's calls
  // are as in the last alert. Call it between begin() and end().
  void alert(GroupId shrunk, std::span<const Rank> absent);
  // The shrink has ended. If no group has formed, the alerts are revoked.
  void end(GroupId shrunk, bool formed);

  void on_alert(ProcessId sender, Reader& body);
  // A PeerError if one of `ranks` is in a shrink that waits for this rank. `wait` ends the error's
  // text, and says where this rank waits, as in 'in forming group "a"'.
  std::optional<Failure> deadlock(std::span<const Rank> ranks, std::string_view wait) const;

 private:
  struct GroupCalls {
    GroupId group;
    IssuedCalls calls;

    bool operator==(const GroupCalls&) const = default;
  };
  struct OwnShrink {
    std::optional<Failure> cause;
    std::optional<std::vector<GroupCalls>> entries = {};  // As last sent.
    std::vector<Rank> alerted = {};                       // The ranks that have had an alert.
  };
  struct Alert {
    Failure cause;
    std::map<GroupId, IssuedCalls> calls;
  };
  using AlertId = std::pair<GroupId, ProcessId>;  // The group that is being shrunk, and by whom.

  bool poll() override { return false; }
  void tick(Time now) override;
  Topics topics() const override { return alerts_.empty() ? 0 : kMessageTopic; }

  void send(ProcessId to, GroupId shrunk, const Failure& cause,
            std::span<const GroupCalls> entries);
  // Null if the alert no longer applies: this rank has closed that group or has joined the shrink,
  // or the sender is gone.
  const Channel* shrunk_group(const AlertId& id) const;
  Failure describe(const AlertId& id, std::string_view wait) const;

  Messenger& messenger_;
  std::map<GroupId, OwnShrink> own_;  // By the group that this rank shrinks.
  std::map<AlertId, Alert> alerts_;   // From other ranks.
};

}  // namespace plait
