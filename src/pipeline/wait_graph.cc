// Describes what a pipeline's blocked nodes wait for. The constructor reads the scheduler, so its
// caller holds Driver's mutex. The copy that it makes never changes.

#include "pipeline/wait_graph.h"

#include "base/text.h"

namespace plait::pipeline {

WaitGraph::WaitGraph(const Plan& plan, const ActorScheduler& scheduler) : plan_(plan) {
  for (uint32_t node = 0; node < plan.nodes.size(); ++node) {
    const uint32_t edge = scheduler.blocked_on(node);
    if (edge == ActorScheduler::kNoEdge) continue;
    const Plan::Edge& ends = plan.edges[edge];
    const uint32_t awaited = ends.from == node ? ends.to : ends.from;
    waits_[node] = {edge, awaited, scheduler.messages_needed(node)};
    if (!scheduler.is_local(awaited)) awaited_peers_.push_back(plan.nodes[awaited].placement.rank);
  }
}

std::string WaitGraph::describe(uint32_t node) const {
  const Wait& wait = waits_.at(node);
  const Plan::Edge& edge = plan_.edges[wait.edge];
  std::string what =
      wait.messages == 1 ? "a message from" : str_format("{} messages from", wait.messages);
  if (edge.from == node) what = str_format("room in its buffer of {} to", edge.buffer);
  return str_format("\n  {} waits for {} {}", quote(plan_.nodes[node].name), what,
                    quote(plan_.nodes[wait.awaited].name));
}

std::string WaitGraph::describe_some() const {
  constexpr int kMaxListed = 8;
  std::string text;
  for (int listed = 0; const auto& [node, wait] : waits_) {
    if (listed++ < kMaxListed) text += describe(node);
  }
  return text;
}

std::string WaitGraph::describe_cycle() const {
  // Following as many waits as there are nodes must end on a cycle.
  uint32_t start = waits_.begin()->first;
  for (size_t i = 0; i < plan_.nodes.size(); ++i) start = waits_.at(start).awaited;
  std::string text = describe(start);
  for (uint32_t node = waits_.at(start).awaited; node != start; node = waits_.at(node).awaited) {
    text += describe(node);
  }
  return text;
}

}  // namespace plait::pipeline
