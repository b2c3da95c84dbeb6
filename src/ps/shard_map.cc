// Places the replicas of each partition, and gives newcomers the places of lost servers. Pure
// functions: no shared state.

#include "ps/shard_map.h"

#include <algorithm>
#include <tuple>

namespace plait::ps {

ShardMap::ShardMap(const Policy& job_policy, std::vector<NodeId> server_nodes,
                   std::vector<NodeId> worker_nodes, std::vector<Rank> ranks_of_workers,
                   const std::vector<uint64_t>& node_hosts)
    : policy(job_policy),
      servers(std::move(server_nodes)),
      workers(std::move(worker_nodes)),
      worker_ranks(std::move(ranks_of_workers)) {
  for (const uint64_t host : node_hosts) {
    hosts[next_node_] = host;
    ++next_node_;
  }
  first_replacement_ = next_node_;
  place();
}

// Each further replica goes to the host with the fewest replicas of this partition, and there to
// the server with the fewest replicas in all.
void ShardMap::place() {
  const size_t count = servers.size();
  std::vector<uint64_t> host_of;
  host_of.reserve(count);
  for (const NodeId node : servers) host_of.push_back(hosts.at(node));
  std::vector<size_t> loads(count);
  for (size_t partition = 0; partition < count; ++partition) {
    std::vector<uint32_t> chosen = {static_cast<uint32_t>(partition)};
    const auto cost = [&](uint32_t server) {
      const auto is_neighbour = [&](uint32_t other) { return host_of[other] == host_of[server]; };
      return std::tuple(std::ranges::count(chosen, server),
                        std::ranges::count_if(chosen, is_neighbour), loads[server]);
    };
    while (chosen.size() < policy.replicas) {
      uint32_t best = partition;
      for (size_t distance = 1; distance < count; ++distance) {
        const uint32_t server = (partition + distance) % count;
        if (cost(server) < cost(best)) best = server;
      }
      ++loads[best];
      chosen.push_back(best);
    }
    placement_.insert(placement_.end(), chosen.begin(), chosen.end());
  }
}

std::vector<NodeId> ShardMap::chain(size_t partition) const {
  std::vector<NodeId> nodes;
  for (const uint32_t server : holders(partition)) nodes.push_back(servers[server]);
  std::ranges::stable_sort(nodes, {},
                           [&](NodeId node) { return is_replacement(node) ? Rank{node} : -1; });
  return nodes;
}

std::optional<size_t> ShardMap::server_index(NodeId node) const {
  const auto found = std::ranges::find(servers, node);
  return found == servers.end() ? std::nullopt : std::optional<size_t>(found - servers.begin());
}

std::optional<size_t> ShardMap::worker_index(NodeId node) const {
  const auto found = std::lower_bound(workers.begin(), workers.end(), node);
  if (found == workers.end() || *found != node) return std::nullopt;
  return found - workers.begin();
}

// The server without a node whose partitions have the fewest replicas on `host` already.
std::optional<size_t> ShardMap::best_vacancy(uint64_t host) const {
  std::vector<size_t> neighbours(servers.size());
  for (size_t partition = 0; partition < partitions(); ++partition) {
    const size_t there = std::ranges::count_if(holders(partition), [&](uint32_t server) {
      return has(servers[server]) && hosts.at(servers[server]) == host;
    });
    for (const uint32_t server : holders(partition)) neighbours[server] += there;
  }
  std::optional<size_t> best;
  for (size_t server = 0; server < servers.size(); ++server) {
    if (!has(servers[server]) && (!best || neighbours[server] < neighbours[*best])) best = server;
  }
  return best;
}

ShardMap ShardMap::grown(std::vector<NodeId>& members,
                         const std::vector<uint64_t>& all_hosts) const {
  ShardMap next = *this;
  next.hosts.clear();
  for (size_t i = 0; i < members.size(); ++i) {
    if (members[i] != kNoNode) next.hosts[members[i]] = all_hosts[i];
  }
  for (const uint64_t host : std::span(all_hosts).subspan(members.size())) {
    const std::optional<size_t> server = next.best_vacancy(host);
    members.push_back(server ? next.next_node_ : kNoNode);
    if (!server) continue;
    next.servers[*server] = next.next_node_;
    next.hosts[next.next_node_] = host;
    ++next.next_node_;
  }
  return next;
}

void ShardMap::write(Writer& writer) const {
  writer.put(policy.mode).put(policy.window).put(policy.replicas).put(policy.min_workers);
  writer.put_list(servers).put_list(workers).put_list(worker_ranks).put_list(placement_);
  writer.put(first_replacement_).put(next_node_).put(static_cast<uint32_t>(hosts.size()));
  for (const auto& [node, host] : hosts) writer.put(node).put(host);
}

ShardMap ShardMap::read(Reader& reader) {
  ShardMap map;
  map.policy = {reader.get<Mode>(), reader.get<uint32_t>(), reader.get<uint32_t>(),
                reader.get<uint32_t>()};
  map.servers = reader.get_list<NodeId>();
  map.workers = reader.get_list<NodeId>();
  map.worker_ranks = reader.get_list<Rank>();
  map.placement_ = reader.get_list<uint32_t>();
  map.first_replacement_ = reader.get<NodeId>();
  map.next_node_ = reader.get<NodeId>();
  for (auto count = reader.get<uint32_t>(); count > 0; --count) {
    const auto node = reader.get<NodeId>();
    map.hosts[node] = reader.get<uint64_t>();
  }
  const auto is_server = [&](uint32_t server) { return server < map.servers.size(); };
  Reader::require(map.policy.replicas <= kMaxReplicas &&
                  map.worker_ranks.size() == map.workers.size() &&
                  map.placement_.size() == map.servers.size() * map.policy.replicas &&
                  std::ranges::all_of(map.placement_, is_server));
  return map;
}

}  // namespace plait::ps
