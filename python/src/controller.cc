// Binds the controller, its workers and its futures. A Python value travels as a JSON note and the
// arrays that it refers to; plait._values makes and reads those. No state of its own.

#include "plait/controller.h"

#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "arrays.h"
#include "bindings.h"
#include "texts.h"
#include "user_code.h"

namespace plait::python {
namespace {

using PyController = Shared<Controller>;
using PyWorker = Shared<Worker>;
using PyFuture = GilFreeHandle<Future>;

Values values_of(const nb::bytes& note, nb::handle arrays) {
  Values values = {std::string(note.c_str(), note.size())};
  for (const nb::handle array : arrays)
    values.emplace_back(require_array("an array", array, false));
  return values;
}

nb::tuple from_values(const Values& values) {
  nb::list arrays;
  for (size_t i = 1; i < values.size(); ++i) {
    if (const auto* array = std::get_if<Array>(&values[i]))
      arrays.append(export_with_shape(*array));
  }
  if (arrays.size() + 1 != values.size() || !std::holds_alternative<std::string>(values[0])) {
    throw Error("these values come from C++; a controller and its workers share one language");
  }
  const std::string& note = std::get<std::string>(values[0]);
  return nb::make_tuple(nb::bytes(note.data(), note.size()), arrays);
}

PyFuture submit(const PyController& self, nb::handle name, const nb::bytes& note, nb::handle arrays,
                nb::handle ranks) {
  Arguments arguments;
  std::optional<std::vector<Rank>> chosen;
  if (!ranks.is_none()) chosen = arguments.ranks("ranks", ranks);
  arguments.throw_if_refused();
  const std::string instruction = text_of("name", name);
  const Values values = values_of(note, arrays);
  return PyFuture(without_gil([&] { return self->submit(instruction, values, chosen); }));
}

nb::list result(const PyFuture& self, nb::handle timeout) {
  const std::optional<Seconds> limit = checked_timeout(timeout);
  nb::list results;
  for (const Values& values : *without_gil([&] { return &self->result(limit); })) {
    results.append(from_values(values));
  }
  return results;
}

// `body` returns its result, or the text of its failure. What it raises ends serve().
Values run_body(nb::handle body, const Values& arguments) {
  return with_gil([&] {
    release_dropped_refs();
    const nb::tuple given = from_values(arguments);
    const nb::object answer = call_python(body, nb::object(given[0]), nb::object(given[1]));
    if (nb::isinstance<nb::str>(answer)) throw Error(text_of("failure", answer));
    const auto pair = nb::borrow<nb::tuple>(answer);
    return values_of(nb::cast<nb::bytes>(pair[0]), pair[1]);
  });
}

void define(const PyWorker& self, nb::handle name, nb::handle body) {
  self->define(text_of("name", name), [ref = ref_to(body)](const Values& arguments) {
    return run_body(ref->object, arguments);
  });
}

template <typename Role>
void open_role(Shared<Role>* self, const PyContext& context) {
  new (self) Shared<Role>(without_gil([&] { return std::make_shared<Role>(*context); }));
}

void close(const PyController& self, nb::handle timeout) {
  const std::optional<Seconds> limit = checked_timeout(timeout);
  without_gil([&] { self->close(limit); });
}

void fail(const PyController& self, nb::handle reason, nb::handle timeout) {
  const std::optional<Seconds> limit = checked_timeout(timeout);
  const std::string text = text_of("reason", reason);
  without_gil([&] { self->fail(text, limit); });
}

// `supply` is None, or takes the list of dead workers. The ranks are appended to `replaced`, since
// a Ctrl-C that came too late to end the call would discard a return value.
void replace(const PyController& self, nb::handle timeout, nb::handle supply, nb::list replaced) {
  ReplaceOptions options{.timeout = checked_timeout(timeout)};
  if (!supply.is_none()) {
    options.supply = [=](const std::vector<Rank>& dead) {
      with_gil([&] { call_python(supply, nb::cast(dead)); });
    };
  }
  for (const Rank rank : without_gil([&] { return self->replace(options); })) replaced.append(rank);
}

}  // namespace

void bind_controller(nb::module_& module) {
  nb::class_<PyFuture>(module, "Future", "The native half of plait.Future.")
      .def("result", result, any("timeout"))
      .def("done", [](const PyFuture& self) { return self->done(); })
      .def("sent", [](const PyFuture& self) { return self->sent(); });

  nb::class_<PyController>(module, "Controller", "The native half of plait.Controller.")
      .def("__init__", open_role<Controller>)
      .def("submit", submit, any("name"), nb::arg("note"), nb::arg("arrays"), any("ranks"))
      .def(
          "dead_workers", [](const PyController& self) { return self->dead_workers(); },
          ReleaseGil())
      .def("replace", replace, any("timeout"), any("supply"), nb::arg("replaced"))
      .def("fail", fail, any("reason"), any("timeout"))
      .def("close", close, any("timeout"));

  nb::class_<PyWorker>(module, "Worker", "The native half of plait.Worker.")
      .def("__init__", open_role<Worker>)
      .def("group", [](const PyWorker& self) { return PyGroup(self->group()); })
      .def("define", define, any("name"), nb::arg("body"))
      .def("serve", [](const PyWorker& self) { self->serve(); }, ReleaseGil());
}

}  // namespace plait::python
