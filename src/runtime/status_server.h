#pragma once

#include "base/poller.h"
#include "runtime/launch.h"
#include "runtime/node.h"

namespace plait {

// Tells `plait status` what this rank is doing. Whoever connects to its abstract Unix socket, as
// the same user, gets one packet of JSON; nothing is read. The loop's thread answers, so it works
// while the user's threads are stuck. Needs the loop's lock.
class StatusDesk {
 public:
  // For a rank that is starting. Such ranks count as one job if they have one parent process.
  StatusDesk(Poller& poller, Loop& loop, const Launch& launch);
  // For a job that has formed. Borrows all three.
  StatusDesk(Poller& poller, Loop& loop, Node& node);
  StatusDesk(const StatusDesk&) = delete;
  StatusDesk& operator=(const StatusDesk&) = delete;
  ~StatusDesk() { poller_.unwatch(listener_); }

 private:
  void listen(uint64_t job, Rank rank, int size);
  void answer_all();
  std::string report() const;

  Poller& poller_;
  Loop& loop_;
  Node* const node_;  // Null during the start.
  Fd listener_;
};

}  // namespace plait
