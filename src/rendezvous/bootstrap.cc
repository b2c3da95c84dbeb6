#include "runtime/bootstrap.h"

#include <unistd.h>

#include <atomic>

#include "base/failure.h"
#include "base/hash.h"
#include "base/text.h"
#include "cluster/protocol.h"
#include "plait/error.h"
#include "runtime/environment.h"
#include "transport/shm/unix_socket.h"

namespace plait {
namespace {

using Spread = Launch::Spread;

// How many contexts this process has had in its latest job. Like the environment that names the
// job, this belongs to the process. It takes no lock, which a fork could leave held.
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
    throw ArgumentError(concat("size is ", launch.size, ", but must be 1 to ", kMaxRanks));
  }
  if (launch.rank < 0 || launch.rank >= launch.size) {
    throw ArgumentError(concat("rank is ", launch.rank, ", but must be 0 to ", launch.size - 1));
  }
  return launch;
}

// What the launcher says, if that may be about the job that `given` describes. The program may have
// numbered the ranks anew, unless PLAIT_JOB hints at a job of its own making.
std::optional<Launch> confirm(const Launch& given) {
  try {
    std::optional<Launch> launched = Launch::from_environment();
    if (!launched || launched->size != given.size) return std::nullopt;
    if (launched->rank != given.rank && !environment::variable("PLAIT_JOB").empty()) {
      return std::nullopt;
    }
    launched->rank = given.rank;
    return launched;
  } catch (const ArgumentError&) {  // The arguments overrule it.
    return std::nullopt;
  }
}

std::optional<Launch> ask_launcher(Vigil& vigil) {
  if (const std::optional<Launch> launched = Launch::from_environment()) return launched;
  const ProcessManager manager = find_process_manager();
  if (manager == ProcessManager::pmi_port) return ask_pmi_for_launch(vigil);
  if (manager == ProcessManager::pmix) return ask_pmix_for_launch(vigil);
  return std::nullopt;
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

Bootstrap::Bootstrap(const ContextOptions& options, const Settings& settings, Seconds timeout,
                     Loop& loop, Poller& poller,
                     const std::function<void(const Launch&)>& on_launch)
    : settings_(settings), vigil_(loop, poller, timeout, settings.host_timeout) {
  const std::optional<Launch> given = given_launch(options);
  const std::optional<Launch> launched = given ? confirm(*given) : ask_launcher(vigil_);
  launch = launched.value_or(given.value_or(Launch{}));
  launcher_ = Launcher::from_environment(launched);
  if (on_launch) on_launch(launch);
  if (launch.rank == 0) {
    vigil_.await_all();
  } else {
    vigil_.await_leader();
  }
  route_ = choose_route(options);
  if (launch.rank == 0 && (route_ || launch.size == 1)) {
    // A broadcast may join ranks of several launches, whatever this rank's launcher says.
    lead(options.broadcast != nullptr);
  } else if (route_) {
    follow();
  } else {
    meet_locally();
  }
  vigil_.finish();
}

bool Bootstrap::expects_one_host() const {
  return launch.spread == Spread::one_host && settings_.shared_memory && !settings_.leader;
}

uint64_t Bootstrap::take_round(const std::string& meeting, const std::string& job) {
  meeting_ = meeting;
  const uint64_t count = contexts_so_far(meeting_);
  return job.empty() ? count : hash_mix(hash_text(job), count);
}

void Bootstrap::mark_used() const {
  if (meeting_.empty()) return;
  contexts_in_job = contexts_so_far(meeting_) + 1;
  counted_job = hash_text(meeting_);
}

// Null if no ticket is needed.
std::unique_ptr<Route> Bootstrap::choose_route(const ContextOptions& options) {
  if (options.broadcast) return broadcast_route(vigil_, options.broadcast);
  if (launch.size == 1) return nullptr;
  if (const std::optional<HostPort>& leader = settings_.leader) {
    if (settings_.secret.empty()) {
      throw ArgumentError("PLAIT_LEADER is set, but PLAIT_SECRET is not");
    }
    return leader_route(vigil_, *leader, settings_.secret,
                        take_round(concat(leader->port), launcher_.global_job));
  }
  if (!settings_.file.empty()) {
    return file_route(vigil_, settings_.file, take_round(settings_.file, launcher_.global_job));
  }
  const bool may_meet_locally = launch.spread != Spread::many_hosts && !launcher_.job.empty();
  if (launch.spread != Spread::one_host || !may_meet_locally) {
    if (auto route = launchers_route()) return route;
  }
  if (!may_meet_locally) refuse_without_route();
  return settings_.shared_memory ? nullptr : local_route(vigil_, local_name());
}

void Bootstrap::refuse_without_route() const {
  const std::string who = concat("rank ", launch.rank, " of ", launch.size);
  if (launch.spread != Spread::many_hosts) {
    throw ArgumentError(
        who +
        " cannot tell which job it belongs to: start it with `plait run`, torchrun "
        "or mpirun, or pass a broadcast function; or set PLAIT_JOB on one host, and "
        "PLAIT_LEADER and PLAIT_SECRET across hosts");
  }
  throw ArgumentError(concat(
      who,
      " cannot find rank 0 on another host: set PLAIT_LEADER=host:port and PLAIT_SECRET on all ",
      "ranks, or PLAIT_FILE to a path that all hosts share",
      launcher_.has_pmix ? ", or add libpmix.so.2's folder to LD_LIBRARY_PATH" : "",
      launcher_.slurm_leader ? "; under srun, PLAIT_SECRET alone will do" : ""));
}

// The routes that reach other hosts with what the launcher gives. Null if there is none.
std::unique_ptr<Route> Bootstrap::launchers_route() {
  const uint64_t round = take_round(launcher_.job + "/launcher");
  if (launcher_.agent_store) {
    return store_route(vigil_, *launcher_.agent_store,
                       concat("/plait/ticket/", launcher_.run_id, '/', round));
  }
  if (launcher_.slurm_leader && !settings_.secret.empty()) {
    return leader_route(vigil_, *launcher_.slurm_leader, settings_.secret,
                        take_round(meeting_, launcher_.global_job));
  }
  if (launcher_.pmi) return pmi_route(vigil_, *launcher_.pmi, round);
  if (auto route = launcher_.has_pmix ? pmix_route(vigil_, round) : nullptr) return route;
  if (!launcher_.master_leader) return nullptr;
  const std::string socket_name = local_name();
  return master_route(vigil_, socket_name, *launcher_.master_leader, settings_.secret,
                      take_round(meeting_, launcher_.master_job),
                      launch.spread == Spread::many_hosts);
}

std::string Bootstrap::local_name() {
  const std::string& job = launcher_.job;
  return "plait-" + to_hex(hash_mix(hash_mix(hash_text(job), ::geteuid()), take_round(job)));
}

void Bootstrap::listen_anywhere() {
  address = "plait-" + random_hex();
  listener = listen_unix(address);
}

void Bootstrap::open_tcp(std::vector<Ip> preferred, bool later) {
  tcp = TcpListener::open({settings_.interface, std::move(preferred), 0, later});
}

// The user's name for rank 0's host is the best guess at the network that the job should use.
std::vector<Ip> Bootstrap::likely_addresses() {
  const std::string& host = settings_.leader ? settings_.leader->host : launcher_.master_host;
  std::vector<Ip> sources;
  if (host.empty() || expects_one_host()) return sources;
  for (const Ip& ip : vigil_.resolve(host)) {
    if (const std::optional<Ip> source = source_for(ip)) sources.push_back(*source);
  }
  return sources;
}

void Bootstrap::set_key(const std::string& token) { key = Key(token + '/' + settings_.secret); }

// Sockets admit only this user's processes, so on one host the token need not be secret.
void Bootstrap::meet_locally() {
  leader_address = local_name();
  set_key(leader_address);
  if (launch.rank == 0) listener = listen_unix(address = leader_address);
  // A second rank 0 applies to the first, which refuses it by name.
  if (!listener) listen_anywhere();
}

void Bootstrap::lead(bool may_span_launches) {
  listen_anywhere();
  leader_address = address;
  Ticket ticket{random_hex(), settings_.shared_memory ? address : "", std::nullopt};
  set_key(ticket.token);
  const bool certain = !settings_.shared_memory || settings_.leader.has_value() ||
                       launch.spread == Spread::many_hosts;
  const bool possible = launch.spread == Spread::unknown || settings_.transport.has_value();
  if (launch.size > 1 && (certain || possible || may_span_launches)) {
    std::vector<Ip> preferred = likely_addresses();
    try {
      open_tcp(std::move(preferred), !certain);
      ticket.endpoint = tcp->endpoint;
      ticket.listens_later = !certain;
    } catch (const Error&) {
      // A sandbox without a network can still run a job of one host.
      if (certain || (possible && !settings_.interface.empty())) throw;
    }
  }
  if (route_) route_->offer(ticket.text());
}

void Bootstrap::follow() {
  for (std::string obstacle;; vigil_.pause(obstacle)) {
    const std::string text = route_->fetch();
    const std::optional<Ticket> ticket = Ticket::parse(text);
    if (!ticket) {
      throw Error("cannot start the job: rank 0's ticket is malformed: " +
                  quote(shorten(text, 100)));
    }
    set_key(ticket->token);
    if (join_leaders_site(*ticket, obstacle) || join_from_afar(*ticket, obstacle)) return;
    if (route_->keeps_old_tickets()) continue;
    const char* const cure = ticket->endpoint ? ""
                                              : "; if it lives on another host than the launcher "
                                                "says, set PLAIT_TRANSPORT=tcp on all ranks";
    throw PeerError(concat("cannot start the job: rank ", launch.rank, " cannot reach rank 0 (",
                           obstacle, ')', cure),
                    {0});
  }
}

bool Bootstrap::join_leaders_site(const Ticket& ticket, std::string& obstacle) {
  obstacle = "PLAIT_SHM is 0 here, but not there";
  if (!settings_.shared_memory || ticket.socket_name.empty()) return false;
  try {
    connect_unix(ticket.socket_name);  // A full queue, too, shows that rank 0 is on this host.
  } catch (const Error& error) {
    obstacle = Failure::from(error).text;
    return false;
  }
  listen_anywhere();
  leader_address = ticket.socket_name;
  if (ticket.endpoint) open_tcp(ticket.endpoint->ips, ticket.listens_later);
  return true;
}

bool Bootstrap::join_from_afar(const Ticket& ticket, std::string& obstacle) {
  if (!ticket.endpoint) return false;
  const bool may_be_old = route_->keeps_old_tickets();
  const auto replaced = [&] { return may_be_old && route_->fetch() != ticket.text(); };
  Knock knock = vigil_.knock(*ticket.endpoint, key, replaced);
  while (!knock.socket) {
    obstacle = knock.detail;
    if (knock.denied()) {
      throw MismatchError("cannot start the job: rank 0 refuses this rank (" + obstacle + ')');
    }
    if (may_be_old || !ticket.listens_later || knock.loss == Loss::unreachable) return false;
    vigil_.pause(obstacle);
    knock = vigil_.knock(*ticket.endpoint, key);
  }
  // What has reached rank 0 will do best for the other ranks too.
  open_tcp({Ip::local_end(knock.socket).value_or(Ip())}, false);
  Endpoint leader = *ticket.endpoint;
  if (const std::optional<Ip> reached = Ip::remote_end(knock.socket)) {
    leader.ips = {*reached};
    leader_ip = reached->text();
  }
  leader_address = leader.text();
  site = launch.rank;
  // The first of a host to take this name is its gateway.
  const std::string gateway = "plait-" + key.derive(concat("gateway of user ", ::geteuid()));
  if (settings_.shared_memory) listener = listen_unix(address = gateway);
  if (listener) return true;
  if (settings_.shared_memory) leader_address = gateway;
  listen_anywhere();
  return true;
}

}  // namespace plait
