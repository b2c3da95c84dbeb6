// Asks the system about the calling process. No state.

#include "runtime/this_process.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <fstream>

#include "base/cores.h"
#include "base/hash.h"

namespace plait {
namespace {

// Containers on one machine have different host names, but the same boot id. 0 if that is unknown.
uint64_t this_machine() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return boot_id.empty() ? 0 : hash_text(boot_id);
}

}  // namespace

void describe_this_process(Process& process) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  ::gethostname(host.data(), HOST_NAME_MAX);
  process.host_name = host.data();
  process.machine = this_machine();
  process.pid = ::getpid();
  const std::vector<int> cores = allowed_cores();
  process.core_mask.assign(cores.back() / 8 + 1, 0);
  for (const int core : cores) process.core_mask[core / 8] |= 1 << (core % 8);
  process.cpu_quota = cpu_quota().value_or(0);
}

}  // namespace plait
