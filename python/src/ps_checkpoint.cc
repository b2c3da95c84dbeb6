// Binds what the parameter server's checkpoints add to a job, and the readers that need no job.
// Names travel as bytes, since a C++ program's need not be UTF-8. Calls that read files release the
// GIL. No state of its own.

#include "ps_checkpoint.h"

#include <nanobind/stl/optional.h>

#include "plait/ps_checkpoint.h"

namespace plait::python {
namespace {

using PyCheckpoint = GilFreeHandle<ps::ReadOnlyCheckpoint>;
using SharedState = std::shared_ptr<const ps::State>;

struct PyState {
  SharedState state;
};

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

// A long read calls it after each buffer, so that Ctrl-C ends the read.
ps::Progress interruptible(nb::handle callback) {
  return [report = progress_of(callback)](uint64_t done_bytes, uint64_t total_bytes) {
    run_signal_handlers();
    if (report) report(done_bytes, total_bytes);
  };
}

nb::tuple describe_table(const ps::TableInfo& table) {
  return nb::make_tuple(to_bytes(table.name), table.dim, table.rows,
                        static_cast<int>(table.weight_type), table.size);
}

PyCheckpoint open_checkpoint(const nb::bytes& path, bool follow, double interval,
                             const nb::list& initial_rows, nb::handle callback) {
  ps::OpenOptions options{follow, Seconds(interval), {}, interruptible(callback)};
  for (const nb::handle entry : initial_rows) {
    options.initial_rows[from_bytes(entry[0])] = {initializer_of(nb::cast<Choice>(entry[1])),
                                                  nb::cast<int64_t>(entry[2])};
  }
  const std::string folder = from_bytes(path);
  return PyCheckpoint(without_gil([&] { return ps::ReadOnlyCheckpoint(folder, options); }));
}

nb::list pull_served(const PyCheckpoint& self, const nb::list& names,
                     const std::vector<Flat<int64_t>>& keys) {
  std::vector<ps::TableKeys> requests;
  requests.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i)
    requests.push_back({from_bytes(names[i]), span_of(keys[i])});
  nb::list results;
  for (const Array& rows : without_gil([&] { return self->pull(requests); })) {
    results.append(nb::make_tuple(export_rows(rows), rows.shape().back()));
  }
  return results;
}

nb::tuple inspect_checkpoint(const nb::bytes& path, nb::handle callback) {
  const std::string folder = from_bytes(path);
  const ps::Progress progress = interruptible(callback);
  const ps::CheckpointReport report = without_gil([&] { return ps::inspect(folder, progress); });
  nb::list tables, state, problems;
  for (const auto& table : report.tables) {
    tables.append(nb::make_tuple(describe_table(table.info), table.options, table.lr, table.updates,
                                 table.size_bytes));
  }
  for (const auto& [name, size_bytes] : report.state_bytes) {
    state.append(nb::make_tuple(to_bytes(name), size_bytes));
  }
  for (const std::string& problem : report.problems) problems.append(to_bytes(problem));
  return nb::make_tuple(report.version, report.steps, report.deltas, report.size_bytes, tables,
                        state, problems);
}

// A read-only view that keeps the state alive.
nb::object view_value(const PyState& self, const nb::bytes& name) {
  const std::string& value = self.state->at(from_bytes(name));
  const nb::capsule owner(new SharedState(self.state),
                          [](void* copy) noexcept { delete static_cast<SharedState*>(copy); });
  return nb::cast(nb::ndarray<nb::numpy, const uint8_t>(value.data(), {value.size()}, owner));
}

}  // namespace

void save_job(const GilFreeHandle<ps::Job>& self, const nb::bytes& path, bool delta,
              nb::handle progress, nb::handle state) {
  ps::SaveOptions options{delta, progress_of(progress)};
  const auto collect = [state] {
    const nb::object values = call_python(state);
    if (nb::isinstance<nb::bytes>(values)) throw ArgumentError(from_bytes(values));
    ps::State collected;
    for (const auto [name, value] : nb::cast<nb::dict>(values)) {
      collected[from_bytes(name)] = from_bytes(value);
    }
    return collected;
  };
  if (!state.is_none()) options.state = [&] { return with_gil(collect); };
  const std::string folder = from_bytes(path);
  without_gil([&] { self->save(folder, options); });
}

nb::object load_job(const GilFreeHandle<ps::Job>& self, const nb::bytes& path, bool strict,
                    nb::handle progress, nb::handle restore) {
  ps::LoadOptions options{strict, progress_of(progress)};
  const auto call_restore = [restore](const ps::State& state) {
    // A copy, since a traceback may keep the Python object beyond this call.
    const PyState copy{std::make_shared<const ps::State>(state)};
    with_gil([&] {
      const nb::object failure = call_python(restore, nb::cast(copy));
      if (!failure.is_none()) throw MismatchError(from_bytes(failure));
    });
  };
  if (!restore.is_none()) options.restore = call_restore;
  const std::string folder = from_bytes(path);
  return nb::cast(PyState{
      without_gil([&] { return std::make_shared<const ps::State>(self->load(folder, options)); })});
}

nb::list tables_of_job(const GilFreeHandle<ps::Job>& self) {
  nb::list tables;
  for (const auto& [name, table] : without_gil([&] { return self->tables(); })) {
    tables.append(nb::make_tuple(PyTable(table), to_bytes(name), table.dim(), table.rows(),
                                 static_cast<int>(table.weight_type())));
  }
  return tables;
}

void bind_ps_checkpoint(nb::module_& module) {
  const auto progress = any("progress");
  nb::class_<PyState>(module, "PsState")
      .def("names",
           [](const PyState& self) {
             nb::list names;
             for (const auto& [name, value] : *self.state) names.append(to_bytes(name));
             return names;
           })
      .def("view", view_value)
      .def("is_same",
           [](const PyState& self, const PyState& other) { return self.state == other.state; });
  nb::class_<PyCheckpoint>(module, "PsCheckpoint")
      .def_static("open", open_checkpoint, nb::arg("path"), nb::arg("follow"), nb::arg("interval"),
                  nb::arg("initial_rows"), progress)
      .def_static("inspect", inspect_checkpoint, nb::arg("path"), progress)
      .def("pull", pull_served)
      .def("tables",
           [](const PyCheckpoint& self) {
             nb::list tables;
             for (const ps::TableInfo& table : without_gil([&] { return self->tables(); })) {
               tables.append(describe_table(table));
             }
             return tables;
           })
      .def("table",
           [](const PyCheckpoint& self, const nb::bytes& name) {
             const std::string text = from_bytes(name);
             return describe_table(without_gil([&] { return self->table(text); }));
           })
      .def(
          "state", [](const PyCheckpoint& self) { return PyState{self->state()}; }, ReleaseGil())
      .def(
          "steps", [](const PyCheckpoint& self) { return self->steps(); }, ReleaseGil())
      .def(
          "refresh",
          [](const PyCheckpoint& self, nb::handle callback) {
            const ps::Progress report = interruptible(callback);
            return without_gil([&] { return self->refresh(report); });
          },
          progress)
      .def("close", [](const PyCheckpoint& self) { self->close(); }, ReleaseGil());
}

}  // namespace plait::python
