#pragma once

// Turns the library's C++ errors into Python exceptions. Both functions need the GIL.

#include <exception>

#include "gil.h"

namespace plait::python {

// Makes the library's errors reach Python as the classes of plait._errors.
void register_errors();

// The Python exception for `error`, or None if it is null.
nb::object to_python(const std::exception_ptr& error);

}  // namespace plait::python
