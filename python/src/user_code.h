#pragma once

// Carries the exceptions of the user's Python code through C++, on the library's threads. No state;
// the functions need the GIL unless they say otherwise.

#include <memory>
#include <stdexcept>

#include "gil.h"
#include "python_ref.h"

namespace plait::python {

// A Python exception that any thread may describe or drop.
class UserError : public std::runtime_error {
 public:
  // These two need the GIL.
  explicit UserError(nb::handle exception);
  nb::object exception() const { return ref_->object; }

 private:
  std::shared_ptr<PythonRef> ref_;
};

// Calls `function` with the GIL held. Throws UserError.
template <typename... Handles>
nb::object call_user(nb::handle function, const Handles&... arguments) {
  try {
    return call_python(function, arguments...);
  } catch (const nb::python_error& raised) {
    throw UserError(raised.value());
  }
}

// Holds `object` for use on any thread.
std::shared_ptr<PythonRef> ref_to(nb::handle object);

}  // namespace plait::python
