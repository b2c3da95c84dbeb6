// Finds the CPUs that this process may use: its affinity mask, and its cgroup (v1 or v2) CPU quota
// from /proc and the cgroup file system. No state: every call asks the system again.

#include "base/cores.h"

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <numeric>
#include <sstream>
#include <thread>

#include "base/environment.h"

namespace plait {
namespace {

// Far more CPUs than any kernel supports. It only ends the search for the size of the mask.
constexpr size_t kMaxCpuSets = 1024;

enum class Cgroup { v1, v2 };

bool lists_cpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

// This process's cgroup. Lines read "id:controllers:path", with no controllers for v2.
std::optional<std::string> own_cgroup(const std::string& root, Cgroup version) {
  std::ifstream file(root + "/proc/self/cgroup");
  std::string id, controllers, path;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    if (version == Cgroup::v2 ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return std::nullopt;
}

// mountinfo writes spaces and backslashes as a backslash and three octal digits.
std::string unescape(std::string path) {
  for (size_t at = 0; at + 3 < path.size(); ++at) {
    if (path[at] != '\\') continue;
    const int code = (path[at + 1] - '0') * 64 + (path[at + 2] - '0') * 8 + (path[at + 3] - '0');
    path.replace(at, 4, 1, static_cast<char>(code));
  }
  return path;
}

struct Mount {
  Cgroup version;
  std::string top;  // The cgroup that appears at `folder`.
  std::string folder;
};

// A line reads "id parent device top folder options... - type source controllers".
std::optional<Mount> parse_cpu_mount(const std::string& line) {
  std::istringstream fields(line);
  std::string other, top, folder, type, controllers;
  fields >> other >> other >> other >> top >> folder;
  while (fields && other != "-") fields >> other;
  fields >> type >> other >> controllers;
  if (type != "cgroup2" && !(type == "cgroup" && lists_cpu(controllers))) return std::nullopt;
  return Mount{type == "cgroup2" ? Cgroup::v2 : Cgroup::v1, unescape(top), unescape(folder)};
}

// The cgroup `path` relative to the mount's folder. Empty for the mount's top cgroup, which is also
// used for a cgroup that lies outside the mount.
std::string below_mount(const Mount& mount, const std::string& path) {
  const std::string top = mount.top == "/" ? "" : mount.top;
  if (!path.starts_with(top + "/") || path.starts_with(top + "/../")) return "";
  return path.substr(top.size());
}

// The limit that the cgroup at `folder` sets itself, in cores. No limit is written as "max" or -1.
std::optional<double> quota_in(const std::string& folder, Cgroup version) {
  // Read as words, because the program's locale may group digits with spaces.
  std::string quota_text, period_text;
  if (version == Cgroup::v2) {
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
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    if (line.find(" - cgroup") == std::string::npos) continue;
    const std::optional<Mount> mount = parse_cpu_mount(line);
    if (!mount) continue;
    const std::optional<std::string> own = own_cgroup(root, mount->version);
    if (!own) continue;
    const std::string folder = root + mount->folder;
    // The limits of all ancestors apply too.
    for (std::string path = below_mount(*mount, *own);; path.resize(path.rfind('/'))) {
      const std::optional<double> quota = quota_in(folder + path, mount->version);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (path.empty()) break;
    }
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
