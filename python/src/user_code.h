#pragma once

// Helpers for the user's Python code that the library's threads run: carrying its exceptions
// through C++, and converting strings. No state; the functions need the GIL.

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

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

// UTF-8, with escapes for what that cannot hold. Throws ArgumentError unless `value` is a string.
std::string text_of(std::string_view name, nb::handle value);

// Bytes that are not UTF-8 become U+FFFD.
nb::object to_str(std::string_view text);

}  // namespace plait::python
