// Releases and retakes the GIL, and gives the library its hook for Ctrl-C. The state is one
// thread-local counter and one atomic flag.

#include "gil.h"

#include <atomic>
#include <utility>

#include "python_ref.h"

namespace plait::python {
namespace {

// How many calls from Python into the library this thread is in. It is 0 again in Python code that
// the library calls, which may enter the library through the PyTorch adapter.
thread_local int calls_from_python = 0;

std::atomic<bool> exit_has_begun{false};

}  // namespace

WithoutGil::WithoutGil() : state_(PyEval_SaveThread()) { ++calls_from_python; }

WithoutGil::~WithoutGil() {
  --calls_from_python;
  sleep_if_finalizing([this] { PyEval_RestoreThread(state_); });
  release_dropped_refs();
}

WithGil::WithGil() : outer_calls_(std::exchange(calls_from_python, 0)) {
  sleep_if_finalizing([this] { state_ = PyGILState_Ensure(); });
}

WithGil::~WithGil() {
  calls_from_python = outer_calls_;
  PyGILState_Release(state_);
}

bool called_from_python() { return calls_from_python != 0; }

void run_signal_handlers() {
  // Python runs handlers on its main thread only; other threads need not queue for the GIL.
  if (calls_from_python == 0 || ::gettid() != ::getpid()) return;
  const WithGil held;
  if (PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0) throw PythonRaised();
}

bool exiting() { return exit_has_begun.load(); }

void begin_exit() { exit_has_begun.store(true); }

}  // namespace plait::python
