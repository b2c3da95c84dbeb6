#pragma once

// Releasing and taking the GIL around the library. The rule is that no thread holds the GIL while
// it takes a lock of the library or waits in it, so the two cannot deadlock. The only state is a
// counter for each thread and an atomic flag for the interpreter's exit.

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace plait::python {

namespace nb = nanobind;

// Unwinds the library while this thread's Python error indicator is set. Unlike nb::python_error it
// owns no Python object, so any thread may drop it.
struct PythonRaised {};

// Runs `step`, a call of Python's C API that may wait for the GIL. Once the interpreter is
// finalising, Python ends such a thread by unwinding its stack, which would abort the process in
// the first noexcept frame. The thread sleeps here instead.
template <typename Step>
[[gnu::noinline]] void sleep_if_finalizing(Step step) {
  struct Guard {
    bool returned = false;
    ~Guard() {
      while (!returned) ::pause();
    }
  } guard;
  step();
  guard.returned = true;
}

// Releases the GIL for a scope. Afterwards it releases the PythonRefs that were dropped meanwhile.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

// Takes the GIL for a scope, on any thread that may wait for it.
class WithGil {
 public:
  WithGil();
  ~WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

 private:
  PyGILState_STATE state_ = PyGILState_UNLOCKED;
  int outer_calls_;
};

template <typename Step>
auto without_gil(Step&& step) {
  const WithoutGil released;
  return step();
}

// For a binding whose whole body runs without the GIL.
using ReleaseGil = nb::call_guard<WithoutGil>;

// Runs `step` with the GIL, from inside the library. If Python code raises, this leaves the
// exception in the thread's error indicator and throws PythonRaised.
template <typename Step>
auto with_gil(Step step) {
  const WithGil held;
  try {
    return step();
  } catch (nb::python_error& raised) {
    raised.restore();
    throw PythonRaised();
  }
}

// Calls Python code, and throws nb::python_error if it raises.
template <typename... Handles>
nb::object call_python(nb::handle function, const Handles&... arguments) {
  PyObject* result = nullptr;
  sleep_if_finalizing(
      [&] { result = PyObject_CallFunctionObjArgs(function.ptr(), arguments.ptr()..., nullptr); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Whether this thread's innermost call into the library came through this module.
bool called_from_python();

// For ContextOptions. It does nothing on the library's own threads.
void run_signal_handlers();

// Whether the interpreter has begun to exit. Any thread may ask.
bool exiting();
void begin_exit();

}  // namespace plait::python
