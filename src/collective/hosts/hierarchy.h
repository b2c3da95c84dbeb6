#pragma once

#include "collective/hosts/hierarchical_call.h"
#include "collective/hosts/straggler_probe.h"

namespace plait {

// Runs the collectives of one CallOrder (with or without a key), one at a time, in a group that
// spans hosts, and knows whom the running call waits for. It keeps what outlives a call: the
// streams to other hosts, the straggler probe and the staging buffers. Callers hold the event
// loop's lock, which guards it.
class Hierarchy {
 public:
  // Borrows `channel`, `topology` and `tuning`.
  Hierarchy(Channel& channel, const Topology& topology, CallOrder order, const Tuning& tuning)
      : channel_(channel),
        topology_(topology),
        lanes_(channel, order, tuning),
        probe_(channel, order) {}

  // As attempt() in algorithms.h: returns false if the members have not all made the same call.
  Coroutine<bool> attempt(CollectiveContext& context, const Call& call, uint32_t sequence);

  // `workspace` is null while the group is still forming on this member.
  void on_message(MemberIndex member, MessageKind kind, Reader& body, const Workspace* workspace);
  void tick(const Workspace& workspace) { probe_.tick(awaited(&workspace)); }
  // Who holds up the running call, as far as is known. Sorted by member.
  std::vector<Straggler> stragglers(const Workspace& workspace) const;
  // Whether the running call needs one of the members that are gone (have died or left). It does
  // not need one that went after doing its part.
  bool peer_lost(const Workspace& workspace) const;

 private:
  std::vector<Rank> awaited(const Workspace* workspace) const;

  Channel& channel_;
  const Topology& topology_;
  Lanes lanes_;
  StragglerProbe probe_;
  SegmentBuffers staging_;
  SegmentBuffers compressed_;
  bool gone_at_start_ = false;  // A member was gone when the running call began.
};

}  // namespace plait
