// Finds the CPUs that this process may use: its affinity mask, and its cgroup (v1 or v2) CPU quota
// from /proc and the cgroup file system. No state: every call asks the system again.

#include "base/cores.h"

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <numeric>
#include <thread>

#include "base/cgroups.h"
#include "base/environment.h"

namespace plait {
namespace {

// Far more CPUs than any kernel supports. It only ends the search for the size of the mask.
constexpr size_t kMaxCpuSets = 1024;

// The limit that a cgroup sets itself, in cores. No limit is written as "max" or -1.
std::optional<double> quota_in(const Cgroup& cgroup) {
  const auto& [version, folder] = cgroup;
  // Read as words, because the program's locale may group digits with spaces.
  std::string quota_text, period_text;
  if (version == Cgroup::Version::v2) {
    std::ifstream(folder + "/cpu.max") >> quota_text >> period_text;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota_text;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period_text;
  }
  const int64_t quota = environment::parse<int64_t>(quota_text).value_or(0);
  const int64_t period = environment::parse<int64_t>(period_text).value_or(0);
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<double>(quota) / static_cast<double>(period);
}

}  // namespace

std::vector<int> allowed_cores() {
  std::vector<int> cores;
  for (size_t sets = 1; sets <= kMaxCpuSets; sets *= 2) {
    std::vector<cpu_set_t> mask(sets);
    const size_t size_bytes = sets * sizeof(cpu_set_t);
    if (::sched_getaffinity(0, size_bytes, mask.data()) == 0) {
      for (size_t core = 0; core < size_bytes * 8; ++core) {
        if (CPU_ISSET_S(core, size_bytes, mask.data())) cores.push_back(static_cast<int>(core));
      }
      return cores;
    }
    if (errno != EINVAL) break;  // EINVAL means that the kernel's mask is larger.
  }
  cores.resize(std::max(1U, std::thread::hardware_concurrency()));
  std::iota(cores.begin(), cores.end(), 0);
  return cores;
}

std::optional<double> cpu_quota(const std::string& root) {
  std::optional<double> tightest;
  for (const Cgroup& cgroup : cgroups_of("self", "cpu", root)) {
    const std::optional<double> quota = quota_in(cgroup);
    if (quota && (!tightest || *quota < *tightest)) tightest = quota;
  }
  return tightest;
}

bool pin_to_core(int core) {
  std::vector<cpu_set_t> mask(static_cast<size_t>(core) / CPU_SETSIZE + 1);
  const size_t size_bytes = mask.size() * sizeof(cpu_set_t);
  CPU_SET_S(core, size_bytes, mask.data());
  return ::sched_setaffinity(0, size_bytes, mask.data()) == 0;
}

}  // namespace plait
