#pragma once

#include <map>
#include <span>
#include <vector>

#include "plait/ps.h"
#include "ps/protocol.h"

namespace plait::ps {

inline constexpr int kMaxReplicas = 8;

// A job's options as the protocol needs them. A plain value.
struct Policy {
  Mode mode = Mode::sync;
  // step() blocks while more steps than this are unacknowledged: 0 in sync mode, the staleness in
  // stale mode, and only back-pressure in async mode.
  uint32_t window = 0;
  uint32_t replicas = 1;
  uint32_t min_workers = 1;
};

// Which node is which server or worker, and which servers hold each partition. Every node computes
// the same map, at the start and whenever replacements join. A plain value.
//
// A server is known by its index in the map. The partitions of an index never change, and a
// replacement takes over the index of a lost server.
class ShardMap {
 public:
  // `hosts` has the host of each node. `worker_ranks` are the workers' names in errors.
  ShardMap(const Policy& job_policy, std::vector<NodeId> server_nodes,
           std::vector<NodeId> worker_nodes, std::vector<Rank> ranks_of_workers,
           const std::vector<uint64_t>& node_hosts);
  static ShardMap read(Reader& reader);
  void write(Writer& writer) const;

  // The map for a job that has grown. `members` are the nodes that go on. `all_hosts` has their
  // hosts, and then those of the newcomers. Appends a node to `members` for each newcomer: it
  // replaces a server that is not among them, or is kNoNode if there is none left to replace.
  ShardMap grown(std::vector<NodeId>& members, const std::vector<uint64_t>& all_hosts) const;

  bool needs_all_workers() const { return policy.min_workers >= workers.size(); }
  size_t partitions() const { return servers.size(); }
  // The servers that hold a partition. The first has the partition's own index, and the others are
  // on different hosts as far as there are any.
  std::span<const uint32_t> holders(size_t partition) const {
    return std::span(placement_).subspan(partition * policy.replicas, policy.replicas);
  }
  // Their nodes, from head to tail: the first ones, and then the replacements by age.
  std::vector<NodeId> chain(size_t partition) const;

  // False for a node that was gone when the job last grew.
  bool has(NodeId node) const { return hosts.contains(node); }
  bool is_replacement(NodeId node) const { return node >= first_replacement_; }
  bool share_host(NodeId a, NodeId b) const {
    return has(a) && has(b) && hosts.at(a) == hosts.at(b);
  }
  std::optional<size_t> server_index(NodeId node) const;
  std::optional<size_t> worker_index(NodeId node) const;

  Policy policy;
  std::vector<NodeId> servers;
  std::vector<NodeId> workers;  // Ascending.
  std::vector<Rank> worker_ranks;
  std::map<NodeId, uint64_t> hosts;

 private:
  ShardMap() = default;
  void place();
  std::optional<size_t> best_vacancy(uint64_t host) const;

  std::vector<uint32_t> placement_;
  NodeId first_replacement_;
  NodeId next_node_;
};

}  // namespace plait::ps
