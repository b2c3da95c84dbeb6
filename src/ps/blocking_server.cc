// A parameter server's main loop, and the reports of its waits, which it makes about every kTick.
// All state belongs to the one thread that is in run(); BlockingWait takes the event loop's lock by
// itself.

#include "ps/blocking_server.h"

#include <algorithm>
#include <tuple>

#include "base/scope_exit.h"
#include "base/text.h"

namespace plait::ps {
namespace {

// Takes in the messages that have arrived: releasing the event loop's lock runs one pass, or
// "turn", of the loop.
void turn_once(Loop& loop) { const Loop::Lock access(loop); }

}  // namespace

BlockingServer::BlockingServer(JobChannel& channel, const ShardContext& shards,
                               const std::atomic<Seconds>& timeout)
    : channel_(channel),
      timeout_(timeout),
      server_(channel.node().network(Role::server), channel, channel.node().map(), shards,
              {channel.trace(), [](const std::string& text) { warn(text); }}) {}

void BlockingServer::set_caller_state(CallerState state) {
  caller_state_ = state;
  channel_.node().link()->loop().wakeup().notify(kLocalTopic);
}

bool BlockingServer::run(bool until_barrier) {
  const uint64_t barriers = server_.barriers();
  const auto has_passed = [&] { return until_barrier && server_.barriers() > barriers; };
  const auto finished = [&] {
    return has_passed() || server_.is_done() || caller_state_.load() == CallerState::destroyed;
  };
  try {
    // The temporary keeps the Link alive.
    while (!finished()) serve(*channel_.node().link(), std::ref(finished));
  } catch (const Error& error) {
    // A worker that has failed frees its shared memory, which may have caused this error. So turn
    // the loop once, and throw that worker's failure if it has arrived.
    turn_once(channel_.node().link()->loop());
    channel_.throw_if_failed();
    leave(error);
    throw;
  } catch (const std::bad_alloc& error) {
    leave(error);
    throw;
  } catch (...) {
    channel_.give_up();
    throw;
  }
  return has_passed();
}

// Leaves the job after a fault in this server itself. Other replicas can go on without it.
void BlockingServer::leave(const std::exception& error) {
  try {
    if (server_.peers().policy().replicas > 1) server_.leave(Failure::from(error).text);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller throws the cause.
  }
  channel_.give_up();
}

// Serves until `finished` holds, or the job has moved to another Link.
void BlockingServer::serve(Link& link, const std::function<bool()>& finished) {
  Loop& loop = link.loop();
  // This thread turns the event loop for the whole run, so that the loop's own thread does not
  // compete for the core.
  Loop::Waiter waiter(loop);
  const Link::WakeOnMessage wake_on_message(link);
  const ScopeExit end_waits([this] {
    workers_wait_.reset();
    idle_wait_.reset();
  });
  const auto has_work = [this] {
    return channel_.has_news(Role::server) || caller_state_.load() == CallerState::destroyed;
  };
  Time next_tick = loop.now() + kTick;
  while (true) {
    const bool progressed = server_.poll();
    if (finished() || &link != channel_.node().link().get()) return;
    channel_.throw_if_failed();
    if (const Time now = loop.now(); now >= next_tick) {
      next_tick = now + kTick;
      if (!report_workers_wait(link)) report_idle_wait(link);
      loop.pending().check_interrupt();
      channel_.require_open_context();
    }
    if (progressed) {
      idle_wait_.reset();
      if (!has_work()) turn_once(loop);
    } else {
      waiter.wait(std::ref(has_work), next_tick);
    }
  }
}

std::vector<Rank> BlockingServer::ranks_of(const Link& link,
                                           const std::vector<size_t>& workers) const {
  std::vector<Rank> ranks;
  for (const size_t worker : workers) {
    if (const auto rank = link.rank_of(server_.peers().map().workers[worker]))
      ranks.push_back(*rank);
  }
  return ranks;
}

// Returns whether any worker waits for another. Fails the job if that wait has timed out.
bool BlockingServer::report_workers_wait(Link& link) {
  const std::optional<StateMachine::Wait> wait = server_.wait();
  if (!wait || std::pair(wait->worker, wait->progress) != watched_) workers_wait_.reset();
  if (!wait) return false;
  if (!workers_wait_) {
    idle_wait_.reset();
    watched_ = {wait->worker, wait->progress};
    workers_wait_.emplace(link.loop(), timeout_.load()).omit_call_site();
  }
  const ShardMap& map = server_.peers().map();
  const std::optional<size_t> own_worker = map.worker_index(channel_.node().self());
  // If this rank's own worker is the late one, the rank is computing, and must not show as waiting.
  const bool is_late = own_worker && std::ranges::count(wait->late, *own_worker) != 0;
  if (is_late && link.loop().now() < workers_wait_->deadline()) return true;
  const auto report = [&] {
    const ProcessId waiter = link.rank_of(map.workers[wait->worker]).value_or(0);
    return WaitReport{.subject = "parameter server",
                      .call = wait->call,
                      .missing = ranks_of(link, wait->late),
                      .who = str_format("rank {}", waiter),
                      .warns = server_.is_first()};  // One warning for the job is enough.
  };
  if (const auto failure = workers_wait_->check(report, /*interruptible=*/false)) {
    channel_.fail_and_throw(*failure);
  }
  return true;
}

// The server's wait for the next request. Workers may compute for any time, so it has no deadline.
// It warns only where the server has its own thread, once the user's thread waits for it in
// close().
void BlockingServer::report_idle_wait(Link& link) {
  using Kind = PendingOperation::Kind;
  const CallerState caller = caller_state_.load();
  if (caller == CallerState::working) return;
  const bool serves = caller == CallerState::serving;
  const Kind kind = serves ? Kind::idle : Kind::blocking;
  if (!idle_wait_) idle_wait_.emplace(link.loop(), Seconds::max(), kind);
  const auto report = [&] {
    return WaitReport{.subject = "parameter server",
                      .call = serves ? "serve()" : "close()",
                      .missing = ranks_of(link, server_.open_workers()),
                      .detail = ", whose tables it serves until they close"};
  };
  std::ignore = idle_wait_->check(report, /*interruptible=*/false);
}

}  // namespace plait::ps
