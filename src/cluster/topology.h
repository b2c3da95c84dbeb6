#pragma once

#include <span>
#include <vector>

#include "cluster/process.h"

namespace plait {

// Which processes of the job, or of a group, share a host. Processes are named by their index:
// their rank in the job, or in the group. Hosts are numbered in the order of their lowest indices.
// Immutable, so any thread may read it.
class Topology {
 public:
  Topology() = default;
  // `host_ids` has a Process::host_id for each process, and `self` is the index of this one.
  Topology(std::span<const uint64_t> host_ids, int self);

  // `roster` has all processes, in rank order. Each host's leader is its gateway, the rank through
  // which the others applied to join the job, since that rank is connected to rank 0 already.
  static Topology of_job(std::span<const Process> roster, Rank self);
  // `members` are ranks of the job, and `self` is an index into them. Each host's leader is its
  // member with the lowest index.
  static Topology of_group(std::span<const Process> roster, std::span<const Rank> members,
                           int self);

  int host_count() const { return static_cast<int>(members_.size()); }
  int own_host() const { return own_host_; }
  int host_of(int index) const { return host_of_[index]; }
  // A host's processes: its leader, and then the others in ascending order.
  const std::vector<int>& members(int host) const { return members_[host]; }
  const std::vector<int>& local_members() const { return members_[own_host_]; }
  int leader(int host) const { return members_[host].front(); }
  // How many processes of the same host have a lower index.
  int local_index(int index) const { return local_index_[index]; }
  // The first of members(host) that is among `candidates`. There must be one.
  int first_among(int host, std::span<const int> candidates) const;

 private:
  std::vector<std::vector<int>> members_;
  std::vector<int> host_of_;
  std::vector<int> local_index_;
  int own_host_ = 0;
};

}  // namespace plait
