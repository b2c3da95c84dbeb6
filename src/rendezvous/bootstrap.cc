// Starts a process's part in a job: works out its rank and the size, picks a Rendezvous, and uses
// that to publish (on rank 0) or fetch rank 0's addresses and token. It runs on the thread that
// starts the job and needs no lock. The only shared state is two atomics that count contexts.

#include "rendezvous/bootstrap.h"

#include <unistd.h>

#include <atomic>

#include "base/environment.h"
#include "base/failure.h"
#include "base/hash.h"
#include "base/limits.h"
#include "base/random.h"
#include "base/text.h"
#include "plait/error.h"
#include "rendezvous/broadcast_rendezvous.h"
#include "rendezvous/file_rendezvous.h"
#include "rendezvous/master_addr_rendezvous.h"
#include "rendezvous/torch_store_rendezvous.h"
#include "transport/shm/unix_socket.h"

namespace plait {
namespace {

using Awaited = BootstrapWaiter::Awaited;
using Spread = Launch::Spread;

// A hash of the name of this process's latest series of contexts (see select_series() in the
// header), and how many contexts that series has had. Like the environment that names the job, they
// belong to the process. They have no lock, since a fork could leave one held.
std::atomic<uint64_t> counted_job{0};
std::atomic<uint64_t> contexts_in_job{0};

uint64_t contexts_so_far(const std::string& job) {
  return counted_job == hash_text(job) ? contexts_in_job.load() : 0;
}

// Rank and size from the program's arguments, if it gave them.
std::optional<Launch> given_launch(const ContextOptions& options) {
  if (options.rank.has_value() != options.size.has_value()) {
    throw ArgumentError(options.rank ? "rank is given, but size is not"
                                     : "size is given, but rank is not");
  }
  if (!options.rank || !options.size) return std::nullopt;
  const Launch launch{*options.rank, *options.size};
  if (launch.size < 1 || launch.size > kMaxRanks) {
    throw ArgumentError(str_format("size is {}, but must be 1 to {}", launch.size, kMaxRanks));
  }
  if (launch.rank < 0 || launch.rank >= launch.size) {
    throw ArgumentError(
        str_format("rank is {}, but must be 0 to {}", launch.rank, launch.size - 1));
  }
  return launch;
}

// What the launcher says, if it may describe the same job as `given`. The program may have
// renumbered the ranks, so a different rank is no objection, unless PLAIT_JOB suggests that the
// program has made a job of its own.
std::optional<Launch> matching_launch(const Launch& given) {
  try {
    std::optional<Launch> launched = Launch::from_environment();
    if (!launched || launched->size != given.size) return std::nullopt;
    if (launched->rank != given.rank && !environment::variable("PLAIT_JOB").empty()) {
      return std::nullopt;
    }
    launched->rank = given.rank;
    return launched;
  } catch (const ArgumentError&) {  // The arguments overrule bad variables.
    return std::nullopt;
  }
}

std::optional<Launch> ask_launcher(BootstrapWaiter& waiter) {
  if (const std::optional<Launch> launched = Launch::from_environment()) return launched;
  const ProcessManager manager = find_process_manager();
  if (manager == ProcessManager::pmi_port) return ask_pmi_for_launch(waiter);
  if (manager != ProcessManager::pmix) return std::nullopt;
  // Without a namespace, libpmix would make this process a job of its own.
  if (environment::variable("PMIX_NAMESPACE").empty()) {
    throw ArgumentError(
        "PMIX_RANK is set, but PMIX_NAMESPACE is not, so the job's size is unknown: set RANK and "
        "WORLD_SIZE, or unset PMIX_RANK for a world of one");
  }
  return ask_pmix_for_launch(waiter);
}

}  // namespace

Launch choose_launch(const ContextOptions& options) {
  if (const std::optional<Launch> given = given_launch(options)) return *given;
  if (const std::optional<Launch> launched = Launch::from_environment()) return *launched;
  const ProcessManager manager = find_process_manager();
  if (manager == ProcessManager::none) return {};
  const char* const name = manager == ProcessManager::pmix ? "PMIX_RANK" : "PMI_ID";
  const Rank rank = environment::integer(name, 0, kMaxRanks - 1).value_or(0);
  return {rank, rank + 1};
}

Bootstrap::Bootstrap(const ContextOptions& options, const NetworkSettings& settings,
                     Seconds timeout, Loop& loop, Poller& poller,
                     std::optional<Launch::Spread> spread, std::vector<Ip> preferred)
    : settings_(settings),
      preferred_(std::move(preferred)),
      waiter_(loop, poller, timeout, settings) {
  const std::optional<Launch> given = given_launch(options);
  if (given && spread) {
    launch = {given->rank, given->size, *spread};
  } else {
    const std::optional<Launch> launched = given ? matching_launch(*given) : ask_launcher(waiter_);
    launch = launched.value_or(given.value_or(Launch{}));
    launcher_ = Launcher::from_environment(launched);
  }
  waiter_.set_awaited(launch.rank == 0 ? Awaited::all : Awaited::leader);
  rendezvous_ = choose_rendezvous(options);
  if (launch.rank == 0 && (rendezvous_ || launch.size == 1)) {
    // A broadcast may join ranks of several launches, whatever this rank's launcher says.
    start_as_leader(options.broadcast != nullptr && !spread);
  } else if (rendezvous_) {
    start_as_follower();
  } else {
    start_without_rendezvous();
  }
  waiter_.finish();
}

bool Bootstrap::expects_one_host() const {
  return launch.spread == Spread::one_host && settings_.shared_memory && !settings_.leader;
}

uint64_t Bootstrap::select_series(const std::string& series, const std::string& job) {
  series_ = series;
  const uint64_t count = contexts_so_far(series_);
  return job.empty() ? count : hash_mix(hash_text(job), count);
}

void Bootstrap::mark_job_formed() const {
  if (series_.empty()) return;
  contexts_in_job = contexts_so_far(series_) + 1;
  counted_job = hash_text(series_);
}

// Null if none is needed: the job has one rank, or its ranks can compute the name of rank 0's
// socket.
std::unique_ptr<Rendezvous> Bootstrap::choose_rendezvous(const ContextOptions& options) {
  if (options.broadcast) return std::make_unique<BroadcastRendezvous>(waiter_, options.broadcast);
  if (launch.size == 1) return nullptr;
  if (const std::optional<HostPort>& leader = settings_.leader) {
    if (settings_.secret.empty()) {
      throw ArgumentError("PLAIT_LEADER is set, but PLAIT_SECRET is not");
    }
    const uint64_t generation = select_series(std::to_string(leader->port), launcher_.global_job);
    return std::make_unique<LeaderPortRendezvous>(waiter_, *leader, settings_.secret, generation);
  }
  if (!settings_.file.empty()) {
    return std::make_unique<FileRendezvous>(settings_.file,
                                            select_series(settings_.file, launcher_.global_job));
  }
  const bool has_local_name = launch.spread != Spread::many_hosts && !launcher_.job.empty();
  if (launch.spread != Spread::one_host || !has_local_name) {
    if (auto rendezvous = launcher_rendezvous()) return rendezvous;
  }
  if (!has_local_name) throw_no_rendezvous();
  if (settings_.shared_memory) return nullptr;
  return std::make_unique<UnixSocketRendezvous>(waiter_, local_name());
}

void Bootstrap::throw_no_rendezvous() const {
  const std::string who = str_format("rank {} of {}", launch.rank, launch.size);
  if (launch.spread != Spread::many_hosts) {
    throw ArgumentError(
        who +
        " cannot tell which job it belongs to: start it with `plait run`, torchrun "
        "or mpirun, or pass a broadcast function; or set PLAIT_JOB on one host, and "
        "PLAIT_LEADER and PLAIT_SECRET across hosts");
  }
  throw ArgumentError(
      str_format("{} cannot find rank 0 on another host: set PLAIT_LEADER=host:port and "
                 "PLAIT_SECRET on all ranks, or PLAIT_FILE to a path that all hosts share{}{}",
                 who, launcher_.has_pmix ? str_format(", or {}", pmix_remedy()) : "",
                 launcher_.slurm_leader ? "; under srun, PLAIT_SECRET alone will do" : ""));
}

// The first rendezvous that reaches other hosts with what the launcher offers. Null if none does.
std::unique_ptr<Rendezvous> Bootstrap::launcher_rendezvous() {
  const uint64_t generation = select_series(launcher_.job + "/launcher");
  if (launcher_.agent_store) {
    return std::make_unique<TorchStoreRendezvous>(
        waiter_, *launcher_.agent_store,
        str_format("/plait/ticket/{}/{}", launcher_.run_id, generation));
  }
  if (launcher_.slurm_leader && !settings_.secret.empty()) {
    if (launch.rank == 0 && !launcher_.is_on_slurm_leader) {
      throw ArgumentError(
          str_format("rank 0 is not on the Slurm step's first node, {}, where the other ranks look "
                     "for it: set "
                     "PLAIT_LEADER to its node and a port",
                     launcher_.slurm_leader->host));
    }
    return std::make_unique<LeaderPortRendezvous>(waiter_, *launcher_.slurm_leader,
                                                  settings_.secret,
                                                  select_series(series_, launcher_.global_job));
  }
  if (launcher_.pmi) return pmi_rendezvous(waiter_, *launcher_.pmi, generation);
  if (auto pmix = launcher_.has_pmix ? pmix_rendezvous(waiter_, generation) : nullptr) return pmix;
  if (!launcher_.master_leader) return nullptr;
  const std::string socket_name = local_name();
  return std::make_unique<MasterAddrRendezvous>(
      waiter_, socket_name, *launcher_.master_leader, settings_.secret,
      select_series(series_, launcher_.master_job), launch.spread == Spread::many_hosts);
}

// A name for a Unix socket that all of this context's ranks on this host compute alike.
std::string Bootstrap::local_name() {
  const std::string& job = launcher_.job;
  return "plait-" + to_hex(hash_mix(hash_mix(hash_text(job), ::geteuid()), select_series(job)));
}

void Bootstrap::listen_on_random_name() {
  address = "plait-" + random_hex();
  listener = listen_unix(address);
}

void Bootstrap::open_tcp(std::vector<Ip> preferred, bool deferred) {
  tcp = TcpListener::open({settings_.interface, std::move(preferred), /*port=*/0, deferred});
}

// The addresses from which this host would send to rank 0's host. The name that the user gave for
// rank 0's host is the best guess at the network that the job should use.
std::vector<Ip> Bootstrap::likely_addresses() {
  const std::string& host = settings_.leader ? settings_.leader->host : launcher_.master_host;
  std::vector<Ip> sources = preferred_;
  if (host.empty() || expects_one_host()) return sources;
  for (const Ip& ip : waiter_.resolve(host)) {
    if (const std::optional<Ip> source = source_for(ip)) sources.push_back(*source);
  }
  return sources;
}

void Bootstrap::set_key(const std::string& token) { key = JobKey(token + '/' + settings_.secret); }

// For a job on one host. The sockets admit only this user's processes, so the token need not be
// secret.
void Bootstrap::start_without_rendezvous() {
  leader_address = local_name();
  set_key(leader_address);
  if (launch.rank == 0) listener = listen_unix(address = leader_address);
  // If the name is taken, this is a second rank 0. It applies for admission to the first rank 0,
  // which reports the clash.
  if (!listener) listen_on_random_name();
}

void Bootstrap::start_as_leader(bool may_span_launches) {
  listen_on_random_name();
  leader_address = address;
  BootstrapInfo info{random_hex(), settings_.shared_memory ? address : "", std::nullopt};
  set_key(info.token);
  // Unless other hosts are certain, only reserve the port. It opens if a rank is late.
  const bool needs_tcp = !settings_.shared_memory || settings_.leader.has_value() ||
                         launch.spread == Spread::many_hosts;
  const bool may_need_tcp = launch.spread == Spread::unknown || settings_.transport.has_value();
  if (launch.size > 1 && (needs_tcp || may_need_tcp || may_span_launches)) {
    std::vector<Ip> preferred = likely_addresses();
    try {
      open_tcp(std::move(preferred), !needs_tcp);
      info.endpoint = tcp->endpoint;
      info.listens_later = !needs_tcp;
    } catch (const Error&) {
      // A sandbox without a network can still run a job of one host.
      if (needs_tcp || (may_need_tcp && !settings_.interface.empty())) throw;
    }
  }
  if (rendezvous_) rendezvous_->publish(info.text());
}

std::string Bootstrap::fetch_info() {
  for (std::string detail;; waiter_.pause(detail)) {
    if (std::optional<std::string> text = rendezvous_->try_fetch(detail)) return std::move(*text);
  }
}

// Fetches the info again while it may be that of an earlier run, whose rank 0 is gone.
void Bootstrap::start_as_follower() {
  for (std::string reason;; waiter_.pause(reason)) {
    const std::string text = fetch_info();
    const std::optional<BootstrapInfo> info = BootstrapInfo::parse(text);
    if (!info) {
      throw Error("cannot start the job: rank 0's ticket is malformed: " +
                  quote(shorten(text, 100)));
    }
    set_key(info->token);
    if (join_on_leader_host(*info, reason) || join_from_other_host(*info, reason)) return;
    if (rendezvous_->may_be_stale()) continue;
    const char* const remedy = info->endpoint ? ""
                                              : "; if it lives on another host than the launcher "
                                                "says, set PLAIT_TRANSPORT=tcp on all ranks";
    throw PeerError(str_format("cannot start the job: rank {} cannot reach rank 0 ({}){}",
                               launch.rank, reason, remedy),
                    {0});
  }
}

// This and the next function return false, and set `reason`, if rank 0 cannot be reached that way.
bool Bootstrap::join_on_leader_host(const BootstrapInfo& info, std::string& reason) {
  reason = "PLAIT_SHM is 0 here, but not there";
  if (!settings_.shared_memory || info.socket_name.empty()) return false;
  try {
    connect_unix(info.socket_name);  // A full queue, too, shows that rank 0 is on this host.
  } catch (const Error& error) {
    reason = Failure::from(error).text;
    return false;
  }
  listen_on_random_name();
  leader_address = info.socket_name;
  if (info.endpoint) open_tcp(info.endpoint->ips, info.listens_later);
  return true;
}

bool Bootstrap::join_from_other_host(const BootstrapInfo& info, std::string& reason) {
  if (!info.endpoint) return false;
  const bool may_be_stale = rendezvous_->may_be_stale();
  const auto replaced = [&] { return may_be_stale && fetch_info() != info.text(); };
  DialResult result = waiter_.dial(*info.endpoint, key, replaced);
  while (!result.socket.fd) {
    reason = result.detail;
    const bool opens_later = info.listens_later && result.cause != DisconnectCause::unreachable;
    if (may_be_stale || !opens_later) return false;
    waiter_.pause(reason);
    result = waiter_.dial(*info.endpoint, key);
  }
  // The address that has reached rank 0 is the most likely to reach the other ranks too.
  open_tcp({Ip::local_end(result.socket.fd).value_or(Ip())}, /*deferred=*/false);
  Endpoint leader = *info.endpoint;
  if (const std::optional<Ip> reached = Ip::remote_end(result.socket.fd)) {
    leader.ips = {*reached};
    leader_ip = reached->text();
  }
  leader_address = leader.text();
  host_id = launch.rank;
  // The first rank of a host to take this name is the gateway: the others apply to rank 0 through
  // it.
  const std::string gateway = "plait-" + key.derive(str_format("gateway of user {}", ::geteuid()));
  if (settings_.shared_memory) listener = listen_unix(address = gateway);
  if (listener) return true;
  if (settings_.shared_memory) leader_address = gateway;
  listen_on_random_name();
  return true;
}

}  // namespace plait
