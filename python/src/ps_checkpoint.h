#pragma once

// What ps.cc and ps_checkpoint.cc share. All of it needs the GIL.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ps_bindings.h"

namespace plait::python {

// An alternative's index, and its fields in order.
using Choice = std::pair<int, std::vector<double>>;

inline ps::Initializer initializer_of(const Choice& choice) {
  const std::vector<double>& v = choice.second;
  if (choice.first == 0) return ps::Normal{v.at(0), v.at(1)};
  if (choice.first == 1) return ps::Uniform{v.at(0), v.at(1)};
  return ps::Zeros{};
}

inline std::string from_bytes(nb::handle object) {
  const auto bytes = nb::cast<nb::bytes>(object);
  return {bytes.c_str(), bytes.size()};
}

// Borrows `callback`.
inline ps::Progress progress_of(nb::handle callback) {
  if (callback.is_none()) return nullptr;
  return [callback](uint64_t done_bytes, uint64_t total_bytes) {
    with_gil([&] { call_python(callback, nb::cast(done_bytes), nb::cast(total_bytes)); });
  };
}

// `state` is None, or a function that returns a dict of bytes, or else the bytes of an error's
// text.
void save_job(const GilFreeHandle<ps::Job>& self, const nb::bytes& path, bool delta,
              nb::handle progress, nb::handle state);
// `restore` is None, or a function of a PsState that returns None or the bytes of an error's text.
nb::object load_job(const GilFreeHandle<ps::Job>& self, const nb::bytes& path, bool strict,
                    nb::handle progress, nb::handle restore);
nb::list tables_of_job(const GilFreeHandle<ps::Job>& self);
void bind_ps_checkpoint(nb::module_& module);

}  // namespace plait::python
