// Creates the exception of plait._errors that matches each C++ error class. It runs with the GIL.
// Its only state, `errors_module`, is set once at import.

#include "errors.h"

#include "plait/engine.h"
#include "plait/error.h"
#include "texts.h"
#include "user_code.h"

namespace plait::python {
namespace {

nb::handle errors_module;  // Never released.

const char* class_name(const Error& error) {
  if (dynamic_cast<const ArgumentError*>(&error) != nullptr) return "ArgumentError";
  if (dynamic_cast<const MismatchError*>(&error) != nullptr) return "MismatchError";
  if (dynamic_cast<const PeerError*>(&error) != nullptr) return "PeerError";
  if (dynamic_cast<const TimeoutError*>(&error) != nullptr) return "TimeoutError";
  if (dynamic_cast<const CancelledError*>(&error) != nullptr) return "CancelledError";
  if (dynamic_cast<const InstructionError*>(&error) != nullptr) return "InstructionError";
  if (dynamic_cast<const TaskError*>(&error) != nullptr) return "TaskError";
  return "Error";
}

void add_details(nb::handle exception, const Error& error) {
  if (const auto* failed = dynamic_cast<const InstructionError*>(&error)) {
    exception.attr("instruction") = to_str(failed->instruction());
    if (failed->cause()) exception.attr("__cause__") = to_python(failed->cause());
  } else if (const auto* tasks = dynamic_cast<const TaskError*>(&error)) {
    nb::list failures;
    for (const TaskFailure& failure : tasks->failures()) {
      failures.append(nb::make_tuple(failure.index, to_python(failure.cause)));
    }
    exception.attr("failures") = failures;
    exception.attr("__cause__") = to_python(tasks->failures().front().cause);
  }
}

nb::object exception_for(const Error& error) {
  nb::list ranks;
  for (const Rank rank : error.ranks()) ranks.append(rank);
  const nb::object type = errors_module.attr(class_name(error));
  nb::object exception = call_python(type, to_str(error.what()), ranks);
  add_details(exception, error);
  return exception;
}

void translate(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PythonRaised&) {
    if (PyErr_Occurred() == nullptr) PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const Error& error) {
    if (PyErr_Occurred() != nullptr) return;  // A signal handler's exception comes first.
    if (exiting() && ::gettid() != ::getpid()) {
      // The exit closed the context under a daemon thread, which ends without a traceback.
      PyErr_SetNone(PyExc_SystemExit);
      return;
    }
    const nb::object exception = exception_for(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  }
}

}  // namespace

void register_errors() {
  errors_module = nb::module_::import_("plait._errors").release();
  nb::register_exception_translator(translate);
}

nb::object to_python(const std::exception_ptr& error) {
  if (!error) return nb::none();
  try {
    std::rethrow_exception(error);
  } catch (const UserError& raised) {
    return raised.exception();
  } catch (const Error& known) {
    return exception_for(known);
  } catch (const std::exception& other) {
    return exception_for(Error(other.what()));
  }
}

}  // namespace plait::python
