#pragma once

#include <atomic>

#include "group/group_workspaces.h"
#include "group/held_calls.h"
#include "group/keyed_calls.h"
#include "group/ordered_calls.h"
#include "group/point_to_point.h"

namespace plait {

// All unfinished calls of one member of a group, in four sets: collectives matched by their order,
// those matched by a key, sends and receives, and calls held back until the engine has finished
// with their arrays. Advances them, fails them together, and reports what each waits for. Callers
// hold the event loop's lock, except for drained() and for the methods of the four sets that say
// otherwise.
class PendingCalls final : public PendingOperation::Owner {
 public:
  PendingCalls(const GroupServices& services, Channel& channel, GroupWorkspaces& workspaces)
      : ordered(services, channel),
        keyed(services, channel),
        transfers(services, channel),
        held(services, channel),
        channel_(channel),
        workspaces_(workspaces) {}

  OrderedCalls ordered;
  KeyedCalls keyed;
  PointToPoint transfers;
  HeldCalls held;

  // Advances the running calls, and returns whether any made progress. Fails the group if a call
  // needs a member that is gone. GroupWorkspaces::open() must have succeeded.
  bool poll();
  // The kinds of event that can let a call go on.
  Topics topics() const;
  // Lets the running collectives go on for as long as they need not wait.
  void finish_last_steps();
  void fail_all(const Failure& failure);

  // From any thread: whether all sends and all collectives have ended.
  bool drained() const { return drained_.load() && ordered.stream().idle(); }
  // Must follow whatever may have started or ended a call.
  void update_drained();

  // For a shrink, in which survivors form a new group: what this member has issued, and whether a
  // call here cannot end unless `member` issues more than `calls`. `other_steps` is how many steps
  // a pipeline has begun on this group; they count as collectives.
  IssuedCalls issued(uint64_t other_steps) const;
  bool waits_beyond(MemberIndex member, const IssuedCalls& calls, uint64_t other_steps) const;

 private:
  WaitReport describe(const PendingOperation& operation) const override;
  void on_timeout(PendingOperation& call) override { channel_.fail(call.timeout_failure()); }

  Channel& channel_;
  GroupWorkspaces& workspaces_;
  std::atomic<bool> drained_{true};  // Stored under the loop's lock.
};

}  // namespace plait
