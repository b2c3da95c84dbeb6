#pragma once

// Lets pybind11 convert c10d's objects, as <torch/csrc/utils/pybind.h> does. That header would add
// seconds to the build.

#include <c10/util/intrusive_ptr.h>
#include <pybind11/pybind11.h>

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)
