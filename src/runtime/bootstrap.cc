#include "runtime/bootstrap.h"

#include <unistd.h>

#include <atomic>

#include "base/failure.h"
#include "base/hash.h"
#include "base/text.h"
#include "cluster/protocol.h"
#include "plait/error.h"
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

// What the launcher says, if that is about the job that `launch` describes.
std::optional<Launch> confirm(const Launch& launch) {
  try {
    const std::optional<Launch> launched = Launch::from_environment();
    if (launched && launched->rank == launch.rank && launched->size == launch.size) return launched;
  } catch (const ArgumentError&) {  // NOLINT(bugprone-empty-catch): the arguments overrule it.
  }
  return std::nullopt;
}

}  // namespace

Launch choose_launch(const ContextOptions& options) {
  if (options.rank.has_value() != options.size.has_value()) {
    throw ArgumentError(options.rank ? "rank is given, but size is not"
                                     : "size is given, but rank is not");
  }
  if (!options.rank || !options.size) return Launch::from_environment().value_or(Launch{});
  const Launch launch{*options.rank, *options.size};
  if (launch.size < 1 || launch.size > kMaxRanks) {
    throw ArgumentError(concat("size is ", launch.size, ", but must be 1 to ", kMaxRanks));
  }
  if (launch.rank < 0 || launch.rank >= launch.size) {
    throw ArgumentError(concat("rank is ", launch.rank, ", but must be 0 to ", launch.size - 1));
  }
  return confirm(launch).value_or(launch);
}

Bootstrap::Bootstrap(const ContextOptions& options, const Settings& settings, Seconds timeout,
                     Loop& loop, Poller& poller)
    : launch(choose_launch(options)),
      settings_(settings),
      vigil_(loop, poller,
             {launch.rank,
              timeout,
              settings.host_timeout,
              {.after = settings.warn_after},
              options.check_interrupt}),
      launchers_job_(confirm(launch).has_value()) {
  route_ = choose_route(options);
  if (launch.rank == 0 && (route_ || launch.size == 1)) {
    lead();
  } else if (route_) {
    follow();
  } else {
    meet_locally();
  }
}

uint64_t Bootstrap::take_round(const std::string& meeting) {
  meeting_ = meeting;
  return contexts_so_far(meeting_);
}

void Bootstrap::mark_used() const {
  if (meeting_.empty()) return;
  contexts_in_job = contexts_so_far(meeting_) + 1;
  counted_job = hash_text(meeting_);
}

// Null if no ticket is needed.
std::unique_ptr<Route> Bootstrap::choose_route(const ContextOptions& options) {
  if (options.broadcast) return broadcast_route(options.broadcast);
  if (launch.size == 1) return nullptr;
  if (const std::optional<HostPort>& leader = settings_.leader) {
    if (settings_.secret.empty()) {
      throw ArgumentError("PLAIT_LEADER is set, but PLAIT_SECRET is not");
    }
    return leader_route(vigil_, *leader, settings_.secret, take_round(concat(leader->port)));
  }
  if (!settings_.file.empty()) {
    return file_route(vigil_, settings_.file, take_round(settings_.file));
  }
  if (launch.spread != Spread::many_hosts && !settings_.launcher.job.empty()) {
    return settings_.shared_memory ? nullptr : local_route(vigil_, local_name());
  }
  if (auto route = launchers_job_ ? launchers_route() : nullptr) return route;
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
      settings_.launcher.has_pmix ? ", or add libpmix.so.2's folder to LD_LIBRARY_PATH" : "",
      settings_.launcher.slurm_leader ? "; under srun, PLAIT_SECRET alone will do" : ""));
}

std::unique_ptr<Route> Bootstrap::launchers_route() {
  const Launcher& launcher = settings_.launcher;
  const uint64_t round = take_round(launcher.job + "/launcher");
  if (launcher.agent_store) {
    return store_route(vigil_, *launcher.agent_store,
                       concat("/plait/ticket/", launcher.run_id, '/', round));
  }
  // Those below count their own processes, which are not the ranks if torchrun runs between.
  if (!launcher.run_id.empty()) return nullptr;
  if (launcher.slurm_leader && !settings_.secret.empty()) {
    return leader_route(vigil_, *launcher.slurm_leader, settings_.secret, round);
  }
  if (launcher.pmi_fd) return pmi_route(vigil_, *launcher.pmi_fd, round);
  return launcher.has_pmix ? pmix_route(vigil_, launcher.mpi_library_folder, round) : nullptr;
}

std::string Bootstrap::local_name() {
  const std::string& job = settings_.launcher.job;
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
std::vector<Ip> Bootstrap::likely_addresses() const {
  const std::string& host =
      settings_.leader ? settings_.leader->host : settings_.launcher.master_host;
  std::vector<Ip> sources;
  if (host.empty()) return sources;
  for (const Ip& ip : resolve(host)) {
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

void Bootstrap::lead() {
  listen_anywhere();
  leader_address = address;
  Ticket ticket{random_hex(), settings_.shared_memory ? address : "", std::nullopt};
  set_key(ticket.token);
  const bool certain = !settings_.shared_memory || settings_.leader.has_value() ||
                       launch.spread == Spread::many_hosts;
  const bool possible = launch.spread == Spread::unknown || settings_.transport.has_value();
  if (launch.size > 1 && (certain || possible)) {
    try {
      open_tcp(likely_addresses(), !certain);
      ticket.endpoint = tcp->endpoint;
      ticket.listens_later = !certain;
    } catch (const Error&) {
      // A sandbox without a network can still run a job of one host.
      if (certain || !settings_.interface.empty()) throw;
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
    connect_unix(ticket.socket_name);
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
