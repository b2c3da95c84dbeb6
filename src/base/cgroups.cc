// Finds a process's cgroups (v1 or v2) from /proc. No state: every call asks the system again.

#include "base/cgroups.h"

#include <fstream>
#include <optional>
#include <sstream>

namespace plait {
namespace {

bool lists_controller(const std::string& controllers, std::string_view wanted) {
  return ("," + controllers + ",").find("," + std::string(wanted) + ",") != std::string::npos;
}

// The cgroup that a process's list names. Lines read "id:controllers:path", with no controllers for
// v2.
std::optional<std::string> listed_cgroup(const std::string& list, Cgroup::Version version,
                                         std::string_view controller) {
  std::ifstream file(list);
  std::string id, controllers, path;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    const bool is_v2 = version == Cgroup::Version::v2;
    if (is_v2 ? controllers.empty() : lists_controller(controllers, controller)) return path;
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
  Cgroup::Version version;
  std::string top;  // The cgroup that appears at `folder`.
  std::string folder;
};

// A line reads "id parent device top folder options... - type source controllers".
std::optional<Mount> parse_mount(const std::string& line, std::string_view controller) {
  std::istringstream fields(line);
  std::string other, top, folder, type, controllers;
  fields >> other >> other >> other >> top >> folder;
  while (fields && other != "-") fields >> other;
  fields >> type >> other >> controllers;
  if (type != "cgroup2" && !(type == "cgroup" && lists_controller(controllers, controller)))
    return std::nullopt;
  return Mount{type == "cgroup2" ? Cgroup::Version::v2 : Cgroup::Version::v1, unescape(top),
               unescape(folder)};
}

// The cgroup `path` relative to the mount's folder. Empty for the mount's top cgroup, which is also
// used for a cgroup that lies outside the mount.
std::string below_mount(const Mount& mount, const std::string& path) {
  const std::string top = mount.top == "/" ? "" : mount.top;
  if (!path.starts_with(top + "/") || path.starts_with(top + "/../")) return "";
  return path.substr(top.size());
}

}  // namespace

std::vector<Cgroup> cgroups_of(const std::string& process, std::string_view controller,
                               const std::string& root) {
  std::vector<Cgroup> cgroups;
  const std::string list = root + "/proc/" + process + "/cgroup";
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    if (line.find(" - cgroup") == std::string::npos) continue;
    const std::optional<Mount> mount = parse_mount(line, controller);
    if (!mount) continue;
    const std::optional<std::string> own = listed_cgroup(list, mount->version, controller);
    if (!own) continue;
    const std::string folder = root + mount->folder;
    for (std::string path = below_mount(*mount, *own);; path.resize(path.rfind('/'))) {
      // The root cgroup, "/", is the mount's folder, which comes last.
      if (path != "/") cgroups.push_back({mount->version, folder + path});
      if (path.empty()) break;
    }
  }
  return cgroups;
}

}  // namespace plait
