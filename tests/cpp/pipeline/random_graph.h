#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/hash.h"
#include "plait/pipeline.h"
#include "simulator/timeline.h"

namespace plait::pipeline {

// A graph drawn from a seed, and what it must do, worked out without the runtime. Each message is
// one number: a hash of the node, the step and the node's inputs.
struct RandomGraph {
  enum class Kind : uint8_t { source, compute, amplifier, loop, body, sink };
  struct Node {
    Kind kind;
    int64_t every = 1;
    int64_t period = 1;
    Placement placement = {};
    std::vector<size_t> inputs = {};  // Edges; a loop's back edge is its last.
    std::vector<size_t> outputs = {};
  };
  struct Edge {
    size_t from;
    size_t to;
    int64_t buffer;
  };
  using Values = std::vector<uint64_t>;

  RandomGraph(sim::Random& random, int ranks, bool with_loops) : random_(random), ranks_(ranks) {
    add(Kind::source);
    for (int left = random.below(10); left > 0; --left) {
      const int choice = random.below(8);
      if (choice == 0) {
        add(Kind::source);
      } else if (choice == 1 && with_loops) {
        add_loop();
      } else {
        add_consumer(choice < 4 ? Kind::amplifier : Kind::compute);
      }
    }
    for (size_t id = 0, end = nodes.size(); id < end; ++id) {
      const auto leads_on = [&](size_t edge) { return !in_loop(edge); };
      if (nodes[id].kind == Kind::body || std::ranges::any_of(nodes[id].outputs, leads_on))
        continue;
      connect(id, add(Kind::sink));
    }
  }

  bool in_loop(size_t edge) const {
    return nodes[edges[edge].from].kind == Kind::body || nodes[edges[edge].to].kind == Kind::body;
  }
  static bool leaves_loop(uint64_t value) { return value % 3 == 0; }
  static uint64_t combine(size_t node, uint64_t step, const Values& inputs) {
    uint64_t value = hash_mix(node, step);
    for (const uint64_t input : inputs) value = hash_mix(value, input);
    return value;
  }

  // What each node outside a body gives, in order.
  std::vector<Values> evaluate(uint64_t step, int64_t microbatches) const {
    std::vector<Values> values(nodes.size());
    for (size_t id = 0; id < nodes.size(); ++id) {
      const Node& node = nodes[id];
      if (node.kind == Kind::body) continue;
      if (node.kind == Kind::source) {
        for (uint64_t i = 0; std::cmp_less(i, microbatches); ++i) {
          values[id].push_back(combine(id, step, {i}));
        }
        continue;
      }
      const Values& first = values[edges[node.inputs[0]].from];
      for (size_t start = 0, end = 0; start < first.size(); start = end) {
        end = start + std::min<size_t>(node.every, first.size() - start);
        if (node.kind == Kind::loop) {
          values[id].push_back(run_loop(id, step, first[start]));
          continue;
        }
        Values inputs;
        for (const size_t edge : node.inputs) {
          for (size_t i = start; i < end; ++i) inputs.push_back(values[edges[edge].from][i]);
        }
        values[id].push_back(combine(id, step, inputs));
      }
    }
    return values;
  }

  // Plays the step with tokens alone. To its neighbours a loop is like any other node.
  bool deadlocks(int64_t microbatches) const {
    const std::vector<Values> all = evaluate(0, microbatches);
    std::vector<int64_t> fired(nodes.size());
    std::vector<int64_t> taken(nodes.size());  // From each input.
    for (bool moved = true; std::exchange(moved, false);) {
      for (size_t id = 0; id < nodes.size(); ++id) {
        const Node& node = nodes[id];
        if (fired[id] == std::ssize(all[id])) continue;
        const int64_t supply = node.inputs.empty() ? 0 : all[edges[node.inputs[0]].from].size();
        const int64_t upto = taken[id] + std::min(node.every, supply - taken[id]);
        const auto full = [&](size_t e) { return in_loop(e) || fired[edges[e].from] >= upto; };
        const auto has_room = [&](size_t e) {
          return in_loop(e) || fired[id] - taken[edges[e].to] < edges[e].buffer;
        };
        if (std::ranges::all_of(node.inputs, full) && std::ranges::all_of(node.outputs, has_room)) {
          ++fired[id];
          taken[id] = upto;
          moved = true;
        }
      }
    }
    return !std::ranges::equal(fired, all, {}, {}, [](const Values& v) { return std::ssize(v); });
  }

  template <typename ActionOf>
  Graph build(ActionOf action_of) const {
    Graph graph;
    for (size_t id = 0; id < nodes.size(); ++id) {
      const Node& node = nodes[id];
      const std::string name = std::to_string(id);
      if (node.kind == Kind::amplifier) {
        graph.amplifier(name, node.every, action_of(id), node.placement);
        continue;
      }
      const auto add = node.kind == Kind::source ? &Graph::source
                       : node.kind == Kind::loop ? &Graph::loop
                       : node.kind == Kind::sink ? &Graph::sink
                                                 : &Graph::compute;
      (graph.*add)(name, action_of(id), node.placement);
    }
    for (const Edge& edge : edges) graph.connect(NodeId(edge.from), NodeId(edge.to), edge.buffer);
    return graph;
  }

  std::vector<Node> nodes;
  std::vector<Edge> edges;

 private:
  size_t add(Kind kind) {
    nodes.push_back({kind, 1, 1, {random_.below(ranks_), random_.below(2), random_.below(3)}});
    return nodes.size() - 1;
  }

  void connect(size_t from, size_t to) {
    nodes[from].outputs.push_back(edges.size());
    nodes[to].inputs.push_back(edges.size());
    edges.push_back({from, to, random_.pick<int64_t>({1, 1, 2, 3, 4, 7, kWholeStep})});
    if (nodes[to].kind == Kind::amplifier && !random_.one_in(8)) {
      edges.back().buffer = std::max(edges.back().buffer, nodes[to].every);
    }
  }

  size_t draw_producer(size_t end) {
    while (true) {
      if (const size_t id = random_.below(end); nodes[id].kind != Kind::body) return id;
    }
  }

  void add_consumer(Kind kind) {
    const size_t id = add(kind);
    const size_t first = draw_producer(id);
    Node& node = nodes[id];
    if (kind == Kind::amplifier) node.every = random_.pick<int64_t>({1, 2, 2, 3, kWholeStep});
    const int64_t period = nodes[first].period;
    node.period = std::max(period, node.every) == kWholeStep ? kWholeStep : period * node.every;
    connect(first, id);
    for (int tries = random_.below(4); tries > 0; --tries) {
      if (const size_t other = draw_producer(id); nodes[other].period == period) connect(other, id);
    }
  }

  // The body follows its loop in `nodes`: a chain, with some edges that skip ahead.
  void add_loop() {
    const size_t loop = add(Kind::loop);
    const size_t entry = draw_producer(loop);
    nodes[loop].period = nodes[entry].period;
    connect(entry, loop);
    for (int left = 1 + random_.below(3); left > 0; --left) {
      const size_t id = add(Kind::body);
      connect(id - 1, id);
      if (random_.one_in(2)) connect(loop + random_.below(id - loop), id);
    }
    connect(nodes.size() - 1, loop);
  }

  uint64_t run_loop(size_t loop, uint64_t step, uint64_t value) const {
    const size_t last = edges[nodes[loop].inputs[1]].from;
    Values values(nodes.size());
    for (; !leaves_loop(value); value = values[last]) {
      values[loop] = value;
      for (size_t id = loop + 1; id <= last; ++id) {
        Values inputs;
        for (const size_t edge : nodes[id].inputs) inputs.push_back(values[edges[edge].from]);
        values[id] = combine(id, step, inputs);
      }
    }
    return value;
  }

  sim::Random& random_;
  const int ranks_;
};

}  // namespace plait::pipeline
