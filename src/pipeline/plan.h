#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plait/pipeline.h"

namespace plait::pipeline {

inline constexpr int64_t kMaxMicrobatches = int64_t{1} << 24;
inline constexpr size_t kMaxNodes = 65536;
inline constexpr int kMaxThreads = 256;
inline constexpr size_t kMaxNodeNameBytes = 1024;

inline constexpr uint32_t kNoNode = UINT32_MAX;

// For each of Plan::threads, its nodes in the order in which they fire during a step.
using FiringOrders = std::vector<std::vector<uint32_t>>;

// A pipeline's graph that has been checked, with what follows from it: each node's edges, rate and
// thread, and the bodies of loops. Nodes and edges are referred to by their indices. Immutable once
// constructed, so all threads read it without a lock.
struct Plan {
  using Kind = Graph::Kind;

  struct Node : Graph::Vertex {
    // Edges. A loop node's inputs are its entry, then the back edge from its body.
    std::vector<uint32_t> inputs = {};
    std::vector<uint32_t> outputs = {};
    uint32_t thread_index = 0;   // In `threads`.
    uint32_t body_of = kNoNode;  // The loop node whose body it is in.
    int64_t period = 1;          // It fires once for so many micro-batches; may be kWholeStep.

    // How often it fires in a step, or for a loop node, how many micro-batches enter it. Not for
    // nodes in a loop's body.
    int64_t firings(int64_t microbatches) const {
      return microbatches == 0 ? 0 : (microbatches - 1) / period + 1;
    }
  };
  struct Edge : Graph::Arc {
    bool in_loop = false;  // It starts or ends in a loop's body.
  };
  // One thread of one rank.
  struct Thread {
    Rank rank;
    int number;                        // Placement::thread.
    std::vector<uint32_t> nodes = {};  // The highest priority first.
  };

  // Throws ArgumentError for an empty graph, a repeated name, a dangling edge, a malformed loop, a
  // cycle without a loop node, or a node whose producers fire at different rates.
  explicit Plan(const Graph& graph);

  bool has(Kind kind) const;
  // The names of the edge's ends, as in '"a" -> "b"'.
  std::string describe_edge(uint32_t edge) const;

  std::vector<Node> nodes;
  std::vector<Edge> edges;
  std::vector<Thread> threads;

 private:
  void check_ends(const Node& node) const;
  std::vector<bool> reachable(uint32_t start, bool forward) const;
  void find_body(uint32_t loop);
  void check_loop(uint32_t loop);
  std::vector<uint32_t> topological_order() const;
  void find_period(Node& node);
  void assign_threads();
};

}  // namespace plait::pipeline
