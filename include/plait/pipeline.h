#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plait/array.h"
#include "plait/error.h"
#include "plait/export.h"
#include "plait/group.h"
#include "plait/types.h"

// A dataflow graph whose nodes pass micro-batches under credit-based flow control. A credit is a
// free place in an edge's buffer. A node fires (runs its action) when each of its inputs has a
// message and each of its outputs has a credit. The credit returns when the consumer's firing has
// ended.

namespace plait::pipeline {

struct Message {
  // They reach another rank with their shapes and types, as copies. Their memory must stay
  // unchanged until the consumer has fired; an array with an owner keeps it alive until then.
  std::vector<Array> arrays = {};
  // Any bytes.
  std::string note = {};
  // For an edge within one rank only.
  std::shared_ptr<void> object = nullptr;
};

// One call of a node's action.
struct Firing {
  uint64_t step = 0;
  // Downstream of an amplifier, these two count the amplifier's firings instead of micro-batches.
  int64_t microbatch = 0;
  int64_t microbatches = 0;
  // At a loop node: how many passes through the body the micro-batch has completed. In the loop's
  // body: how many it completed before this one.
  int64_t iteration = 0;

  // One for each edge, in the order of connect(). The action may move from the inputs, and finds
  // the outputs empty. An amplifier gets all messages of its first edge, then those of the next.
  std::span<Message> inputs = {};
  std::span<Message> outputs = {};

  // A loop's action sets this to send the micro-batch on, rather than round the body.
  bool leave_loop = false;
};

// What it throws ends the step on every rank with NodeError.
using Action = std::function<void(Firing&)>;

enum class NodeId : uint32_t {};

struct Placement {
  Rank rank = 0;
  // Thread 0 is the one that calls step(). A thread runs one action at a time.
  int thread = 0;
  // Among a thread's nodes that can fire, the highest priority goes first; among equals, the node
  // added last.
  int priority = 0;
};

// As a buffer's size, or an amplifier's `every`: as many as the step has.
inline constexpr int64_t kWholeStep = INT64_MAX;

// Every rank builds the same graph. Only a rank's own nodes need actions. Names are unique.
class PLAIT_API Graph {
 public:
  // Has no inputs, and fires once for each micro-batch of each step.
  NodeId source(std::string name, Action action, Placement placement = {});
  NodeId compute(std::string name, Action action, Placement placement = {});
  // Fires once for `every` messages of each input, and once for those left at the step's end.
  NodeId amplifier(std::string name, int64_t every, Action action, Placement placement = {});
  // A loop's body is the nodes on the paths that lead from it back to it. The loop node has two
  // inputs, the entry and the back edge, and each firing gets one message from either. Of its
  // outputs only those into the body are sent, or with `leave_loop` only the others. Micro-batches
  // leave in order.
  NodeId loop(std::string name, Action action, Placement placement = {});
  // Has no outputs. The step ends when all sinks have had all their messages.
  NodeId sink(std::string name, Action action, Placement placement = {});

  // At most `buffer` messages exist on the edge, counting those being made and being consumed.
  void connect(NodeId from, NodeId to, int64_t buffer = 2);

  // Throws ArgumentError that names a dangling edge, rates that do not match, or buffers that must
  // deadlock. Runner does this too.
  void check() const;

  // The firings of a step under RunnerOptions::fixed_order: one thread's, then the next's. Throws
  // ArgumentError as check() does, and for a graph with a loop.
  std::vector<NodeId> firing_order(int64_t microbatches) const;

  std::string to_graphviz() const;

 private:
  friend struct Plan;

  enum class Kind : uint8_t { source, compute, amplifier, loop, sink };
  struct Vertex {
    std::string name;
    Kind kind;
    int64_t every;
    Action action;
    Placement placement;
  };
  struct Arc {
    uint32_t from;
    uint32_t to;
    int64_t buffer;
  };

  NodeId add(Vertex vertex);

  std::vector<Vertex> vertices_;
  std::vector<Arc> arcs_;
};

// An action threw. The step has ended on every rank, and the next can run.
class PLAIT_API NodeError : public Error {
 public:
  NodeError(const std::string& message, Rank rank, std::string node);

  const std::string& node() const { return *node_; }

 private:
  std::shared_ptr<const std::string> node_;
};

struct RunnerOptions {
  // Each thread fires its nodes in the order that the priorities would give if all firings took
  // equally long, whatever they really take. For actions that draw random numbers or call
  // collectives. Not for graphs with loops.
  bool fixed_order = false;
};

// Runs a graph on the members of a group, who all construct it and all make the same steps.
class PLAIT_API Runner {
 public:
  // Throws MismatchError if the ranks' graphs or options differ.
  Runner(const Graph& graph, const Group& group, const RunnerOptions& options = {});

  // Returns once the step has ended on all ranks. Ranks with a source pass the number of
  // micro-batches, and the others may. `timeout` is by default the group's.
  //
  // After NodeError, ArgumentError and MismatchError the next step can run. After PeerError,
  // TimeoutError and CancelledError the runner throws that error from every step.
  void step(std::optional<int64_t> microbatches,
            std::optional<Seconds> timeout = std::nullopt) const;

  // Leaves the other ranks, and cancels a step that runs. Destroying the last copy does so too.
  void close() const;

 private:
  std::shared_ptr<class Driver> driver_;
};

}  // namespace plait::pipeline
