// The part of Server that tells the registry of pending operations who waits for whom.

#include <algorithm>
#include <tuple>

#include "base/text.h"
#include "ps/server.h"

namespace plait::ps {

void Server::check_waits() {
  if (watch_waiting_workers()) {
    silence_.reset();
  } else {
    watch_silence();
  }
}

// Ranks of the world.
std::vector<Rank> Server::awaited_by(const Session& waiter) const {
  if (leader_ != nullptr) return link_.ranks_of({&leader_->peer, 1});
  uint64_t slowest = UINT64_MAX;
  for (const Session& session : sessions_) {
    if (session.phase != Phase::closed) slowest = std::min(slowest, session.steps);
  }
  std::vector<Rank> late;
  for (const Session& other : sessions_) {
    const bool missing = waiter.call ? !other.call : other.steps == slowest;
    if (other.phase != Phase::closed && missing) late.push_back(other.peer);
  }
  return link_.ranks_of(late);
}

// Returns whether any worker waits for another.
bool Server::watch_waiting_workers() {
  const Group& group = link_.group();
  if (!workers_wait_) {
    const auto waiter = std::ranges::find_if(sessions_, [&](const Session& session) {
      return &session != leader_ && (session.call || blocked_in_step(session));
    });
    if (waiter == sessions_.end()) return false;
    watched_ = &*waiter;
    workers_wait_.emplace(link_.loop(), group.timeout());
  }
  const std::vector<Rank> late = awaited_by(*watched_);
  // A rank whose own worker is late is at work, and must not be shown as waiting.
  const bool is_late = std::ranges::count(late, group.members()[group.rank()]) != 0;
  if (is_late && link_.loop().now() < workers_wait_->deadline()) return true;
  const auto report = [&] {
    return WaitReport{.subject = "parameter server",
                      .call = watched_->call.value_or(concat("step ", watched_->steps)),
                      .missing = late,
                      .who = concat("rank ", group.members()[watched_->peer]),
                      .warns = workshop_.slice.server == 0};
  };
  if (const std::optional<Failure> failure = workers_wait_->check(report, false)) {
    link_.fail(*failure);
    link_.throw_if_failed();
  }
  return true;
}

// Workers may compute for any time, so this has no deadline. It warns only a rank that has ended
// its own work.
void Server::watch_silence() {
  using Kind = PendingOperation::Kind;
  const Caller caller = caller_.load();
  if (caller == Caller::works) return;
  const bool serves = caller == Caller::serves;
  if (!silence_)
    silence_.emplace(link_.loop(), Seconds::max(), serves ? Kind::idle : Kind::blocking);
  const auto report = [&] {
    std::vector<Rank> open;
    for (const Session& session : sessions_) {
      if (session.phase != Phase::closed || !session.outgoing.empty()) open.push_back(session.peer);
    }
    return WaitReport{.subject = "parameter server",
                      .call = serves ? "serve()" : "close()",
                      .missing = link_.ranks_of(open),
                      .detail = ", whose tables it serves until they close"};
  };
  std::ignore = silence_->check(report, false);
}

void Server::end_wait(const Session& session) {
  if (&session == watched_) workers_wait_.reset();
}

void Server::end_waits() {
  workers_wait_.reset();
  silence_.reset();
}

}  // namespace plait::ps
