#include "runtime/launch.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "base/hash.h"
#include "cluster/protocol.h"
#include "runtime/environment.h"
#include "transport/tcp/endpoint.h"

namespace plait {
namespace {

using environment::integer;
using environment::parse;
using environment::variable;

bool is_set(const char* name) { return !variable(name).empty(); }

std::optional<int> number_in(const char* name) { return parse<int>(variable(name)); }

struct Variables {
  const char* rank = "";
  const char* size = "";
  const char* local_size = "";
};

constexpr Variables kTorchrun = {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"};
constexpr Variables kOpenMpi = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Variables kPmi = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"};
// A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process.
constexpr Variables kSlurm = {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"};

Variables variables_of(ProcessManager manager) {
  if (manager == ProcessManager::open_mpi) return kOpenMpi;
  if (manager == ProcessManager::pmi) return kPmi;
  return manager == ProcessManager::slurm ? kSlurm : Variables{};
}

std::optional<Launch> read_launch(const Variables& names) {
  const std::optional<int> size = integer(names.size, 1, kMaxRanks);
  const std::optional<Rank> rank = integer(names.rank, 0, size.value_or(kMaxRanks) - 1);
  if (rank && size) {
    return Launch{*rank, *size, Launch::spread_of(number_in(names.local_size), *size)};
  }
  if (rank) throw ArgumentError(concat(names.rank, " is set, but ", names.size, " is not"));
  if (size) throw ArgumentError(concat(names.size, " is set, but ", names.rank, " is not"));
  return std::nullopt;
}

// Whether the step's variables describe these processes. Under mpirun they describe its daemons.
bool is_srun(ProcessManager manager) {
  if (manager != ProcessManager::pmi) return manager == ProcessManager::slurm;
  return !is_set(kPmi.local_size) && variable(kPmi.size) == variable(kSlurm.size);
}

Launch::Spread spread_under(ProcessManager manager, int size) {
  if (!is_srun(manager)) {
    return Launch::spread_of(number_in(variables_of(manager).local_size), size);
  }
  const std::optional<int> hosts = number_in("SLURM_STEP_NUM_NODES");
  if (!hosts) return Launch::Spread::unknown;
  return *hosts == 1 ? Launch::Spread::one_host : Launch::Spread::many_hosts;
}

std::string slurm_step() {
  return concat("slurm/", variable("SLURM_JOB_ID"), '.', variable("SLURM_STEP_ID"));
}

// MPICH names no job, but on each host one process holds the other end of all ranks' sockets.
std::string pmi_job(const PmiAddress& address) {
  if (!address.fd) return concat("pmi/", variable("PMI_PORT"));
  ucred peer{};
  socklen_t size_bytes = sizeof(peer);
  ::getsockopt(*address.fd, SOL_SOCKET, SO_PEERCRED, &peer, &size_bytes);
  // Some sandboxes answer with the caller's own pid.
  return peer.pid != 0 && peer.pid != ::getpid() ? concat("pmi/", peer.pid) : "";
}

std::optional<PmiAddress> pmi_under(ProcessManager manager) {
  const bool speaks_pmi = manager == ProcessManager::pmi || manager == ProcessManager::pmi_port;
  return speaks_pmi ? PmiAddress::from_environment() : std::nullopt;
}

std::string global_job_under(ProcessManager manager) {
  if (is_srun(manager)) return slurm_step();
  return pmi_under(manager) ? "" : std::string(variable("PMIX_NAMESPACE"));
}

// Unrelated jobs often export one MASTER_PORT, so the port alone is no name.
std::string master_job(const std::string& managers_job) {
  return concat(variable("MASTER_PORT"), '/', variable("TORCHELASTIC_RUN_ID"), '/',
                managers_job.empty() ? variable("SLURM_JOB_ID") : managers_job);
}

std::string job_name(ProcessManager manager, bool managed) {
  std::string text = global_job_under(manager);
  if (const auto pmi = pmi_under(manager); pmi && text.empty()) text = pmi_job(*pmi);
  if (is_set("PLAIT_JOB")) {
    text = variable("PLAIT_JOB");
  } else if (is_set("MASTER_PORT")) {
    // The ranks of a job that is not managed may come from several steps.
    text = concat(variable("MASTER_ADDR"), ':', master_job(managed ? text : ""));
  }
  return text.empty() ? text : concat(text, '/', variable("TORCHELASTIC_RESTART_COUNT"));
}

uint16_t port_for(std::string_view job) {
  constexpr uint16_t kFirstPort = 15000;  // These lie below the kernel's own choices.
  constexpr uint16_t kPorts = 14000;
  return static_cast<uint16_t>(kFirstPort + hash_text(job) % kPorts);
}

// Goes by the text, since a host's own name may resolve to loopback there and not elsewhere.
bool may_be_remote(std::string_view host) {
  const std::optional<Ip> ip = Ip::parse(host);
  return ip ? !ip->is_loopback() : !host.empty() && host != "localhost";
}

// The first host of a Slurm list such as "gpu[03-05,9],cpu1".
std::string first_slurm_host(std::string_view hosts) {
  std::string host;
  while (!hosts.empty() && hosts.front() != ',') {
    size_t taken = 1;
    if (hosts.front() == '[') {
      host += hosts.substr(1, hosts.find_first_of("-,]") - 1);
      taken = std::min(hosts.find(']'), hosts.size() - 1) + 1;
    } else {
      host += hosts.front();
    }
    hosts.remove_prefix(taken);
  }
  return host;
}

}  // namespace

ProcessManager find_process_manager() {
  if (is_set(kOpenMpi.size)) return ProcessManager::open_mpi;
  if (is_set(kPmi.size)) return ProcessManager::pmi;
  if (is_set("PMI_PORT") && is_set("PMI_ID")) return ProcessManager::pmi_port;
  const bool is_slurms_pmix =
      !is_set("PMIX_NAMESPACE") || variable("PMIX_NAMESPACE").starts_with("slurm.pmix.");
  if (is_set(kSlurm.size) && (is_slurms_pmix || !is_set("PMIX_RANK"))) return ProcessManager::slurm;
  if (is_set("PMIX_RANK")) return ProcessManager::pmix;
  // A rank without a size is an error, and must not pass for a world of one.
  if (is_set(kOpenMpi.rank)) return ProcessManager::open_mpi;
  return is_set(kPmi.rank) ? ProcessManager::pmi : ProcessManager::none;
}

Launch::Spread Launch::spread_of(std::optional<int> local_size, int size) {
  if (!local_size) return Spread::unknown;
  return *local_size >= size ? Spread::one_host : Spread::many_hosts;
}

std::optional<Launch> Launch::from_environment() {
  const ProcessManager manager = find_process_manager();
  const Variables names = variables_of(manager);
  const bool sizes_agree = variable(kTorchrun.size) == variable(names.size);
  // Batch scripts often export WORLD_SIZE, and leave the rank to srun.
  const bool has_own_rank = is_set(kTorchrun.rank) || (is_set(kTorchrun.size) && !sizes_agree);
  std::optional<Launch> launch = read_launch(has_own_rank ? kTorchrun : names);
  if (!launch) return std::nullopt;
  // Sizes decide, and ranks do not, so that all ranks come to the same conclusion.
  const bool may_agree = !is_set(names.size) && launch->spread == Spread::many_hosts;
  launch->managed = !has_own_rank || (!is_set("TORCHELASTIC_RUN_ID") && (sizes_agree || may_agree));
  if (launch->managed && launch->spread == Spread::unknown) {
    launch->spread = spread_under(manager, launch->size);
  }
  return launch;
}

std::optional<HostPort> HostPort::parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find_first_of(":/") != std::string_view::npos) {
    return std::nullopt;
  }
  const uint16_t port = environment::parse<uint16_t>(text.substr(colon + 1)).value_or(0);
  if (host.empty() || port == 0) return std::nullopt;
  return HostPort{std::string(host), port};
}

std::optional<PmiAddress> PmiAddress::from_environment() {
  PmiAddress address;
  address.fd = number_in("PMI_FD");
  address.id = variable("PMI_ID");
  address.local_size = number_in(kPmi.local_size);
  if (address.fd) return address;
  if (!is_set("PMI_PORT") || address.id.empty()) return std::nullopt;
  const std::optional<HostPort> port = HostPort::parse(variable("PMI_PORT"));
  if (!port) return std::nullopt;
  address.port = *port;
  return address;
}

Launcher Launcher::from_environment(const std::optional<Launch>& launched) {
  const ProcessManager manager = find_process_manager();
  const bool managed = launched && launched->managed;
  Launcher launcher;
  launcher.job = job_name(manager, managed);
  launcher.master_host = variable("MASTER_ADDR");
  const std::optional<uint16_t> port = parse<uint16_t>(variable("MASTER_PORT"));
  if (!is_set("PLAIT_JOB")) {
    if (managed) launcher.global_job = global_job_under(manager);
    launcher.master_job =
        concat(plait::master_job(launcher.global_job), '/', variable("TORCHELASTIC_RESTART_COUNT"));
    if (port && may_be_remote(launcher.master_host)) {
      launcher.master_leader = {launcher.master_host, port_for(launcher.master_job)};
    }
  } else if (!launched || launched->spread != Launch::Spread::many_hosts) {
    return launcher;  // PLAIT_JOB is for one host.
  }
  if (!launched) return launcher;
  if (variable("TORCHELASTIC_USE_AGENT_STORE") == "True" && port) {
    launcher.agent_store = {launcher.master_host, *port};
  }
  launcher.run_id = variable("TORCHELASTIC_RUN_ID");
  if (managed) {
    launcher.pmi = pmi_under(manager);
    launcher.has_pmix = is_set("PMIX_NAMESPACE");
  }
  // This also serves a step whose tasks each start several ranks.
  const bool fills_step =
      managed || (launcher.run_id.empty() && launched->spread == Launch::Spread::many_hosts);
  if (fills_step && is_srun(manager) && is_set("SLURM_STEP_NODELIST")) {
    launcher.slurm_leader = {first_slurm_host(variable("SLURM_STEP_NODELIST")),
                             port_for(slurm_step())};
  }
  return launcher;
}

}  // namespace plait
