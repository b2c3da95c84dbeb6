#pragma once

#include <atomic>
#include <optional>

#include "base/blocking_wait.h"
#include "ps/job_channel.h"
#include "ps/server/server.h"

namespace plait::ps {

// Runs a Server on a thread, and registers its waits, so that timeouts, warnings and `plait status`
// name the workers that are late. All state belongs to the one thread that is in run(), so there is
// no lock; only set_caller_state() may be called from another.
class BlockingServer {
 public:
  // What the user's thread does while the server runs.
  enum class CallerState : uint8_t {
    serving,    // It is the thread in run().
    working,    // It runs the user's program, and the server has a thread of its own.
    closing,    // It waits for the server's thread to end.
    destroyed,  // It is ending the job, so the server's thread must end at once.
  };

  // Borrows its arguments.
  BlockingServer(JobChannel& channel, const ShardContext& shards,
                 const std::atomic<Seconds>& timeout);

  void set_caller_state(CallerState state);

  // Blocks and serves. Returns true at the end of a barrier if `until_barrier`, and false once all
  // workers have closed. If it throws, the job is over on this rank.
  bool run(bool until_barrier);

 private:
  void serve(Link& link, const std::function<bool()>& finished);
  void leave(const std::exception& error);
  bool report_workers_wait(Link& link);
  void report_idle_wait(Link& link);
  std::vector<Rank> ranks_of(const Link& link, const std::vector<size_t>& workers) const;

  JobChannel& channel_;
  const std::atomic<Seconds>& timeout_;
  Server server_;
  std::atomic<CallerState> caller_state_{CallerState::serving};
  std::optional<BlockingWait> workers_wait_;
  std::pair<size_t, uint64_t> watched_;    // The worker and the progress of workers_wait_.
  std::optional<BlockingWait> idle_wait_;  // Exists while no worker requests or waits for anything.
};

}  // namespace plait::ps
