#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "plait/types.h"

namespace plait {

// This process's place in its job, as the launcher tells it.
struct Launch {
  enum class Spread : uint8_t { unknown, one_host, many_hosts };

  Rank rank = 0;
  int size = 1;
  Spread spread = Spread::unknown;
  // The ranks are the processes that mpirun or srun started, also if a script has copied their
  // numbers to RANK. They are not if torchrun runs in between.
  bool managed = false;

  // Nothing without a launcher, or with one that has to be asked. Throws ArgumentError, naming the
  // variable.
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

// MPICH's launcher passes a socket to each process, or with -pmi-port an address and an id.
struct PmiAddress {
  std::optional<int> fd;
  HostPort port;
  std::string id;
  std::optional<int> local_size;

  static std::optional<PmiAddress> from_environment();
};

// The innermost of mpirun, srun and their like. A process also inherits the variables of those
// further out, which describe other processes, and perhaps on some hosts only.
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
  // Equal on all ranks of this run of the job on this host, and on no other job's. May be empty.
  std::string job;
  // The process manager's name for the job, if it has one that is equal on all hosts.
  std::string global_job;

  std::string master_host;
  // MASTER_ADDR, unless that is loopback, and a port made from `master_job`. MASTER_PORT itself is
  // left to torch's store.
  std::optional<HostPort> master_leader;
  std::string master_job;  // Tells apart the jobs that share a MASTER_ADDR, as far as possible.

  // The rest is set only for a job that the launcher has started.
  std::optional<HostPort> agent_store;  // torchrun's.
  std::string run_id;
  std::optional<PmiAddress> pmi;
  bool has_pmix = false;
  std::optional<HostPort> slurm_leader;  // The step's first host, and a port made from its number.

  // `launched` is what the launcher says, if that is about this job.
  static Launcher from_environment(const std::optional<Launch>& launched);
};

}  // namespace plait
