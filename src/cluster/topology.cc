// Groups the processes of a job, or of a group, by the host that they share. A Topology is
// immutable once it is built, so it needs no lock.

#include "cluster/topology.h"

#include <algorithm>
#include <unordered_map>

namespace plait {

Topology::Topology(std::span<const uint64_t> host_ids, int self) {
  std::unordered_map<uint64_t, int> numbers;
  for (int index = 0; index < std::ssize(host_ids); ++index) {
    const auto [entry, added] = numbers.try_emplace(host_ids[index], host_count());
    if (added) members_.emplace_back();
    host_of_.push_back(entry->second);
    local_index_.push_back(static_cast<int>(members_[entry->second].size()));
    members_[entry->second].push_back(index);
  }
  own_host_ = host_of(self);
}

Topology Topology::of_job(std::span<const Process> roster, Rank self) {
  std::vector<uint64_t> host_ids(roster.size());
  std::ranges::transform(roster, host_ids.begin(), &Process::host_id);
  Topology topology(host_ids, self);
  for (std::vector<int>& ranks : topology.members_) {
    std::ranges::stable_partition(ranks, [&](ProcessId rank) { return !roster[rank].relayed; });
  }
  return topology;
}

Topology Topology::of_group(std::span<const Process> roster, std::span<const Rank> members,
                            int self) {
  std::vector<uint64_t> host_ids(members.size());
  std::ranges::transform(members, host_ids.begin(),
                         [&](ProcessId rank) { return roster[rank].host_id; });
  return {host_ids, self};
}

int Topology::first_among(int host, std::span<const int> candidates) const {
  return *std::ranges::find_first_of(members_[host], candidates);
}

}  // namespace plait
