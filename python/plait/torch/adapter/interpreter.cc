// The adapter's access to the Python interpreter. Each function does nothing on a thread that
// Python does not know, such as Plait's own. No state.

#include "interpreter.h"

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace plait::adapter {
namespace {

namespace py = pybind11;

// False on Plait's own threads, which must never wait for the GIL.
bool on_python_thread() { return Py_IsInitialized() && PyGILState_GetThisThreadState(); }

bool is_library_frame(const py::handle& frame) {
  const std::string module = py::str(frame.attr("f_globals").attr("get")("__name__", ""));
  const std::string package = module.substr(0, module.find('.'));
  // The last two hold decorators that PyTorch wraps its functions in.
  return package == "torch" || package == "plait" || package == "contextlib" ||
         package == "typing_extensions";
}

}  // namespace

WithoutGil::WithoutGil() {
  if (on_python_thread() && PyGILState_Check()) state_ = PyEval_SaveThread();
}

WithoutGil::~WithoutGil() {
  if (state_) PyEval_RestoreThread(state_);
}

void check_signals() {
  if (gettid() != getpid() || !on_python_thread()) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

std::string call_site() {
  if (!on_python_thread()) return {};
  const py::gil_scoped_acquire gil;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    if (is_library_frame(frame)) continue;
    const py::str site =
        py::str("{}:{}").format(frame.attr("f_code").attr("co_filename"), frame.attr("f_lineno"));
    return py::bytes(site.attr("encode")("utf-8", "backslashreplace"));
  }
  return {};
}

}  // namespace plait::adapter
