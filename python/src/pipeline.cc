// Binds the graph and the runner of plait.pipeline. The runner's threads take the GIL to fire a
// node, and the GIL guards `Callbacks`. In Python a message is `(value,)` on an edge within a rank,
// and `(note, arrays)` from plait._values between ranks.

#include "plait/pipeline.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "arguments.h"
#include "arrays.h"
#include "bindings.h"
#include "errors.h"
#include "python_ref.h"

namespace plait::python {
namespace {

using pipeline::Firing;
using pipeline::Message;
using pipeline::NodeId;

// Borrowed for one step. If the graph owned them, Python's garbage collector could not see
// reference cycles through it.
struct Callbacks {
  nb::handle fire;      // (node, step, microbatch, microbatches, iteration, inputs) -> outputs
  nb::handle describe;  // (node, exception) -> bytes
};

nb::object to_tuple(const Message& message) {
  if (message.object) return static_cast<PythonRef*>(message.object.get())->object;
  nb::list arrays;
  for (const Array& array : message.arrays) arrays.append(export_with_shape(array));
  return nb::make_tuple(nb::bytes(message.note.data(), message.note.size()), arrays);
}

Message to_message(nb::handle tuple) {
  Message message;
  if (nb::len(tuple) == 1) {
    const std::shared_ptr<PythonRef> ref = make_ref(false);
    ref->object = nb::borrow(tuple);
    message.object = ref;
    return message;
  }
  const auto note = nb::cast<nb::bytes>(tuple[0]);
  message.note.assign(note.c_str(), note.size());
  for (const nb::handle array : nb::cast<nb::list>(tuple[1])) {
    message.arrays.push_back(borrow_array(array, false));
  }
  return message;
}

void fire(const Callbacks& callbacks, uint32_t node, Firing& firing) {
  const WithGil held;
  release_dropped_refs();
  try {
    nb::list inputs;
    for (const Message& message : firing.inputs) inputs.append(to_tuple(message));
    const nb::object result = call_python(
        callbacks.fire, nb::cast(node), nb::cast(firing.step), nb::cast(firing.microbatch),
        nb::cast(firing.microbatches), nb::cast(firing.iteration), inputs);
    firing.leave_loop = nb::cast<bool>(result[0]);
    const nb::object outputs = result[1];
    for (size_t i = 0; i < firing.outputs.size(); ++i) firing.outputs[i] = to_message(outputs[i]);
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
  uint32_t nodes = 0;

  void add(const std::string& kind, const std::string& name, std::optional<int64_t> every, int rank,
           int thread, int priority, bool runs_here) {
    const pipeline::Placement place{rank, thread, priority};
    pipeline::Action action;
    if (runs_here)
      action = [to = callbacks, node = nodes](Firing& firing) { fire(*to, node, firing); };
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
    ++nodes;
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
    *callbacks = {fire, describe};
    const std::unique_ptr<Callbacks, void (*)(Callbacks*)> until_return(
        callbacks.get(), [](Callbacks* borrowed) { *borrowed = {}; });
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
      .def(
          "connect",
          [](PyGraph& self, uint32_t from, uint32_t to, std::optional<int64_t> buffer) {
            self.graph.connect(NodeId{from}, NodeId{to}, buffer.value_or(pipeline::kWholeStep));
          },
          nb::arg(), nb::arg(), nb::arg().none())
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
