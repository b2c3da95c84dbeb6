// Binds the fork-join pool. Each Python task takes the GIL while it runs. The GIL guards the only
// state here, a call's pending KeyboardInterrupt.

#include "plait/pool.h"

#include <vector>

#include "arguments.h"
#include "bindings.h"
#include "user_code.h"

namespace plait::python {
namespace {

using PyPool = Shared<Pool>;

size_t integer_at_least(std::string_view name, nb::handle value, int64_t least) {
  Arguments arguments;
  const int64_t number = arguments.integer(name, value);
  if (number < least) {
    arguments.refuse(std::string(name) + " must be at least " + std::to_string(least) + ", not " +
                     std::to_string(number));
  }
  arguments.throw_if_refused();
  return number;
}

int thread_count(nb::handle value) {
  Arguments arguments;
  const int threads = arguments.rank("threads", value);
  arguments.throw_if_refused();
  return threads;
}

// Runs the Python tasks of one call. After a KeyboardInterrupt, those not yet begun are skipped.
class TaskRunner {
 public:
  // From any thread, without the GIL.
  template <typename... Numbers>
  void call(nb::handle function, Numbers... numbers) {
    const WithGil held;
    if (interrupt_.is_valid()) return;
    try {
      const nb::object result = call_user(function, nb::int_(numbers)...);
      if (result.ptr() == Py_False) throw Error("the task returned False");
      if (PyExceptionInstance_Check(result.ptr())) throw UserError(result);
    } catch (const UserError& error) {
      if (PyErr_GivenExceptionMatches(error.exception().ptr(), PyExc_KeyboardInterrupt) == 0) throw;
      interrupt_ = error.exception();
    }
  }

  // Runs `work`, which uses call(), without the GIL.
  template <typename Work>
  void run(Work work) {
    try {
      without_gil(work);
    } catch (const TaskError&) {
      if (!interrupt_.is_valid()) throw;
    }
    if (!interrupt_.is_valid()) return;
    PyErr_SetObject(interrupt_.type().ptr(), interrupt_.ptr());
    throw PythonRaised();
  }

 private:
  nb::object interrupt_;  // Guarded by the GIL.
};

void run_tasks(const PyPool& self, const nb::tuple& functions) {
  TaskRunner runner;
  std::vector<Task> tasks;
  tasks.reserve(functions.size());
  for (const nb::handle function : functions) {
    tasks.emplace_back([&runner, function] { runner.call(function); });
  }
  runner.run([&] { self->run(tasks); });
}

void parallel_for(const PyPool& self, nb::handle count, nb::handle grain, nb::handle body) {
  const size_t total = integer_at_least("count", count, 0);
  const size_t step = integer_at_least("grain", grain, 1);
  TaskRunner runner;
  runner.run([&] {
    self->parallel_for(total, step,
                       [&](size_t begin, size_t end) { runner.call(body, begin, end); });
  });
}

void open_pool(PyPool* self, nb::handle threads, bool pin) {
  new (self)
      PyPool(std::make_shared<Pool>(PoolOptions{.threads = thread_count(threads), .pin = pin}));
}

PyPool pool_of(const PyContext& context) {
  const auto owner = std::make_shared<Context>(*context);
  return PyPool({owner, &owner->pool()});
}

void resize(const PyPool& self, nb::handle threads) {
  const int count = thread_count(threads);
  without_gil([&] { self->resize(count); });
}

}  // namespace

void bind_pool(nb::module_& module) {
  nb::class_<PyPool>(module, "Pool", "The native half of plait.Pool.")
      .def("__init__", open_pool, any("threads"), nb::arg("pin"))
      .def_static("of", pool_of)
      .def("size", [](const PyPool& self) { return self->size(); })
      .def("resize", resize, any("threads"))
      .def("run", run_tasks)
      .def("parallel_for", parallel_for, any("count"), any("grain"), nb::arg("body"));
}

}  // namespace plait::python
