// Removes the ranks that can still be freed from a graph of waits, and walks the rest. No state.

#include "guard/deadlocks.h"

#include <algorithm>

namespace plait::guard {
namespace {

// For each rank, whether every chain of waits from it is endless.
std::vector<bool> find_stuck(const WaitGraph& graph) {
  std::vector<bool> stuck(graph.size(), true);
  WaitGraph waiters(graph.size());
  std::vector<Rank> freed;
  for (Rank rank = 0; rank < std::ssize(graph); ++rank) {
    for (const Rank awaited : graph[rank]) waiters[awaited].push_back(rank);
    if (!graph[rank].empty()) continue;
    stuck[rank] = false;
    freed.push_back(rank);
  }
  for (size_t next = 0; next < freed.size(); ++next) {  // It grows.
    for (const Rank waiter : waiters[freed[next]]) {
      if (stuck[waiter]) freed.push_back(waiter);
      stuck[waiter] = false;
    }
  }
  return stuck;
}

std::vector<Rank> awaited_from(const WaitGraph& graph, Rank start) {
  std::vector<bool> seen(graph.size());
  std::vector<Rank> ranks = {start};
  seen[start] = true;
  for (size_t next = 0; next < ranks.size(); ++next) {  // It grows.
    for (const Rank awaited : graph[ranks[next]]) {
      if (!seen[awaited]) ranks.push_back(awaited);
      seen[awaited] = true;
    }
  }
  return ranks;
}

}  // namespace

std::vector<Deadlock> find_deadlocks(const WaitGraph& graph) {
  std::vector<bool> unvisited = find_stuck(graph);
  std::vector<Deadlock> deadlocks;
  for (Rank start = 0; start < std::ssize(graph); ++start) {
    std::vector<Rank> path;
    Rank rank = start;
    for (; unvisited[rank]; rank = graph[rank].front()) {
      unvisited[rank] = false;
      path.push_back(rank);
    }
    path.erase(path.begin(), std::ranges::find(path, rank));
    if (path.empty()) continue;  // It has run into an earlier path.
    std::ranges::rotate(path, std::ranges::min_element(path));
    deadlocks.push_back({path, awaited_from(graph, rank)});
  }
  return deadlocks;
}

}  // namespace plait::guard
