// Binds plait.Work, the handle to an asynchronous call. The GIL guards the result that a PyWork
// caches. Callbacks take the GIL on the context's callback thread.

#include <nanobind/stl/optional.h>

#include "arguments.h"
#include "arrays.h"
#include "bindings.h"
#include "errors.h"
#include "plait/error.h"
#include "python_ref.h"
#include "user_code.h"

namespace plait::python {
namespace {

void wait_for_work(const PyWork& self, nb::handle timeout) {
  const std::optional<Seconds> limit = checked_timeout(timeout);
  without_gil([&] { self.work.wait(limit); });
}

bool wait_for(const PyWork& self, nb::handle duration) {
  Arguments arguments;
  const Seconds limit = arguments.seconds("duration", duration);
  arguments.throw_if_refused();
  return without_gil([&] { return self.work.wait_for(limit); });
}

void run_callback(const PythonRef& callback, const std::exception_ptr& error) {
  if (Py_IsInitialized() == 0) return;
  const WithGil held;
  try {
    call_python(callback.object, to_python(error));
  } catch (nb::python_error& raised) {
    if (!raised.matches(PyExc_SystemExit)) raised.discard_as_unraisable(callback.object);
  }
}

void then(const PyWork& self, nb::handle callback) {
  if (PyCallable_Check(callback.ptr()) == 0) throw ArgumentError("callback must be callable");
  std::shared_ptr<PythonRef> ref = ref_to(callback);
  without_gil([&] {
    self.work.then(
        [ref = std::move(ref)](const std::exception_ptr& error) { run_callback(*ref, error); });
  });
}

}  // namespace

nb::object PyWork::result() {
  if (!without_gil([&] { return work.is_completed() && !work.error(); })) return nb::none();
  if (array.is_valid()) return array;
  const std::optional<Array> made = without_gil([&] { return work.result(); });
  if (!made) return nb::none();
  array = export_array(*made);
  return array;
}

void bind_work(nb::module_& module) {
  nb::class_<PyWork>(module, "Work", R"(A call made with async_op=True.

It progresses whether or not anyone waits, and keeps its arrays alive until it has ended.

Example:
    >>> work = group.all_reduce(x, async_op=True)
    >>> work.wait())")
      .def("wait", wait_for_work, any("timeout") = nb::none(),
           R"(Returns when the work has ended, and raises its error.

If `timeout` seconds pass first, the work and its group fail with TimeoutError.)")
      .def("wait_for", wait_for, any("duration"),
           R"(Waits at most `duration` seconds and says whether the work has ended.

The work keeps running.

Example:
    >>> while not work.wait_for(1.0):
    ...     print("still waiting"))")
      .def(
          "is_completed", [](const PyWork& self) { return self.work.is_completed(); }, ReleaseGil(),
          "Says whether the work has ended, well or badly.")
      .def(
          "error",
          [](const PyWork& self) {
            return to_python(without_gil([&] { return self.work.error(); }));
          },
          "Returns the work's error; None while it runs and after success.")
      .def(
          "cancel", [](const PyWork& self) { self.work.cancel(); }, ReleaseGil(),
          "Fails the work, and with it the group, with CancelledError, unless it has ended.")
      .def(
          "source", [](const PyWork& self) { return self.work.source(); }, ReleaseGil(),
          "After success, returns the sender of a receive or the source of a keyed broadcast.")
      .def("result", &PyWork::result,
           "After success, returns the array of a broadcast that had a key and no root.")
      .def("then", then, any("callback"),
           R"(Calls `callback` with the work's error, or None, once the work has ended.

It runs at once if the work has ended, else on the context's callback thread. It may block and
make calls. What it raises goes to sys.unraisablehook. If that thread cannot start, this raises
Error and the callback never runs.

Example:
    >>> work.then(lambda error: print("failed" if error else "done")))");
}

}  // namespace plait::python
