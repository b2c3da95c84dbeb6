// Starts and closes one rank's part in a parameter-server job, and implements the call lock
// (`mutex_`), which makes the user's calls run one at a time. A colocated server (one on a rank
// that may also work) has its own thread, which takes no call lock and reports its end through an
// atomic flag.

#include "ps/job_core.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "base/text.h"
#include "base/thread.h"
#include "transport/tcp/endpoint.h"

namespace plait::ps {
namespace {

constexpr int kMaxStaleness = 1000;
// Back-pressure in async mode: how many of a worker's steps may be unacknowledged.
constexpr uint64_t kAsyncWindow = 64;

std::string describe(const JobOptions& options) {
  constexpr std::array kLayouts = {"block", "interleaved", "colocated"};
  constexpr std::array kModes = {"sync", "stale", "async"};
  const auto given = [](const char* name, std::optional<int> value) {
    return value ? str_format(", {}={}", name, *value) : "";
  };
  return str_format("layout={}, mode={}{}{}{}", kLayouts.at(static_cast<size_t>(options.layout)),
                    kModes.at(static_cast<size_t>(options.mode)), given("servers", options.servers),
                    given("workers", options.workers), given("staleness", options.staleness));
}

// How many steps a worker may be ahead of the slowest one. Nothing in async mode, which has no
// limit.
std::optional<uint64_t> staleness_of(const JobOptions& options) {
  if (options.mode != Mode::stale) {
    if (options.staleness) throw ArgumentError("ps.init: staleness is for the stale mode only");
    return options.mode == Mode::sync ? std::optional<uint64_t>(0) : std::nullopt;
  }
  const int staleness = options.staleness.value_or(1);
  if (staleness >= 0 && staleness <= kMaxStaleness) return staleness;
  throw ArgumentError(
      str_format("ps.init: staleness is {}, but must be from 0 to {}", staleness, kMaxStaleness));
}

std::string ip_of(const Process& process) {
  const std::vector<Ip> ips = Endpoint::parse(process.network_address).ips;
  return ips.empty() ? process.host_name : ips.front().text();
}

// How many of the sorted `ranks` are below `rank`.
int count_below(const std::vector<Rank>& ranks, Rank rank) {
  return static_cast<int>(std::ranges::lower_bound(ranks, rank) - ranks.begin());
}

}  // namespace

// The thread-safety analysis cannot tell that `core` and `core_` are the same object.
JobCore::CallLock::CallLock(JobCore& core, const char* call) PLAIT_NO_THREAD_SAFETY_ANALYSIS
    : core_(core) {
  core.runtime_->require_own_process();
  if (core.lock_holder_.load() == std::this_thread::get_id()) {
    throw ArgumentError("a callback or signal handler cannot use the job whose call it interrupts");
  }
  core.lock(call != nullptr ? call : "close()");
  if (call != nullptr && core.closed_) {
    core.unlock();
    throw CancelledError(str_format("{}: the parameter-server job is closed", call));
  }
}

JobCore::CallLock::~CallLock() PLAIT_NO_THREAD_SAFETY_ANALYSIS {
  if (std::uncaught_exceptions() > exceptions_ && core_.channel_ && core_.channel_->has_failed()) {
    core_.failure_known_ = true;
  }
  core_.unlock();
}

// The wait for the lock has no deadline or warning, since the call that holds the lock has both. It
// is still a BlockingWait, so that Ctrl-C ends it. The analysis cannot follow a lock taken in a
// lambda.
void JobCore::lock(const char* call) PLAIT_NO_THREAD_SAFETY_ANALYSIS {
  const auto locked = [this]() PLAIT_NO_THREAD_SAFETY_ANALYSIS { return mutex_.try_lock(); };
  if (!locked()) {
    BlockingWait wait(runtime_->loop());
    const auto report = [&] {
      return WaitReport{.subject = "parameter server",
                        .call = call,
                        .detail = " for another thread's call",
                        .warns = false};
    };
    while (!wait_until(unlocked_, SpinPolicy::none(), locked, wait.wake_at())) {
      std::ignore = wait.check(report);
    }
  }
  lock_holder_ = std::this_thread::get_id();
}

void JobCore::unlock() {
  lock_holder_ = std::thread::id();
  mutex_.unlock();
  unlocked_.notify();
}

std::shared_ptr<JobCore> JobCore::join(const Group& group, const JobOptions& options) {
  // Compare before validating, so that a wrong option on one rank leaves no other rank waiting.
  detail::require_agreement(group, "ps.init", describe(options));
  std::shared_ptr<JobCore> core(new JobCore(group, options), destroy);
  core->start(group, options);
  return core;
}

JobCore::JobCore(const Group& group, const JobOptions& options)
    : roles(options, GroupHandle::of(group).channel().topology()),
      runtime_(GroupHandle::of(group).runtime()),
      rank_(group.rank()),
      timeout_(group.timeout()) {
  is_server = std::ranges::binary_search(roles.servers, rank_);
  is_worker = std::ranges::binary_search(roles.workers, rank_);
  for (Rank rank = 0; rank < group.size(); ++rank) {
    addresses.push_back(roles.hosts == 1 ? "127.0.0.1" : ip_of(process_of(group, rank)));
    pids.push_back(process_of(group, rank).pid);
  }
}

void JobCore::start(const Group& group, const JobOptions& options) {
  const std::optional<uint64_t> staleness = staleness_of(options);
  const RowKernels& kernels = RowKernels::for_isa(Settings::from_environment().isa);
  std::vector<Rank> active;  // The members of the job's own group: all servers and workers.
  std::ranges::set_union(roles.servers, roles.workers, std::back_inserter(active));
  if (!is_server && !is_worker) {
    index = rank_ - count_below(active, rank_);
    return;
  }
  index = count_below(is_server ? roles.servers : roles.workers, rank_);
  {
    const Loop::Lock access(runtime_->loop());
    if (is_server) runtime_->stack().add_role(str_format("server {}", index));
    if (is_worker) runtime_->stack().add_role(str_format("worker {}", index));
  }
  const auto to_members = [&](std::vector<Rank> ranks) {
    for (Rank& rank : ranks) rank = count_below(active, rank);
    return ranks;
  };
  if (is_server) server_group = group.subgroup(roles.servers, {"ps servers"});
  if (is_worker) worker_group = group.subgroup(roles.workers, {"ps workers"});
  channel_.emplace(group.subgroup(active, {"ps"}), to_members(roles.servers),
                   to_members(roles.workers));
  if (options.layout == Layout::colocated) {
    const Loop::Lock access(runtime_->loop());
    channel_->core().channel().set_served_in_background();
  }
  const uint64_t window = staleness.value_or(kAsyncWindow);
  if (is_worker) client_.emplace(*channel_, kernels, options.mode, window);
  if (!is_server) return;
  const Partition partition{static_cast<size_t>(index), roles.servers.size()};
  ShardContext context{runtime_->stack().pool(), kernels, partition};
  const Process& own = process_of(group, rank_);
  for (const Rank server : roles.servers) {
    const Process& other = process_of(group, server);
    if (server == rank_) continue;
    if (other.host_id == own.host_id) {
      context.neighbours.push_back(other.pid);
    } else if (other.machine == own.machine && own.machine != 0) {
      context.neighbours.push_back(0);  // In another container, whose pids mean nothing here.
    }
  }
  server_.emplace(*channel_, context, options.mode, staleness);
  if (options.layout == Layout::colocated) start_server_thread();
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): start() has made the channel and the server.
void JobCore::start_server_thread() {
  const ScopedLock held(mutex_);
  server_->set_caller_state(Server::CallerState::working);
  server_thread_ = start_thread("plait-server", [this] {
    try {
      server_->run(/*until_barrier=*/false);
    } catch (...) {
      server_error_ = std::current_exception();  // For close(), if the job's failure lacks it.
    }
    server_ended_ = true;
    channel_->loop().wakeup().notify(kLocalTopic);  // Wakes close_gracefully().
  });
}
// NOLINTEND(bugprone-unchecked-optional-access)

// The server's thread is still running here only if close() ran out of memory.
JobCore::~JobCore() {
  if (!server_ || !server_thread_.joinable()) return;
  server_->set_caller_state(Server::CallerState::destroyed);
  server_thread_.join();
}

// The deleter. It closes the job, after aborting it if an exception is unwinding the stack.
void JobCore::destroy(JobCore* core) {
  if (core->runtime_->in_forked_child()) return;  // Its threads and locks are the parent's.
  try {
    try {
      if (std::uncaught_exceptions() > 0) core->abort();
      core->close();
    } catch (const std::exception& error) {
      warn(Failure::from(error).text);
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt, or no memory for the warning.
  }
  delete core;
}

void JobCore::throw_wrong_role(const char* call, const char* role) const {
  const char* const own = is_server ? "a server" : is_worker ? "a worker" : "idle";
  throw ArgumentError(str_format("{} is for {}, and rank {} is {}", call, role, rank_, own));
}

void JobCore::set_timeout(Seconds timeout) {
  require_timeout(timeout);
  timeout_ = timeout;
  if (channel_) channel_->group().set_timeout(timeout);
}

void JobCore::serve() {
  const CallLock call_lock(*this, "serve()");
  if (!is_server && is_worker) throw_wrong_role("serve()", "servers");
  if (server_ && !server_thread_.joinable()) server_->run(/*until_barrier=*/false);
}

void JobCore::barrier() {
  const CallLock call_lock(*this, "barrier()");
  if (client_) {
    client_->as_call("barrier()", [](Client& client) {
      client.run_jointly(std::string(kBarrierOperation), [] { return 0; });
    });
  } else if (server_ && !server_thread_.joinable() && !server_->run(/*until_barrier=*/true)) {
    server_group->barrier();  // All workers have closed, so the servers synchronise by themselves.
  }
}

void JobCore::abort() {
  runtime_->require_own_process();
  if (!channel_) return;
  failure_known_ = true;
  channel_->abort();
}

void JobCore::close() {
  if (runtime_->in_forked_child()) return;
  const CallLock call_lock(*this, /*call=*/nullptr);
  if (std::exchange(closed_, true) || !channel_) return;
  try {
    if (!failure_known_) close_gracefully();
  } catch (...) {
    tear_down();
    throw;
  }
  tear_down();
}

// Closes the worker, and then serves until all other workers have closed too.
void JobCore::close_gracefully() {
  channel_->throw_if_failed();
  std::exception_ptr lost_push;  // An error of an earlier push. It must not cut the serving short.
  try {
    if (client_) client_->as_call("close()", [](Client& client) { client.close(); });
  } catch (const Error&) {
    if (channel_->group().error()) throw;
    lost_push = std::current_exception();
  }
  // Close the workers' group now, so that other workers' collectives fail rather than wait while
  // this rank only serves.
  if (worker_group) worker_group->close();
  if (server_ && server_thread_.joinable()) {
    server_->set_caller_state(Server::CallerState::closing);
    Loop::Waiter waiter(channel_->loop());
    channel_->wait(waiter, [this] { return server_ended_.load(); }, kNever);
    channel_->throw_if_failed();
    if (server_error_) std::rethrow_exception(server_error_);
  } else if (server_) {
    server_->run(/*until_barrier=*/false);
  }
  if (lost_push) std::rethrow_exception(lost_push);
}

void JobCore::tear_down() {
  channel_->group().close();  // This also ends the server's thread, if it still runs.
  if (server_thread_.joinable()) server_thread_.join();
  server_.reset();
  if (server_group) server_group->close();
  if (worker_group) worker_group->close();
}

}  // namespace plait::ps
