#include "ps/member.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "base/text.h"
#include "base/thread.h"
#include "runtime/group_handle.h"
#include "transport/tcp/endpoint.h"

namespace plait::ps {
namespace {

constexpr int kMaxStaleness = 1000;
// Back-pressure in async mode: steps that a server has not yet seen.
constexpr uint64_t kAsyncWindow = 64;

std::string describe(const JobOptions& options) {
  constexpr std::array kLayouts = {"block", "interleaved", "colocated"};
  constexpr std::array kModes = {"sync", "stale", "async"};
  const auto given = [](const char* name, std::optional<int> value) {
    return value ? concat(", ", name, '=', *value) : "";
  };
  return concat("layout=", kLayouts.at(static_cast<size_t>(options.layout)),
                ", mode=", kModes.at(static_cast<size_t>(options.mode)),
                given("servers", options.servers), given("workers", options.workers),
                given("staleness", options.staleness));
}

// Comes first, so that a wrong option on one rank leaves no other waiting.
void require_agreement(const Group& group, const JobOptions& options) {
  constexpr size_t kTextBytes = 128;
  std::string own = describe(options);
  own.resize(kTextBytes);
  std::string all(kTextBytes * group.size(), '\0');
  group.all_gather(Array(all), own);
  std::map<std::string, std::vector<Rank>> holders;
  for (Rank rank = 0; rank < group.size(); ++rank) {
    holders[&all[rank * kTextBytes]].push_back(group.members()[rank]);
  }
  if (holders.size() == 1) return;
  std::string text = "ranks disagree on ps.init";
  for (const auto& [given, ranks] : holders) {
    text += concat("\n  ", describe_ranks(ranks), ": ", given);
  }
  throw MismatchError(text);
}

std::optional<uint64_t> staleness_of(const JobOptions& options) {
  if (options.mode != Mode::stale) {
    if (options.staleness) throw ArgumentError("ps.init: staleness is for the stale mode only");
    return options.mode == Mode::sync ? std::optional<uint64_t>(0) : std::nullopt;
  }
  const int staleness = options.staleness.value_or(1);
  if (staleness >= 0 && staleness <= kMaxStaleness) return staleness;
  throw ArgumentError(
      concat("ps.init: staleness is ", staleness, ", but must be from 0 to ", kMaxStaleness));
}

std::string ip_of(const Process& process) {
  const std::vector<Ip> ips = Endpoint::parse(process.network_address).ips;
  return ips.empty() ? process.host : ips.front().text();
}

std::vector<uint64_t> sites_of(const Group& group) {
  std::vector<uint64_t> sites(group.size());
  for (Rank rank = 0; rank < group.size(); ++rank) sites[rank] = process_of(group, rank).site;
  return sites;
}

// How many of `ranks` are below `rank`.
int place_in(const std::vector<Rank>& ranks, Rank rank) {
  return static_cast<int>(std::ranges::lower_bound(ranks, rank) - ranks.begin());
}

}  // namespace

// The analysis cannot tell that `member` and `member_` are one.
Member::Entry::Entry(Member& member, const char* call) PLAIT_NO_THREAD_SAFETY_ANALYSIS
    : member_(member) {
  member.runtime_->require_own_process();
  if (member.holder_.load() == std::this_thread::get_id()) {
    throw ArgumentError("a callback or signal handler cannot use the job whose call it interrupts");
  }
  member.lock(call != nullptr ? call : "close()");
  if (call != nullptr && member.closed_) {
    member.unlock();
    throw CancelledError(concat(call, ": the parameter-server job is closed"));
  }
}

Member::Entry::~Entry() PLAIT_NO_THREAD_SAFETY_ANALYSIS {
  if (std::uncaught_exceptions() > exceptions_ && member_.link_ && member_.link_->has_failed()) {
    member_.failure_known_ = true;
  }
  member_.unlock();
}

// The call that holds the lock has the deadline and the warning, but Ctrl-C must end this wait too.
// The analysis cannot follow a lock that is taken in a lambda.
void Member::lock(const char* call) PLAIT_NO_THREAD_SAFETY_ANALYSIS {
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
  holder_ = std::this_thread::get_id();
}

void Member::unlock() {
  holder_ = std::thread::id();
  mutex_.unlock();
  unlocked_.ring();
}

std::shared_ptr<Member> Member::join(const Group& group, const JobOptions& options) {
  require_agreement(group, options);
  std::shared_ptr<Member> member(new Member(group, options), release);
  member->start(group, options);
  return member;
}

Member::Member(const Group& group, const JobOptions& options)
    : roles(options, sites_of(group)),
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

void Member::start(const Group& group, const JobOptions& options) {
  const std::optional<uint64_t> staleness = staleness_of(options);
  const RowKernels& kernels = RowKernels::for_isa(Settings::from_environment().isa);
  std::vector<Rank> active;
  std::ranges::set_union(roles.servers, roles.workers, std::back_inserter(active));
  if (!is_server && !is_worker) {
    index = rank_ - place_in(active, rank_);
    return;
  }
  index = place_in(is_server ? roles.servers : roles.workers, rank_);
  {
    const Loop::Access access(runtime_->loop());
    if (is_server) runtime_->node().add_role(concat("server ", index));
    if (is_worker) runtime_->node().add_role(concat("worker ", index));
  }
  const auto peers = [&](std::vector<Rank> ranks) {
    for (Rank& rank : ranks) rank = place_in(active, rank);
    return ranks;
  };
  if (is_server) server_group = group.subgroup(roles.servers, {"ps servers"});
  if (is_worker) worker_group = group.subgroup(roles.workers, {"ps workers"});
  link_.emplace(group.subgroup(active, {"ps"}), peers(roles.servers), peers(roles.workers));
  if (options.layout == Layout::colocated) {
    const Loop::Access access(runtime_->loop());
    GroupHandle::of(link_->group()).core().channel().set_served_in_background();
  }
  if (is_worker) client_.emplace(*link_, kernels, options.mode, staleness.value_or(kAsyncWindow));
  if (!is_server) return;
  const Slice slice{static_cast<size_t>(index), roles.servers.size()};
  server_.emplace(*link_, Workshop{runtime_->node().pool(), kernels, slice}, options.mode,
                  staleness);
  if (options.layout != Layout::colocated) return;
  const ScopedLock held(mutex_);
  start_server_thread();
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): start() has made the link and the server.
void Member::start_server_thread() {
  server_->set_caller(Server::Caller::works);
  server_thread_ = start_thread("plait-server", [this] {
    try {
      server_->run(false);
    } catch (...) {
      server_error_ = std::current_exception();  // Calls mostly throw it as the job's failure.
    }
    server_ended_ = true;
    link_->loop().bell().ring(kLocalTopic);
  });
}
// NOLINTEND(bugprone-unchecked-optional-access)

// The thread is left only if close() has run out of memory.
Member::~Member() {
  if (!server_ || !server_thread_.joinable()) return;
  server_->set_caller(Server::Caller::is_gone);
  server_thread_.join();
}

void Member::release(Member* member) {
  if (member->runtime_->in_forked_child()) return;  // Its threads and locks are the parent's.
  try {
    try {
      if (std::uncaught_exceptions() > 0) member->abort();
      member->close();
    } catch (const std::exception& error) {
      warn(Failure::from(error).text);
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt, or no memory for the warning.
  }
  delete member;
}

void Member::refuse(const char* call, const char* role) const {
  const char* const own = is_server ? "a server" : is_worker ? "a worker" : "idle";
  throw ArgumentError(concat(call, " is for ", role, ", and rank ", rank_, " is ", own));
}

void Member::set_timeout(Seconds timeout) {
  require_timeout(timeout);
  timeout_ = timeout;
  if (link_) link_->group().set_timeout(timeout);
}

void Member::serve() {
  const Entry entry(*this, "serve()");
  if (!is_server && is_worker) refuse("serve()", "servers");
  if (server_ && !server_thread_.joinable()) server_->run(false);
}

void Member::barrier() {
  const Entry entry(*this, "barrier()");
  if (client_) {
    client_->as_call("barrier()", [](Client& client) {
      client.meet(std::string(kBarrierCall), [] { return 0; });
    });
  } else if (server_ && !server_thread_.joinable() && !server_->run(true)) {
    server_group->barrier();  // No worker is left to tell when all have come.
  }
}

void Member::abort() {
  runtime_->require_own_process();
  if (!link_) return;
  failure_known_ = true;
  link_->abort();
}

void Member::close() {
  if (runtime_->in_forked_child()) return;
  const Entry entry(*this, nullptr);
  if (std::exchange(closed_, true) || !link_) return;
  try {
    if (!failure_known_) finish();
  } catch (...) {
    leave();
    throw;
  }
  leave();
}

void Member::finish() {
  link_->throw_if_failed();
  std::exception_ptr lost_push;
  try {
    if (client_) client_->as_call("close()", [](Client& client) { client.close(); });
  } catch (const Error&) {
    if (link_->group().error()) throw;
    lost_push = std::current_exception();
  }
  // Now, so that other workers' collectives fail rather than wait while this rank only serves.
  if (worker_group) worker_group->close();
  if (server_ && server_thread_.joinable()) {
    server_->set_caller(Server::Caller::closes);
    Loop::Waiter waiter(link_->loop());
    link_->wait(waiter, [this] { return server_ended_.load(); }, kNever);
    link_->throw_if_failed();
    if (server_error_) std::rethrow_exception(server_error_);
  } else if (server_) {
    server_->run(false);
  }
  if (lost_push) std::rethrow_exception(lost_push);
}

void Member::leave() {
  link_->group().close();  // Ends the server's thread, if nothing else has.
  if (server_thread_.joinable()) server_thread_.join();
  server_.reset();
  if (server_group) server_group->close();
  if (worker_group) worker_group->close();
}

}  // namespace plait::ps
