// Wraps a Python exception as a C++ one. No state.

#include "user_code.h"

#include <string>

#include "texts.h"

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

}  // namespace plait::python
