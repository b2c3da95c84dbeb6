// Registers a parameter server's waits as pending operations, so that timeouts, warnings and `plait
// status` name the workers that are late. The server reports about every kTick. protocol.h explains
// joint operations and their leader. All state belongs to the one thread that is in Server::run();
// BlockingWait takes the event loop's lock by itself.

#include <algorithm>
#include <tuple>

#include "base/text.h"
#include "ps/server/server.h"

namespace plait::ps {

// The ranks of the workers that `waiter` is waiting for.
std::vector<Rank> Server::awaited_by(const WorkerState& waiter) const {
  if (leader_ != nullptr) return {leader_->rank};
  std::vector<Rank> late;
  for (const WorkerState& other : workers_) {
    const bool missing =
        waiter.joint_operation ? !other.joint_operation : other.steps == slowest_steps_;
    if (other.phase != Phase::closed && missing) late.push_back(other.rank);
  }
  return late;
}

// Returns whether any worker waits for another. Fails the job if that wait has timed out.
bool Server::report_workers_wait() {
  const Group& group = channel_.group();
  if (!workers_wait_) {
    const auto waiter = std::ranges::find_if(workers_, [&](const WorkerState& worker) {
      return &worker != leader_ && (worker.joint_operation || blocked_in_step(worker));
    });
    if (waiter == workers_.end()) return false;
    idle_wait_.reset();
    watched_ = &*waiter;
    workers_wait_.emplace(channel_.loop(), group.timeout()).omit_call_site();
  }
  const std::vector<Rank> late = awaited_by(*watched_);
  // If this rank's own worker is the late one, the rank is computing, and must not show as waiting.
  const bool is_late = std::ranges::count(late, group.members()[group.rank()]) != 0;
  if (is_late && channel_.loop().now() < workers_wait_->deadline()) return true;
  const auto report = [&] {
    const std::string step = str_format("step {}", watched_->steps);
    return WaitReport{
        .subject = "parameter server",
        .call = watched_->joint_operation.value_or(step),
        .missing = late,
        .who = str_format("rank {}", watched_->rank),
        .warns = store_.context.partition.server == 0};  // One warning for the job is enough.
  };
  if (const auto failure = workers_wait_->check(report, /*interruptible=*/false))
    channel_.fail_and_throw(*failure);
  return true;
}

// The server's wait for the next request. Workers may compute for any time, so it has no deadline.
// It warns only where the server has its own thread, once the user's thread waits for it in
// close().
void Server::report_idle_wait() {
  using Kind = PendingOperation::Kind;
  const CallerState caller = caller_state_.load();
  if (caller == CallerState::working) return;
  const bool serves = caller == CallerState::serving;
  const Kind kind = serves ? Kind::idle : Kind::blocking;
  if (!idle_wait_) idle_wait_.emplace(channel_.loop(), Seconds::max(), kind);
  const auto report = [&] {
    std::vector<Rank> open;
    for (const WorkerState& worker : workers_) {
      if (worker.phase != Phase::closed || !worker.outgoing.empty()) open.push_back(worker.rank);
    }
    return WaitReport{.subject = "parameter server",
                      .call = serves ? "serve()" : "close()",
                      .missing = open,
                      .detail = ", whose tables it serves until they close"};
  };
  std::ignore = idle_wait_->check(report, /*interruptible=*/false);
}

// Call this when `worker` is released from a step or a joint operation.
void Server::end_wait(const WorkerState& worker) {
  if (&worker == watched_) workers_wait_.reset();
}

}  // namespace plait::ps
