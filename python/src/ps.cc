// Binds the parameter server's jobs and tables. The Python package plait.ps has already checked the
// arguments' types. Calls that may wait release the GIL. No state of its own.

#include "plait/ps.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ps_bindings.h"
#include "ps_checkpoint.h"

namespace plait::python {
namespace {

using PyJob = GilFreeHandle<ps::Job>;
using PyPrefetch = GilFreeHandle<ps::Prefetch>;

ps::Optimizer optimizer_of(const Choice& choice) {
  const std::vector<double>& v = choice.second;
  switch (choice.first) {
    case 0:
      return ps::SGD{v.at(0), v.at(1)};
    case 1:
      return ps::Adagrad{v.at(0), v.at(1), v.at(2), v.at(3), v.at(4)};
    case 2:
      return ps::RowwiseAdagrad{v.at(0), v.at(1), v.at(2), v.at(3), v.at(4)};
    case 3:
      return ps::Adam{v.at(0), v.at(1), v.at(2), v.at(3), v.at(4), v.at(5) != 0};
    default:
      return ps::Ftrl{v.at(0), v.at(1), v.at(2), v.at(3)};
  }
}

// Calls `call(path, progress)` without the GIL.
template <typename Function>
void with_file(const nb::bytes& path, nb::handle callback, Function call) {
  const std::filesystem::path file(from_bytes(path));
  const ps::Progress progress = progress_of(callback);
  without_gil([&] { call(file, progress); });
}

PyJob open_job(const PyGroup& group, std::optional<int> servers, std::optional<int> workers,
               uint8_t layout, uint8_t mode, std::optional<int> staleness, int replicas,
               std::optional<int> min_workers) {
  const ps::JobOptions options{servers,   workers,  ps::Layout{layout}, ps::Mode{mode},
                               staleness, replicas, min_workers};
  return PyJob(without_gil([&] { return ps::Job(*group, options); }));
}

PyTable open_table(const PyJob& self, const std::string& name, int64_t dim, const Choice& optimizer,
                   const Choice& init, int64_t seed, std::optional<int64_t> rows,
                   int64_t admit_after, std::optional<int64_t> max_bytes, uint8_t dtype) {
  const ps::TableOptions options{
      dim,       optimizer_of(optimizer), initializer_of(init), seed, rows, admit_after,
      max_bytes, ps::WeightType{dtype}};
  return PyTable(without_gil([&] { return self->table(name, options); }));
}

nb::tuple roles(const PyJob& self) {
  return nb::make_tuple(self->is_server(), self->is_worker(), self->index(), self->num_hosts(),
                        self->server_ranks(), self->worker_ranks(), self->addresses(),
                        self->pids());
}

nb::tuple groups(const PyJob& self) {
  const auto wrap = [](const std::optional<Group>& group) {
    return group ? nb::cast(PyGroup(*group)) : nb::none();
  };
  return nb::make_tuple(wrap(self->server_group()), wrap(self->worker_group()));
}

template <auto kMethod, typename Self>
void on_file(const Self& self, const nb::bytes& path, nb::handle callback) {
  with_file(path, callback,
            [&](const auto& file, const auto& progress) { ((*self).*kMethod)(file, progress); });
}

nb::object pull(const PyTable& self, const Flat<int64_t>& keys, bool create) {
  return export_rows(without_gil([&] { return self->pull(span_of(keys), create); }));
}

PyPrefetch prefetch(const PyTable& self, const Flat<int64_t>& keys, bool create) {
  return PyPrefetch(without_gil([&] { return self->prefetch(span_of(keys), create); }));
}

void push(const PyTable& self, const Flat<int64_t>& keys, const Flat<float>& gradients) {
  without_gil([&] { self->push(span_of(keys), span_of(gradients)); });
}

PyGradients prepare(const PyTable& self, const Flat<int64_t>& keys, const Flat<float>& gradients) {
  return PyGradients(without_gil([&] { return self->prepare(span_of(keys), span_of(gradients)); }));
}

std::vector<double> gradient_norms(const PyJob& self, const std::vector<const PyTable*>& handles) {
  std::vector<ps::Table> tables;
  tables.reserve(handles.size());
  for (const PyTable* const handle : handles) tables.push_back(**handle);
  return without_gil([&] { return self->gradient_norms(tables); });
}

size_t evict(const PyTable& self, std::optional<int64_t> max_age,
             std::optional<int64_t> min_count) {
  return without_gil([&] { return self->evict({max_age, min_count}); });
}

}  // namespace

void bind_ps(nb::module_& module) {
  bind_ps_checkpoint(module);
  const auto path = nb::arg("path");
  const auto progress = any("progress");
  nb::class_<PyPrefetch>(module, "PsPrefetch").def("wait", [](const PyPrefetch& self) {
    return export_rows(without_gil([&] { return self->wait(); }));
  });
  nb::class_<PyGradients>(module, "PsGradients")
      .def(
          "send", [](const PyGradients& self, float scale) { self->send(scale); },
          nb::arg("scale") = 1.0F, ReleaseGil());
  nb::class_<PyTable>(module, "PsTable")
      .def("pull", pull)
      .def("prefetch", prefetch)
      .def("push", push)
      .def("prepare", prepare)
      .def(
          "discard", [](const PyTable& self) { self->discard(); }, ReleaseGil())
      .def(
          "scale_gradients",
          [](const PyTable& self, double factor) { self->scale_gradients(factor); }, ReleaseGil())
      .def("evict", evict, any("max_age"), any("min_count"))
      .def("export_safetensors", on_file<&ps::Table::export_safetensors, PyTable>, path, progress)
      .def("import_safetensors", on_file<&ps::Table::import_safetensors, PyTable>, path, progress)
      .def("lr", [](const PyTable& self) { return self->lr(); })
      .def(
          "set_lr", [](const PyTable& self, double lr) { self->set_lr(lr); }, ReleaseGil())
      .def("size", [](const PyTable& self) { return self->size(); }, ReleaseGil());
  nb::class_<PyJob>(module, "PsJob")
      .def_static("open", open_job, nb::arg("group"), any("servers"), any("workers"),
                  nb::arg("layout"), nb::arg("mode"), any("staleness"), nb::arg("replicas"),
                  any("min_workers"))
      .def("table", open_table, nb::arg("name"), nb::arg("dim"), nb::arg("optimizer"),
           nb::arg("init"), nb::arg("seed"), any("rows"), nb::arg("admit_after"), any("max_bytes"),
           nb::arg("dtype"))
      .def("roles", roles)
      .def("is_replacement", [](const PyJob& self) { return self->is_replacement(); })
      .def(
          "open_workers", [](const PyJob& self) { return self->open_workers(); }, ReleaseGil())
      .def("gradient_norms", gradient_norms)
      .def(
          "copies", [](const PyJob& self) { return self->copies(); }, ReleaseGil())
      .def(
          "discard", [](const PyJob& self) { self->discard(); }, ReleaseGil())
      .def("groups", groups)
      .def("tables", tables_of_job)
      .def("save", save_job, path, nb::arg("delta"), progress, any("state"))
      .def("load", load_job, path, nb::arg("strict"), progress, any("restore"))
      .def("timeout", [](const PyJob& self) { return self->timeout().count(); })
      .def("set_timeout",
           [](const PyJob& self, double timeout) { self->set_timeout(Seconds(timeout)); })
      .def("steps", [](const PyJob& self) { return self->steps(); })
      .def(
          "serve", [](const PyJob& self) { self->serve(); }, ReleaseGil())
      .def(
          "step", [](const PyJob& self) { self->step(); }, ReleaseGil())
      .def(
          "barrier", [](const PyJob& self) { self->barrier(); }, ReleaseGil())
      .def(
          "close", [](const PyJob& self) { self->close(); }, ReleaseGil())
      .def("abort", [](const PyJob& self) { self->abort(); }, ReleaseGil());
  bind_ps_collection(module);
}

}  // namespace plait::python
