// Starts and closes one rank's part in a parameter-server job, and implements the call lock
// (`mutex_`), which makes the user's calls run one at a time. A colocated server (one on a rank
// that may also work) has its own thread, which takes no call lock and reports its end through an
// atomic flag.

#include "ps/job_core.h"

#include <algorithm>
#include <tuple>

#include "base/text.h"
#include "base/thread.h"
#include "ps/job_options.h"
#include "transport/tcp/endpoint.h"

namespace plait::ps {
namespace {

std::string ip_of(const Process& process) {
  const std::vector<Ip> ips = Endpoint::parse(process.network_address).ips;
  return ips.empty() ? process.host_name : ips.front().text();
}

// See ShardContext::neighbours.
std::vector<int> neighbours_of(const Node& node) {
  const std::shared_ptr<const ShardMap> map = node.map();
  const std::shared_ptr<Link> link = node.link();
  const Process& own = link->roster().self();
  std::vector<int> pids;
  for (size_t partition = 0; partition < map->partitions(); ++partition) {
    for (const NodeId holder : map->chain(partition)) {
      const std::optional<ProcessId> rank = link->rank_of(holder);
      if (!rank) continue;
      const Process& other = link->roster()[*rank];
      if (other.host_id == own.host_id) {
        pids.push_back(other.pid);
      } else if (other.machine == own.machine && own.machine != 0) {
        pids.push_back(0);  // In another container, whose pids mean nothing here.
      }
    }
  }
  pids.erase(std::ranges::find(pids, own.pid));  // The shard that asks.
  return pids;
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
  if (ps::is_replacement(group)) {
    Group world = group;
    const JobInfo info = await_job_info(world);
    if (info.options != describe_options(options)) {
      GroupHandle::of(world).context()->close();  // The job then waits for another newcomer.
      throw MismatchError(
          str_format("ps.init: this replacement's options are not the job's\n  job: {}\n  here: {}",
                     info.options, describe_options(options)));
    }
    std::shared_ptr<JobCore> core(new JobCore(world), destroy);
    core->start_as_replacement(world, info);
    return core;
  }
  // Compare before validating, so that a wrong option on one rank leaves no other rank waiting.
  detail::require_agreement(group, "ps.init", describe_options(options));
  std::shared_ptr<JobCore> core(new JobCore(group), destroy);
  core->start(group, options);
  return core;
}

JobCore::JobCore(const Group& group)
    : isa(Settings::from_environment().isa),
      runtime_(GroupHandle::of(group).runtime()),
      rank_(group.rank()),
      timeout_(group.timeout()) {
  roles.hosts = GroupHandle::of(group).channel().topology().host_count();
  for (Rank rank = 0; rank < group.size(); ++rank) {
    addresses.push_back(roles.hosts == 1 ? "127.0.0.1" : ip_of(process_of(group, rank)));
    pids.push_back(process_of(group, rank).pid);
  }
}

void JobCore::start(const Group& group, const JobOptions& options) {
  roles = Roles(options, GroupHandle::of(group).channel().topology());
  const Policy policy = policy_of(options, roles);
  is_server = std::ranges::binary_search(roles.servers, rank_);
  is_worker = std::ranges::binary_search(roles.workers, rank_);
  std::vector<Rank> active;  // The job's nodes: all servers and workers.
  std::ranges::set_union(roles.servers, roles.workers, std::back_inserter(active));
  if (!is_server && !is_worker) {
    index = rank_ - count_below(active, rank_);
    return;
  }
  index = count_below(is_server ? roles.servers : roles.workers, rank_);
  const auto nodes_of = [&](const std::vector<Rank>& ranks) {
    std::vector<NodeId> nodes;
    nodes.reserve(ranks.size());
    for (const Rank rank : ranks) nodes.emplace_back(count_below(active, rank));
    return nodes;
  };
  std::vector<uint64_t> hosts;
  hosts.reserve(active.size());
  for (const Rank rank : active) hosts.push_back(process_of(group, rank).host_id);
  const auto map = std::make_shared<const ShardMap>(
      policy, nodes_of(roles.servers), nodes_of(roles.workers),
      GroupHandle::of(group).channel().ranks_of(roles.workers), hosts);

  if (is_server) server_group = group.subgroup(roles.servers, {"ps servers"});
  if (is_worker) worker_group = group.subgroup(roles.workers, {"ps workers"});
  std::optional<Group> members;
  if (policy.replicas > 1 && group.takes_newcomers()) {
    members = group.subgroup(active, {"ps members"});
  }
  const Group nodes = group.subgroup(active, {"ps"});
  const auto key = static_cast<uint64_t>(GroupHandle::of(nodes).channel().id());
  const std::shared_ptr<Link> link = make_link(nodes, key, /*generation=*/0, nodes_of(active));
  start_roles(channel_.emplace(nodes, NodeId(count_below(active, rank_)), map, link));
  if (members) {
    const ScopedLock held(mutex_);
    replacements_.emplace(*channel_, *members, JobInfo{describe_options(options), *map});
  }
  if (is_server && options.layout == Layout::colocated) start_server_thread();
}

// A replacement's `roles` are ranks of the world that it has joined, with -1 for a server or worker
// that is not in that world.
void JobCore::start_as_replacement(const Group& world, const JobInfo& info) {
  const auto ranks_of = [&](const std::vector<NodeId>& nodes) {
    std::vector<Rank> ranks;
    for (const NodeId node : nodes) {
      const auto found = std::ranges::find(info.nodes, node);
      ranks.push_back(found == info.nodes.end() ? -1
                                                : static_cast<Rank>(found - info.nodes.begin()));
    }
    return ranks;
  };
  roles.servers = ranks_of(info.map.servers);
  roles.workers = ranks_of(info.map.workers);
  const NodeId self = info.nodes[rank_];
  is_server = is_replacement = true;
  index = static_cast<int>(info.map.server_index(self).value_or(0));
  start_roles(channel_.emplace(std::nullopt, self, std::make_shared<const ShardMap>(info.map),
                               make_link(world, info)));
  const ScopedLock held(mutex_);
  replacements_.emplace(*channel_, world, info);
}

void JobCore::start_roles(JobChannel& channel) {
  runtime_->loop().locked(
      [&] { add_roles(*runtime_, *channel.node().map(), channel.node().self()); });
  const RowKernels& kernels = RowKernels::for_isa(isa);
  if (is_worker) client_.emplace(channel, kernels, timeout_);
  if (!is_server) return;
  ShardContext shards{runtime_->stack().pool(), kernels};
  shards.neighbours = neighbours_of(channel.node());
  server_.emplace(channel, shards, timeout_);
}

BlockingClient& JobCore::require_client(const char* call) {
  if (!client_ || !channel_) throw_wrong_role(call, "workers");
  channel_->throw_if_failed();
  return *client_;
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): start() has made the channel and the server.
void JobCore::start_server_thread() {
  const ScopedLock held(mutex_);
  server_->set_caller_state(BlockingServer::CallerState::working);
  server_thread_ = start_thread("plait-server", [this] {
    try {
      server_->run(/*until_barrier=*/false);
    } catch (...) {
      server_error_ = std::current_exception();  // For close(), if the job's failure lacks it.
    }
    server_ended_ = true;
    runtime_->loop().wakeup().notify(kLocalTopic);  // Wakes close_gracefully().
  });
}
// NOLINTEND(bugprone-unchecked-optional-access)

// Threads are still running here only if close() ran out of memory.
JobCore::~JobCore() PLAIT_NO_THREAD_SAFETY_ANALYSIS { stop_threads(); }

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
}

void JobCore::serve() {
  const CallLock call_lock(*this, "serve()");
  if (!is_server && is_worker) throw_wrong_role("serve()", "servers");
  if (server_ && !server_thread_.joinable()) server_->run(/*until_barrier=*/false);
}

void JobCore::barrier() {
  const CallLock call_lock(*this, "barrier()");
  if (client_) {
    require_client("barrier()").run("barrier()", [](Client& client) {
      return client.run_jointly(std::string(kBarrierOperation), nullptr);
    });
  } else if (server_ && !server_thread_.joinable() && !server_->run(/*until_barrier=*/true) &&
             server_group) {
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
    if (client_) client_->run("close()", [](Client& client) { return client.close(); });
  } catch (const Error&) {
    if (channel_->has_failed()) throw;
    lost_push = std::current_exception();
  }
  // Close the workers' group now, so that other workers' collectives fail rather than wait while
  // this rank only serves.
  if (worker_group) worker_group->close();
  if (server_ && server_thread_.joinable()) {
    server_->set_caller_state(BlockingServer::CallerState::closing);
    await_server_thread();
    if (server_error_) std::rethrow_exception(server_error_);
  } else if (server_) {
    server_->run(/*until_barrier=*/false);
  }
  if (lost_push) std::rethrow_exception(lost_push);
}

// The server's thread reports whom it waits for, so this wait is not registered. Ctrl-C fails the
// job.
void JobCore::await_server_thread() {
  Loop& loop = runtime_->loop();
  try {
    Loop::Waiter(loop).wait([this] { return server_ended_.load(); }, kNever,
                            [&] { loop.pending().check_interrupt(); });
  } catch (...) {
    channel_->give_up();
    throw;
  }
}

void JobCore::stop_threads() {
  if (server_thread_.joinable()) {
    server_->set_caller_state(BlockingServer::CallerState::destroyed);
    server_thread_.join();
  }
  replacements_.reset();
}

void JobCore::tear_down() {
  stop_threads();
  channel_->close();
  server_.reset();
  if (server_group) server_group->close();
  if (worker_group) worker_group->close();
}

}  // namespace plait::ps
