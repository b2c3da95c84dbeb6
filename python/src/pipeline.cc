// Binds the graph and the runner of plait.pipeline. The runner's threads take the GIL to fire a
// node, and the GIL guards `Callbacks`.

#include "plait/pipeline.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "arguments.h"
#include "arrays.h"
#include "bindings.h"
#include "errors.h"
#include "pipeline_messages.h"
#include "python_ref.h"

namespace plait::python {
namespace {

using pipeline::Firing;
using pipeline::Message;
using pipeline::NodeId;

struct Callbacks {
  // Borrowed for one step. If the graph owned them, Python's garbage collector could not see
  // reference cycles through it.
  nb::handle fire;      // (node, step, microbatch, microbatches, iteration, inputs) -> outputs
  nb::handle describe;  // (node, exception) -> bytes
  std::vector<std::vector<bool>> leaves_rank;  // For each output of each node.
};

void fire(const Callbacks& callbacks, uint32_t node, Firing& firing) {
  const WithGil held;
  release_dropped_refs();
  try {
    nb::list inputs;
    for (const Message& message : firing.inputs) inputs.append(to_value(message));
    const nb::object result = call_python(
        callbacks.fire, nb::cast(node), nb::cast(firing.step), nb::cast(firing.microbatch),
        nb::cast(firing.microbatches), nb::cast(firing.iteration), inputs);
    firing.leave_loop = nb::cast<bool>(result[0]);
    const nb::object outputs = result[1];
    for (size_t i = 0; i < firing.outputs.size(); ++i) {
      const nb::object value = outputs[i];
      firing.outputs[i] =
          callbacks.leaves_rank[node][i] ? to_remote_message(value) : to_local_message(value);
    }
  } catch (const NotAnArray& refused) {
    throw std::runtime_error("an array that it returned " + refused.reason);
  } catch (const nb::python_error& raised) {
    const nb::object text = call_python(callbacks.describe, nb::cast(node), raised.value());
    throw std::runtime_error(nb::cast<nb::bytes>(text).c_str());
  }
}

struct PyGraph {
  pipeline::Graph graph;
  std::shared_ptr<Callbacks> callbacks = std::make_shared<Callbacks>();
  std::vector<int> ranks;  // Of each node.

  void add(const std::string& kind, const std::string& name, std::optional<int64_t> every, int rank,
           int thread, int priority, bool runs_here) {
    const pipeline::Placement place{rank, thread, priority};
    pipeline::Action action;
    const auto node = static_cast<uint32_t>(ranks.size());
    if (runs_here) action = [to = callbacks, node](Firing& firing) { fire(*to, node, firing); };
    if (kind == "source") {
      graph.source(name, action, place);
    } else if (kind == "amplifier") {
      graph.amplifier(name, every.value_or(pipeline::kWholeStep), action, place);
    } else if (kind == "loop") {
      graph.loop(name, action, place);
    } else if (kind == "sink") {
      graph.sink(name, action, place);
    } else {
      graph.compute(name, action, place);
    }
    ranks.push_back(rank);
    callbacks->leaves_rank.emplace_back();
  }

  void connect(uint32_t from, uint32_t to, std::optional<int64_t> buffer) {
    graph.connect(NodeId{from}, NodeId{to}, buffer.value_or(pipeline::kWholeStep));
    callbacks->leaves_rank[from].push_back(ranks[from] != ranks[to]);
  }
};

struct PyRunner {
  std::shared_ptr<Callbacks> callbacks;
  GilFreeHandle<pipeline::Runner> runner;

  // Returns None, or the error of a node and that node's name.
  nb::object step(nb::handle fire, nb::handle describe, std::optional<int64_t> microbatches,
                  nb::handle timeout) const {
    Arguments arguments;
    const std::optional<Seconds> limit = arguments.timeout(timeout);
    if (callbacks->fire.is_valid()) arguments.refuse("step: this runner is already in a step");
    arguments.throw_if_refused();
    callbacks->fire = fire;
    callbacks->describe = describe;
    const std::unique_ptr<Callbacks, void (*)(Callbacks*)> until_return(
        callbacks.get(), [](Callbacks* borrowed) { borrowed->fire = borrowed->describe = {}; });
    try {
      without_gil([&] { runner->step(microbatches, limit); });
    } catch (const pipeline::NodeError& error) {
      return nb::make_tuple(to_python(std::current_exception()), error.node());
    }
    return nb::none();
  }
};

PyRunner open_runner(const PyGraph& graph, const PyGroup& group, bool fixed_order) {
  return {graph.callbacks, GilFreeHandle(without_gil([&] {
            return pipeline::Runner(graph.graph, *group, {fixed_order});
          }))};
}

}  // namespace

void bind_pipeline(nb::module_& module) {
  nb::class_<PyGraph>(module, "PipelineGraph")
      .def(nb::init<>())
      .def("add", &PyGraph::add, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg())
      .def("connect", &PyGraph::connect, nb::arg(), nb::arg(), nb::arg().none())
      .def("check", [](const PyGraph& self) { self.graph.check(); })
      .def("firing_order",
           [](const PyGraph& self, int64_t microbatches) {
             nb::list order;
             for (const NodeId node : self.graph.firing_order(microbatches)) {
               order.append(static_cast<uint32_t>(node));
             }
             return order;
           })
      .def("to_graphviz", [](const PyGraph& self) { return self.graph.to_graphviz(); });
  nb::class_<PyRunner>(module, "PipelineRunner")
      .def_static("open", open_runner)
      .def("step", &PyRunner::step, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("close", [](const PyRunner& self) { self.runner->close(); }, ReleaseGil());
}

}  // namespace plait::python
