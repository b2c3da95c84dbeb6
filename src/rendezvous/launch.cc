// Interprets the environment variables of torchrun, Open MPI, MPICH (PMI), PMIx and Slurm: this
// process's rank, the job's size and name, and where rank 0 may be found. Launchers nest, so a
// process may have several sets of variables. No state.

#include "rendezvous/launch.h"

#include <unistd.h>

#include <algorithm>

#include "base/environment.h"
#include "base/hash.h"
#include "base/limits.h"
#include "transport/shm/unix_socket.h"
#include "transport/tcp/ip.h"

namespace plait {
namespace {

using environment::integer;
using environment::parse;
using environment::variable;

bool is_set(const char* name) { return !variable(name).empty(); }

std::optional<int> number_in(const char* name) { return parse<int>(variable(name)); }

// The names under which one launcher gives these three numbers.
struct Variables {
  const char* rank = "";
  const char* size = "";
  const char* local_size = "";
};

constexpr Variables kTorchrun = {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"};
constexpr Variables kOpenMpi = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Variables kPmi = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"};
// Not SLURM_NTASKS: a batch script has that and SLURM_PROCID too, but is one process.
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
  if (rank) throw ArgumentError(str_format("{} is set, but {} is not", names.rank, names.size));
  if (size) throw ArgumentError(str_format("{} is set, but {} is not", names.size, names.rank));
  return std::nullopt;
}

// Whether the variables of Slurm's step (one run of srun) describe this job's processes. Under
// mpirun they describe mpirun's daemons.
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
  return str_format("slurm/{}.{}", variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID"));
}

// MPICH gives the job no name. But on each host one process holds the other end of all ranks'
// sockets, so its pid serves as the name. Empty if that pid is unknown.
std::string pmi_job(const PmiAddress& address) {
  if (!address.fd) return str_format("pmi/{}", variable("PMI_PORT"));
  const int pid = peer_pid(*address.fd);
  // Some sandboxes answer with the caller's own pid.
  return pid != 0 && pid != ::getpid() ? str_format("pmi/{}", pid) : "";
}

std::optional<PmiAddress> pmi_under(ProcessManager manager) {
  const bool speaks_pmi = manager == ProcessManager::pmi || manager == ProcessManager::pmi_port;
  return speaks_pmi ? PmiAddress::from_environment() : std::nullopt;
}

// The process manager's name for the job, if it has one that is equal on all hosts.
std::string global_job_under(ProcessManager manager) {
  if (is_srun(manager)) return slurm_step();
  return pmi_under(manager) ? "" : std::string(variable("PMIX_NAMESPACE"));
}

// A name that tells apart the jobs that share a MASTER_ADDR. Unrelated jobs often export the same
// MASTER_PORT, so the name includes the process manager's name for the job.
std::string master_job(const std::string& managers_job) {
  return str_format("{}/{}/{}", variable("MASTER_PORT"), variable("TORCHELASTIC_RUN_ID"),
                    managers_job.empty() ? variable("SLURM_JOB_ID") : managers_job);
}

// A name that is equal on this job's ranks on this host, and on no other job's. May be empty.
std::string job_name(ProcessManager manager, bool managed) {
  std::string text = global_job_under(manager);
  if (const auto pmi = pmi_under(manager); pmi && text.empty()) text = pmi_job(*pmi);
  if (is_set("PLAIT_JOB")) {
    text = variable("PLAIT_JOB");
  } else if (is_set("MASTER_PORT")) {
    // Unless the job is Launch::managed, its ranks may come from several steps, so leave the step
    // out.
    text = str_format("{}:{}", variable("MASTER_ADDR"), master_job(managed ? text : ""));
  }
  // `plait run --restart` replaces ranks one by one, so their counts differ.
  if (text.empty() || is_set("PLAIT_JOIN")) return text;
  return str_format("{}/{}", text, variable("TORCHELASTIC_RESTART_COUNT"));
}

uint16_t port_for(std::string_view job) {
  constexpr uint16_t kFirstPort = 15000;  // The range ends below the kernel's ephemeral ports.
  constexpr uint16_t kPorts = 14000;
  return static_cast<uint16_t>(kFirstPort + hash_text(job) % kPorts);
}

// False if `host` is empty or plainly loopback. Decides without a lookup, since a host's name may
// resolve to loopback on that host alone, and all ranks must decide alike.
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
  const bool uses_torch_names = is_set(kTorchrun.rank) || (is_set(kTorchrun.size) && !sizes_agree);
  std::optional<Launch> launch = read_launch(uses_torch_names ? kTorchrun : names);
  if (!launch) return std::nullopt;
  // Compare sizes and not ranks, so that all ranks come to the same conclusion. A process manager
  // that sets no size may still have started a job that spans hosts.
  const bool manager_may_match = !is_set(names.size) && launch->spread == Spread::many_hosts;
  launch->managed =
      !uses_torch_names || (!is_set("TORCHELASTIC_RUN_ID") && (sizes_agree || manager_may_match));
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
  const std::optional<int> fd = number_in("PMI_FD");
  const std::optional<HostPort> port = HostPort::parse(variable("PMI_PORT"));
  const std::string id(variable("PMI_ID"));
  if (!fd && (!port || id.empty())) return std::nullopt;
  return PmiAddress{fd, port.value_or(HostPort{}), id, number_in(kPmi.local_size)};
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
    launcher.master_job = str_format("{}/{}", plait::master_job(launcher.global_job),
                                     variable("TORCHELASTIC_RESTART_COUNT"));
    if (port && may_be_remote(launcher.master_host)) {
      // Where rank 0 listens. MASTER_PORT itself is left to torch's store.
      launcher.master_leader = {launcher.master_host, port_for(launcher.master_job)};
    }
  } else if (!launched || launched->spread != Launch::Spread::many_hosts) {
    return launcher;  // PLAIT_JOB finds rank 0, unless the job is known to span hosts.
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
  // Whether the job is the whole Slurm step, so that rank 0 is on the step's first host. That
  // includes a step whose tasks each start several ranks.
  const bool fills_step =
      managed || (launcher.run_id.empty() && launched->spread == Launch::Spread::many_hosts);
  if (fills_step && is_srun(manager) && is_set("SLURM_STEP_NODELIST")) {
    launcher.slurm_leader = {first_slurm_host(variable("SLURM_STEP_NODELIST")),
                             port_for(slurm_step())};
    launcher.is_on_slurm_leader = !is_set("SLURM_NODEID") || variable("SLURM_NODEID") == "0";
  }
  return launcher;
}

}  // namespace plait
