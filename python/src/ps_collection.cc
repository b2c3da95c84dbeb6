// Binds the pooled lookups behind plait.torch.EmbeddingBagCollection, which has already checked the
// arguments' types. All calls release the GIL. No state of its own.

#include "plait/ps_collection.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ps_bindings.h"

namespace plait::python {
namespace {

using PyCollection = GilFreeHandle<ps::Collection>;
using PyLookup = GilFreeHandle<ps::Lookup>;
using Counts = std::optional<std::vector<int64_t>>;
using Weights = std::optional<Flat<float>>;

// Borrows its arguments.
ps::Bags bags_of(const Flat<int64_t>& ids, const Flat<int64_t>& offsets, const Counts& id_counts,
                 const Weights& weights) {
  ps::Bags bags{span_of(ids), span_of(offsets)};
  if (id_counts) bags.id_counts = *id_counts;
  if (weights) bags.weights = span_of(*weights);
  return bags;
}

void make_collection(PyCollection* self, const std::vector<const PyTable*>& tables,
                     const std::vector<uint8_t>& poolings) {
  std::vector<ps::Feature> features;
  features.reserve(tables.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    features.push_back({**tables[i], ps::Pooling{poolings.at(i)}});
  }
  new (self) PyCollection(ps::Collection(features));
}

// `create` is one flag for all features, or a list.
PyLookup start_lookup(const PyCollection& self, const Flat<int64_t>& ids,
                      const Flat<int64_t>& offsets, const Counts& id_counts, const Weights& weights,
                      const std::variant<bool, std::vector<bool>>& create) {
  const bool* const for_all = std::get_if<bool>(&create);
  const std::vector<bool> flags = for_all != nullptr ? std::vector<bool>(self->features(), *for_all)
                                                     : std::get<std::vector<bool>>(create);
  return PyLookup(
      without_gil([&] { return self->start(bags_of(ids, offsets, id_counts, weights), flags); }));
}

bool matches(const PyLookup& self, const Flat<int64_t>& ids, const Flat<int64_t>& offsets,
             const Counts& id_counts, const Weights& weights) {
  return without_gil([&] { return self->matches(bags_of(ids, offsets, id_counts, weights)); });
}

nb::object pooled_rows(const PyLookup& self, bool keep_rows) {
  return export_rows(without_gil([&] { return self->wait(keep_rows); }));
}

PyGradients gradients(const PyLookup& self, const Flat<float>& gradient,
                      const std::vector<bool>& trained) {
  return PyGradients(without_gil([&] { return self->gradients(span_of(gradient), trained); }));
}

nb::object weight_gradients(const PyLookup& self, const Flat<float>& gradient) {
  return export_rows(without_gil([&] { return self->weight_gradients(span_of(gradient)); }));
}

}  // namespace

void bind_ps_collection(nb::module_& module) {
  const auto ids = nb::arg("ids");
  const auto offsets = nb::arg("offsets");
  nb::class_<PyLookup>(module, "PsLookup")
      .def("matches", matches, ids, offsets, any("id_counts"), any("weights"))
      .def("wait", pooled_rows, nb::arg("keep_rows"))
      .def("gradients", gradients)
      .def("weight_gradients", weight_gradients);
  nb::class_<PyCollection>(module, "PsCollection")
      .def("__init__", make_collection)
      .def("start", start_lookup, ids, offsets, any("id_counts"), any("weights"),
           nb::arg("create"));
}

}  // namespace plait::python
