#pragma once

#include "base/poller.h"
#include "runtime/protocol_stack.h"

namespace plait {

// Tells `plait status` what this rank is doing. Whoever connects to its abstract Unix socket, as
// the same user, gets one packet of JSON; nothing is read. The loop's thread answers, so it works
// while the user's threads are stuck. The event loop's lock guards it, and whoever constructs or
// destroys it holds that lock.
class StatusServer {
 public:
  // Borrows `poller`, `loop` and `stack`. `stack` is null for a rank that is still starting. Such
  // ranks count as one job if they have the same parent process.
  StatusServer(Poller& poller, Loop& loop, ProcessId rank, int size,
               const ProtocolStack* stack = nullptr);
  StatusServer(const StatusServer&) = delete;
  StatusServer& operator=(const StatusServer&) = delete;
  ~StatusServer() { poller_.unwatch(listener_); }

 private:
  Poller& poller_;
  Fd listener_;
};

}  // namespace plait
