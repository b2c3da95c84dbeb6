// The public Graph, which collects a pipeline's nodes and edges, checks each as it is added, and
// draws them for Graphviz. Plan checks the graph as a whole. A Graph is a plain value with no lock.

#include <array>
#include <map>
#include <utility>

#include "base/text.h"
#include "pipeline/dry_run.h"
#include "pipeline/plan.h"
#include "plait/pipeline.h"

namespace plait::pipeline {
namespace {

// For a quoted label, in which Graphviz expands backslashes and entities.
std::string escape(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '\n') {
      escaped += "\\n";
    } else if (c == '&') {
      escaped += "&amp;";
    } else if (static_cast<unsigned char>(c) < ' ') {
      escaped += ' ';
    } else {
      if (c == '"' || c == '\\') escaped += '\\';
      escaped += c;
    }
  }
  return escaped;
}

std::string describe_amount(int64_t amount) {
  return amount == kWholeStep ? "step" : std::to_string(amount);
}

}  // namespace

NodeId Graph::add(Vertex vertex) {
  if (vertex.name.empty() || vertex.name.size() > kMaxNodeNameBytes) {
    throw ArgumentError(str_format("a node's name has {} bytes, but must have 1 to {}",
                                   vertex.name.size(), kMaxNodeNameBytes));
  }
  const auto refuse = [&](std::string_view reason) {
    throw ArgumentError(str_format("node {}: {}", quote(vertex.name), reason));
  };
  const Placement& place = vertex.placement;
  if (vertices_.size() == kMaxNodes)
    refuse(str_format("a graph may have at most {} nodes", kMaxNodes));
  if (place.rank < 0) refuse(str_format("rank is {}, but must be 0 or more", place.rank));
  if (place.thread < 0 || place.thread >= kMaxThreads) {
    refuse(str_format("thread is {}, but must be 0 to {}", place.thread, kMaxThreads - 1));
  }
  if (vertex.every < 1) refuse(str_format("every is {}, but must be 1 or more", vertex.every));
  vertices_.push_back(std::move(vertex));
  return static_cast<NodeId>(vertices_.size() - 1);
}

NodeId Graph::source(std::string name, Action action, Placement placement) {
  return add({std::move(name), Kind::source, 1, std::move(action), placement});
}

NodeId Graph::compute(std::string name, Action action, Placement placement) {
  return add({std::move(name), Kind::compute, 1, std::move(action), placement});
}

NodeId Graph::amplifier(std::string name, int64_t every, Action action, Placement placement) {
  return add({std::move(name), Kind::amplifier, every, std::move(action), placement});
}

NodeId Graph::loop(std::string name, Action action, Placement placement) {
  return add({std::move(name), Kind::loop, 1, std::move(action), placement});
}

NodeId Graph::sink(std::string name, Action action, Placement placement) {
  return add({std::move(name), Kind::sink, 1, std::move(action), placement});
}

void Graph::connect(NodeId from, NodeId to, int64_t buffer) {
  const Arc arc{static_cast<uint32_t>(from), static_cast<uint32_t>(to), buffer};
  if (arc.from >= vertices_.size() || arc.to >= vertices_.size()) {
    throw ArgumentError("connect: the edge dangles, since an end is no node of this graph");
  }
  if (buffer < 1) {
    throw ArgumentError(
        str_format("the edge {} -> {} has a buffer of {}, which must deadlock; it needs 1 or more",
                   quote(vertices_[arc.from].name), quote(vertices_[arc.to].name), buffer));
  }
  arcs_.push_back(arc);
}

void Graph::check() const { check_buffers(Plan(*this)); }

std::vector<NodeId> Graph::firing_order(int64_t microbatches) const {
  const Plan plan(*this);
  check_fixed_order(plan);
  if (const auto reason = why_invalid_count(microbatches)) throw ArgumentError(*reason);
  const DryRun dry_run(plan, microbatches);
  if (!dry_run.deadlock.empty()) throw ArgumentError(dry_run.deadlock);
  std::vector<NodeId> order;
  for (const std::vector<uint32_t>& thread : dry_run.orders) {
    for (const uint32_t node : thread) order.push_back(NodeId{node});
  }
  return order;
}

std::string Graph::to_graphviz() const {
  constexpr std::array kShapes = {"invhouse", "box", "trapezium", "diamond", "house"};
  std::map<Rank, std::string> clusters;
  for (size_t id = 0; id < vertices_.size(); ++id) {
    const Vertex& vertex = vertices_[id];
    const Placement& place = vertex.placement;
    std::string label = escape(vertex.name);
    if (vertex.kind == Kind::amplifier) label += "\\nevery " + describe_amount(vertex.every);
    if (place.thread != 0) label += str_format("\\nthread {}", place.thread);
    if (place.priority != 0) label += str_format("\\npriority {}", place.priority);
    clusters[place.rank] += str_format("    n{} [label=\"{}\", shape={}];\n", id, label,
                                       kShapes[static_cast<size_t>(vertex.kind)]);
  }
  std::string text = "digraph pipeline {\n  rankdir=LR;\n";
  for (const auto& [rank, nodes] : clusters) {
    text +=
        str_format("  subgraph cluster_{} {{\n    label=\"rank {}\";\n{}  }}\n", rank, rank, nodes);
  }
  for (const Arc& arc : arcs_) {
    const bool remote = vertices_[arc.from].placement.rank != vertices_[arc.to].placement.rank;
    text += str_format("  n{} -> n{} [label=\"{}\"{}];\n", arc.from, arc.to,
                       describe_amount(arc.buffer), remote ? ", style=dashed" : "");
  }
  return text + "}\n";
}

NodeError::NodeError(const std::string& message, Rank rank, std::string node)
    : Error(message, {rank}), node_(std::make_shared<const std::string>(std::move(node))) {}

}  // namespace plait::pipeline
