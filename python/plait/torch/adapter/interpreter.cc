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

}  // namespace plait::adapter
