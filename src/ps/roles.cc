// Assigns the roles of server and worker under each Layout, and checks the counts that the user
// gave. Pure functions: no shared state.

#include "ps/roles.h"

#include <algorithm>

#include "base/text.h"

namespace plait::ps {
namespace {

using Hosts = std::vector<std::vector<Rank>>;  // The members on each host.

// Removes `count` members from `hosts`, and returns them in ascending order. The hosts give equal
// shares as far as they can, and within a host the chosen members are evenly spaced.
std::vector<Rank> take_evenly(Hosts& hosts, int count) {
  std::vector<size_t> shares(hosts.size());
  for (size_t host = 0; count > 0; host = (host + 1) % hosts.size()) {
    if (shares[host] == hosts[host].size()) continue;
    ++shares[host];
    --count;
  }
  std::vector<Rank> taken;
  for (size_t host = 0; host < hosts.size(); ++host) {
    std::vector<Rank>& ranks = hosts[host];
    const size_t size = ranks.size();
    for (size_t i = shares[host]; i-- > 0;) {
      const auto chosen = ranks.begin() + static_cast<ptrdiff_t>(i * size / shares[host]);
      taken.push_back(*chosen);
      ranks.erase(chosen);
    }
  }
  std::ranges::sort(taken);
  return taken;
}

}  // namespace

Roles::Roles(const JobOptions& options, const Topology& topology) : hosts(topology.host_count()) {
  Hosts by_host;
  int size = 0;
  for (int host = 0; host < hosts; ++host) {
    size += static_cast<int>(by_host.emplace_back(topology.members(host)).size());
  }
  const bool colocated = options.layout == Layout::colocated;
  const int default_servers = colocated ? size : options.layout == Layout::block ? 1 : hosts;
  const int server_count = options.servers.value_or(default_servers);
  if (server_count < 1) {
    throw ArgumentError(str_format("ps.init: servers={} leaves the job no server", server_count));
  }
  const int64_t free_ranks = colocated ? size : int64_t{size} - server_count;
  const int64_t worker_count = options.workers.value_or(std::max<int64_t>(free_ranks, 0));
  if (server_count > size || worker_count > free_ranks) {
    throw ArgumentError(
        str_format("ps.init: servers={}{} is more than the job's ranks, which are {}", server_count,
                   options.workers ? str_format(" and workers={}", worker_count) : "", size));
  }
  if (worker_count < 1) {
    throw ArgumentError(
        options.workers ? str_format("ps.init: workers={} leaves the job no worker", worker_count)
                        : str_format("ps.init: servers={} takes every rank and leaves no worker; "
                                     "start more ranks, or use the colocated layout",
                                     server_count));
  }
  if (options.layout == Layout::interleaved) {
    servers = take_evenly(by_host, server_count);
    workers = take_evenly(by_host, static_cast<int>(worker_count));
  } else {
    const Rank first_worker = colocated ? 0 : server_count;
    for (int i = 0; i < server_count; ++i) servers.push_back(i);
    for (int i = 0; i < worker_count; ++i) workers.push_back(first_worker + i);
  }
}

}  // namespace plait::ps
