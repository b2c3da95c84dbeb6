#pragma once

#include <nanobind/ndarray.h>

#include <span>

#include "bindings.h"
#include "plait/ps.h"

// What the parameter server's bindings share. No state.

namespace plait::python {

using PyTable = GilFreeHandle<ps::Table>;
using PyGradients = GilFreeHandle<ps::Gradients>;

template <typename Element>
using Flat = nb::ndarray<const Element, nb::c_contig, nb::device::cpu>;

template <typename Element>
std::span<const Element> span_of(const Flat<Element>& array) {
  return {array.data(), array.size()};
}

// A flat NumPy array that keeps the memory of `rows` alive.
inline nb::object export_rows(const Array& rows) {
  const nb::capsule owner(new Array(rows),
                          [](void* copy) noexcept { delete static_cast<Array*>(copy); });
  return nb::cast(nb::ndarray<nb::numpy, float>(rows.data(), {rows.count()}, owner));
}

void bind_ps_collection(nb::module_& module);

}  // namespace plait::python
