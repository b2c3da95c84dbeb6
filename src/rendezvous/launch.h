#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "plait/types.h"

// What the launcher (torchrun, mpirun, srun or `plait run`) has put in this process's environment.
// The structs are plain values, and the functions change nothing. A process manager is mpirun, srun
// or their like, and a Slurm step is one run of srun.

namespace plait {

// This process's rank and its job's size.
struct Launch {
  // Whether the job's ranks share one host.
  enum class Spread : uint8_t { unknown, one_host, many_hosts };

  Rank rank = 0;
  int size = 1;
  Spread spread = Spread::unknown;
  // Whether the ranks are the very processes that mpirun or srun started, even if a script has
  // copied their numbers to RANK. False if mpirun or srun started torchrun, and torchrun the ranks.
  bool managed = false;

  // Nothing without a launcher, or with one that has to be asked for the size. Throws ArgumentError
  // if a variable is invalid or missing, and names it.
  static std::optional<Launch> from_environment();
  // From `local_size`, the number of ranks on this host.
  static Spread spread_of(std::optional<int> local_size, int size);
};

struct HostPort {
  std::string host;
  uint16_t port = 0;

  // "node7:29400" or "[fd00::1]:29400".
  static std::optional<HostPort> parse(std::string_view text);
};

// How to reach a launcher that speaks PMI, such as MPICH's. It passes each process an open socket,
// or with -pmi-port an address and an id.
struct PmiAddress {
  std::optional<int> fd;
  HostPort port;
  std::string id;
  std::optional<int> local_size;

  static std::optional<PmiAddress> from_environment();
};

// The innermost process manager, since they can nest. A process also inherits the variables of
// those further out, but those variables describe other processes, and may be set on some hosts
// only.
enum class ProcessManager : uint8_t {
  none,
  open_mpi,
  pmi,
  slurm,
  // These two tell the size only when they are asked.
  pmi_port,
  pmix,
};

ProcessManager find_process_manager();

// What the launcher offers for finding rank 0.
struct Launcher {
  // A name that is equal on all ranks of this run of the job on this host, and on no other job's
  // ranks. May be empty.
  std::string job;
  // The process manager's name for the job, if it has one that is equal on all hosts.
  std::string global_job;

  std::string master_host;  // MASTER_ADDR
  // MASTER_ADDR, unless that is loopback, with a port that is derived from `master_job`.
  // MASTER_PORT itself is left to torch's store.
  std::optional<HostPort> master_leader;
  std::string master_job;  // Tells apart the jobs that share a MASTER_ADDR, as far as possible.

  // The rest is set only for a job that the launcher has started.
  std::optional<HostPort> agent_store;  // torchrun's.
  std::string run_id;                   // torchrun's.
  std::optional<PmiAddress> pmi;
  bool has_pmix = false;  // The launcher has a PMIx server.
  // The Slurm step's first host, with a port that is derived from the job's and the step's ids.
  std::optional<HostPort> slurm_leader;
  bool is_on_slurm_leader = true;  // As far as Slurm tells.

  // `launched` is what the launcher says, or nothing if it has not started this job.
  static Launcher from_environment(const std::optional<Launch>& launched);
};

}  // namespace plait
