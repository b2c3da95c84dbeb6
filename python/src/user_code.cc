// Wraps a Python exception as a C++ one, and converts between Python strings and UTF-8. No state;
// all of it runs with the GIL.

#include "user_code.h"

#include "plait/error.h"

namespace plait::python {
namespace {

std::string summarize(nb::handle exception) {
  try {
    const nb::object function = nb::module_::import_("plait._errors").attr("summarize");
    return text_of("summary", call_python(function, exception));
  } catch (const nb::python_error&) {
    return Py_TYPE(exception.ptr())->tp_name;
  }
}

}  // namespace

UserError::UserError(nb::handle exception)
    : std::runtime_error(summarize(exception)), ref_(ref_to(exception)) {}

std::shared_ptr<PythonRef> ref_to(nb::handle object) {
  std::shared_ptr<PythonRef> ref = make_ref(true);
  ref->object = nb::borrow(object);
  return ref;
}

std::string text_of(std::string_view name, nb::handle value) {
  if (!nb::isinstance<nb::str>(value)) {
    throw ArgumentError(std::string(name) + " must be a string, not " +
                        Py_TYPE(value.ptr())->tp_name);
  }
  PyObject* const encoded = PyUnicode_AsEncodedString(value.ptr(), "utf-8", "backslashreplace");
  if (encoded == nullptr) throw nb::python_error();
  const auto bytes = nb::steal<nb::bytes>(encoded);
  return {bytes.c_str(), bytes.size()};
}

nb::object to_str(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size follows.
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

}  // namespace plait::python
