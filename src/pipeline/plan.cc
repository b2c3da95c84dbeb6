// Checks a pipeline's graph for dangling edges, malformed loops, cycles and rates that do not
// match, and derives the Plan that the scheduler runs. Only the constructor writes, so there is no
// lock.

#include "pipeline/plan.h"

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "base/text.h"

namespace plait::pipeline {
namespace {

std::string describe_period(int64_t period) {
  if (period == kWholeStep) return "once a step";
  return period == 1 ? "once a micro-batch" : str_format("once in {} micro-batches", period);
}

}  // namespace

Plan::Plan(const Graph& graph) {
  if (graph.vertices_.empty()) throw ArgumentError("the graph has no nodes");
  std::unordered_set<std::string_view> names;
  for (const Graph::Vertex& vertex : graph.vertices_) {
    if (!names.insert(vertex.name).second) {
      throw ArgumentError("two nodes are named " + quote(vertex.name));
    }
    nodes.push_back({vertex});
  }
  for (const Graph::Arc& arc : graph.arcs_) {
    nodes[arc.from].outputs.push_back(edges.size());
    nodes[arc.to].inputs.push_back(edges.size());
    edges.push_back({arc});
  }
  for (const Node& node : nodes) check_ends(node);
  for (uint32_t node = 0; node < nodes.size(); ++node) {
    if (nodes[node].kind != Kind::loop) continue;
    find_body(node);
    check_loop(node);
  }
  for (const uint32_t node : topological_order()) find_period(nodes[node]);
  assign_threads();
}

bool Plan::has(Kind kind) const {
  return std::ranges::find(nodes, kind, &Node::kind) != nodes.end();
}

std::string Plan::describe_edge(uint32_t edge) const {
  return quote(nodes[edges[edge].from].name) + " -> " + quote(nodes[edges[edge].to].name);
}

void Plan::check_ends(const Node& node) const {
  if (node.kind == Kind::source && !node.inputs.empty()) {
    throw ArgumentError(
        str_format("the edge {} dangles: a source has no inputs", describe_edge(node.inputs[0])));
  }
  if (node.kind == Kind::sink && !node.outputs.empty()) {
    throw ArgumentError(
        str_format("the edge {} dangles: a sink has no outputs", describe_edge(node.outputs[0])));
  }
  if (node.kind != Kind::source && node.inputs.empty()) {
    throw ArgumentError(
        str_format("the input of node {} dangles: connect a node to it, or make it a source",
                   quote(node.name)));
  }
  if (node.kind != Kind::sink && node.outputs.empty()) {
    throw ArgumentError(str_format(
        "the output of node {} dangles: connect it to a node, such as a sink", quote(node.name)));
  }
}

// By node: whether a path of at least one edge leads there from `start`, or if not `forward`, from
// there to `start`.
std::vector<bool> Plan::reachable(uint32_t start, bool forward) const {
  std::vector<bool> seen(nodes.size());
  for (std::vector<uint32_t> open = {start}; !open.empty();) {
    const Node& node = nodes[open.back()];
    open.pop_back();
    for (const uint32_t edge : forward ? node.outputs : node.inputs) {
      const uint32_t next = forward ? edges[edge].to : edges[edge].from;
      if (!seen[next]) open.push_back(next);
      seen[next] = true;
    }
  }
  return seen;
}

// A loop's body is the nodes that lie on a path from the loop node back to it.
void Plan::find_body(uint32_t loop) {
  const std::vector<bool> after = reachable(loop, /*forward=*/true);
  const std::vector<bool> before = reachable(loop, /*forward=*/false);
  for (uint32_t index = 0; index < nodes.size(); ++index) {
    if (index == loop || !after[index] || !before[index]) continue;
    Node& node = nodes[index];
    if (node.kind != Kind::compute) {
      throw ArgumentError(
          str_format("node {} is in the body of loop {}, which may hold only compute nodes",
                     quote(node.name), quote(nodes[loop].name)));
    }
    node.body_of = loop;
  }
}

// Also marks the body's edges, and puts the loop node's entry before its back edge.
void Plan::check_loop(uint32_t loop) {
  Node& node = nodes[loop];
  const auto inside = [&](uint32_t index) { return nodes[index].body_of == loop; };
  for (uint32_t index = 0; index < edges.size(); ++index) {
    Edge& edge = edges[index];
    if (edge.from == loop && edge.to == loop) {
      throw ArgumentError(str_format("loop {} needs a compute node as its body", quote(node.name)));
    }
    if (!inside(edge.from) && !inside(edge.to)) continue;
    edge.in_loop = true;
    if (inside(edge.from) != inside(edge.to) && edge.from != loop && edge.to != loop) {
      throw ArgumentError(
          str_format("rates do not match on the edge {}: only one end repeats with loop {}",
                     describe_edge(index), quote(node.name)));
    }
  }
  const auto in_loop = [&](uint32_t edge) { return edges[edge].in_loop; };
  const auto back_edges = std::ranges::count_if(node.inputs, in_loop);
  if (back_edges != 1 || node.inputs.size() != 2) {
    throw ArgumentError(
        str_format("loop {} needs one entry and one edge back from its body, but has {} and {}",
                   quote(node.name), std::ssize(node.inputs) - back_edges, back_edges));
  }
  if (in_loop(node.inputs[0])) std::swap(node.inputs[0], node.inputs[1]);
  if (std::ranges::all_of(node.outputs, in_loop)) {
    throw ArgumentError(str_format(
        "the exit of loop {} dangles: connect it to a node outside its body", quote(node.name)));
  }
}

// Producers come first. The back edges of loops are ignored, and any other cycle is an error.
std::vector<uint32_t> Plan::topological_order() const {
  const auto is_forward = [&](uint32_t edge) {
    return !edges[edge].in_loop || nodes[edges[edge].to].kind != Kind::loop;
  };
  std::vector<int64_t> in_degree(nodes.size());
  std::vector<uint32_t> order;
  for (uint32_t node = 0; node < nodes.size(); ++node) {
    in_degree[node] = std::ranges::count_if(nodes[node].inputs, is_forward);
    if (in_degree[node] == 0) order.push_back(node);
  }
  for (size_t next = 0; next < order.size(); ++next) {
    for (const uint32_t edge : nodes[order[next]].outputs) {
      if (is_forward(edge) && --in_degree[edges[edge].to] == 0) order.push_back(edges[edge].to);
    }
  }
  if (order.size() == nodes.size()) return order;

  // Each unsorted node has an unsorted producer, so following producers must end on a cycle.
  const auto stuck = [&](uint32_t edge) {
    return is_forward(edge) && in_degree[edges[edge].from] > 0;
  };
  const auto producer = [&](uint32_t node) {
    return edges[*std::ranges::find_if(nodes[node].inputs, stuck)].from;
  };
  uint32_t start = std::ranges::max_element(in_degree) - in_degree.begin();
  for (size_t i = 0; i < nodes.size(); ++i) start = producer(start);
  std::string cycle = quote(nodes[start].name);
  uint32_t node = start;
  do {
    node = producer(node);
    cycle.insert(0, quote(nodes[node].name) + " -> ");
  } while (node != start);
  throw ArgumentError(str_format("the cycle {} must deadlock: no loop node is on it", cycle));
}

// The periods of the node's producers must be known.
void Plan::find_period(Node& node) {
  if (node.kind == Kind::source) return;
  const Node& first = nodes[edges[node.inputs[0]].from];
  for (const uint32_t edge : node.inputs) {
    const Node& other = nodes[edges[edge].from];
    if (node.kind == Kind::loop || other.period == first.period) continue;
    throw ArgumentError(str_format("rates do not match at node {}: {} fires {}, but {} {}",
                                   quote(node.name), quote(first.name),
                                   describe_period(first.period), quote(other.name),
                                   describe_period(other.period)));
  }
  if (__builtin_mul_overflow(first.period, node.every, &node.period)) node.period = kWholeStep;
}

void Plan::assign_threads() {
  std::map<std::pair<Rank, int>, uint32_t> index;
  for (uint32_t id = nodes.size(); id-- > 0;) {
    const Placement& place = nodes[id].placement;
    const auto [entry, added] = index.emplace(std::pair(place.rank, place.thread), threads.size());
    if (added) threads.push_back({place.rank, place.thread});
    nodes[id].thread_index = entry->second;
    threads[entry->second].nodes.push_back(id);
  }
  for (Thread& thread : threads) {
    std::ranges::sort(thread.nodes, std::greater(),
                      [&](uint32_t id) { return std::pair(nodes[id].placement.priority, id); });
  }
}

}  // namespace plait::pipeline
