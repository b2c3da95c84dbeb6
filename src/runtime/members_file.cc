// The file holds one line: this process's pid, and then the other members' in ascending order.

#include "runtime/members_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "base/environment.h"
#include "base/fd.h"
#include "runtime/group_handle.h"

namespace plait {
namespace {

// The path goes through /proc, where it may mean another file by now, or in another PID namespace.
// So only a file with the launcher's seals will do.
Fd open_members_file() {
  const std::string path(environment::variable("PLAIT_MEMBERS_FILE"));
  if (path.empty()) return {};
  Fd file(::open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
  if (!file || ::fcntl(file.get(), F_GET_SEALS) != (F_SEAL_SHRINK | F_SEAL_SEAL)) return {};
  return file;
}

std::string members_line(const Group& group) {
  const Channel& channel = GroupHandle::of(group).channel();
  const Roster& roster = channel.messenger().roster();
  const Process& self = roster.self();
  std::vector<int32_t> pids;
  for (const Rank rank : channel.members()) {
    // With PLAIT_SHM=0 one launcher's ranks count as different hosts.
    const bool is_near = roster.is_local(rank) || roster[rank].host_name == self.host_name;
    if (is_near && rank != self.rank) pids.push_back(roster[rank].pid);
  }
  std::ranges::sort(pids);
  std::string line = str_format("{}", self.pid);
  for (const int32_t pid : pids) line += str_format(" {}", pid);
  return line + '\n';
}

void write_members(const Fd& file, const Group& group) {
  const std::string line = members_line(group);
  std::ignore = ::pwrite(file.get(), line.data(), line.size(), 0);
}

}  // namespace

void record_members(const Group& world) {
  if (const Fd file = open_members_file()) write_members(file, world);
}

void record_survivors(const Group& group, const Group& survivors) {
  const Fd file = open_members_file();
  if (!file) return;
  const std::string before = members_line(group);
  std::string recorded(before.size(), '\0');
  std::ignore = ::pread(file.get(), recorded.data(), recorded.size(), 0);
  if (recorded == before) write_members(file, survivors);
}

}  // namespace plait
