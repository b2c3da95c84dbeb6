// Binds the engine, which runs Python functions as instructions on its own threads. Each takes the
// GIL only while it runs. The GIL also guards PyDone, the only mutable state here.

#include "plait/engine.h"

#include <vector>

#include "arguments.h"
#include "arrays.h"
#include "bindings.h"
#include "texts.h"
#include "user_code.h"

namespace plait::python {
namespace {

using PyEngine = Shared<Engine>;
using PyStream = GilFreeHandle<Stream>;

// What an instruction keeps alive. If its arrays were freed, new arrays could reuse their addresses
// and would seem to conflict with it.
struct Borrowed {
  std::shared_ptr<PythonRef> function;
  std::vector<std::shared_ptr<void>> arrays;
};

// The token of a `start` body. An instruction must end, so dropping the token fails it.
class PyDone {
 public:
  PyDone(Done done, std::vector<std::shared_ptr<void>> arrays)
      : done_(std::move(done)), arrays_(std::move(arrays)) {}
  PyDone(PyDone&& other) noexcept
      : done_(std::exchange(other.done_, std::nullopt)), arrays_(std::move(other.arrays_)) {}
  PyDone& operator=(PyDone&&) = delete;
  ~PyDone() {
    if (done_) end(std::make_exception_ptr(Error("its Done was dropped without being called")));
  }

  // Needs the GIL.
  void end(std::exception_ptr error) {
    std::optional<Done> done = std::exchange(done_, std::nullopt);
    if (!done) return;
    const WithoutGil released;
    (*std::exchange(done, std::nullopt))(std::move(error));
    arrays_.clear();
  }

 private:
  std::optional<Done> done_;
  std::vector<std::shared_ptr<void>> arrays_;
};

void call_done(PyDone& self, nb::handle error) {
  if (error.is_none()) return self.end(nullptr);
  if (!PyExceptionInstance_Check(error.ptr())) {
    throw ArgumentError(std::string("error must be an exception or None, not ") +
                        Py_TYPE(error.ptr())->tp_name);
  }
  self.end(std::make_exception_ptr(UserError(error)));
}

void run_body(const Borrowed& borrowed) {
  const WithGil held;
  call_user(borrowed.function->object);
}

void start_body(Borrowed& borrowed, Done done) {
  const WithGil held;
  const nb::object token = nb::cast(PyDone(std::move(done), std::move(borrowed.arrays)));
  try {
    call_user(borrowed.function->object, token);
  } catch (const UserError&) {
    nb::cast<PyDone&>(token).end(std::current_exception());
  }
}

// From one array, or a list or tuple of them.
MemoryRanges ranges_of(const std::string& name, nb::handle value, Borrowed& borrowed) {
  MemoryRanges ranges;
  const auto add = [&](const Array& array) {
    ranges.push_back(array);
    borrowed.arrays.push_back(array.owner());
  };
  if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr())) {
    add(require_array(name, value, true));
    return ranges;
  }
  size_t index = 0;
  for (const nb::handle item : nb::tuple(value)) {
    add(require_array(name + "[" + std::to_string(index++) + "]", item, true));
  }
  return ranges;
}

Stream stream_of(nb::handle value) {
  if (value.is_none()) return {};
  if (!nb::isinstance<PyStream>(value)) {
    throw ArgumentError(std::string("stream must come from make_stream(), but is a ") +
                        Py_TYPE(value.ptr())->tp_name);
  }
  return *nb::cast<const PyStream&>(value);
}

// Reads what plait.Instruction._fields() gives.
Instruction instruction_of(Engine& engine, const nb::tuple& fields) {
  enum Field : uint8_t { kBody, kIsStart, kName, kStream, kReads, kWrites };
  const auto field = [&](size_t index) { return nb::object(fields[index]); };
  Borrowed borrowed{ref_to(field(kBody)), {}};
  Instruction instruction{.name = text_of("name", field(kName)),
                          .stream = stream_of(field(kStream)),
                          .reads = ranges_of("reads", field(kReads), borrowed),
                          .writes = ranges_of("writes", field(kWrites), borrowed)};
  if (!nb::cast<bool>(field(kIsStart))) {
    instruction.run = [borrowed = std::move(borrowed)] { run_body(borrowed); };
    return instruction;
  }
  // A `start` body must not block, and waiting for the GIL does. So the Python function runs in a
  // second instruction, which may block.
  instruction.start = [&engine, name = instruction.name,
                       borrowed = std::move(borrowed)](Done done) mutable {
    engine.submit(
        {.name = name, .run = [borrowed = std::move(borrowed), done = std::move(done)]() mutable {
           start_body(borrowed, std::move(done));
         }});
  };
  return instruction;
}

void submit_list(const PyEngine& self, const nb::tuple& list, bool after_all) {
  std::vector<Instruction> instructions;
  instructions.reserve(list.size());
  for (const nb::handle fields : list) {
    instructions.push_back(instruction_of(*self, nb::borrow<nb::tuple>(fields)));
  }
  const WithoutGil released;
  if (after_all) return self->submit_after_all(std::move(instructions.at(0)));
  self->submit(instructions);
}

void copy(const PyEngine& self, nb::handle to, nb::handle source, nb::handle stream) {
  const Array target = require_array("to", to, true);
  const Array from = require_array("source", source, true);
  const Stream chosen = stream_of(stream);
  without_gil([&] { self->copy(target, from, chosen); });
}

void wait(const PyEngine& self, nb::handle timeout) {
  const std::optional<Seconds> limit = checked_timeout(timeout);
  without_gil([&] { self->wait(limit.value_or(Seconds::max())); });
}

void open_engine(PyEngine* self, const Shared<Pool>& pool, nb::handle high, nb::handle low) {
  Arguments arguments;
  const std::shared_ptr<Pool> borrowed = *pool.pointer;
  // The options live as long as any of the engine's threads, and so keep the pool for them.
  EngineOptions options{.high_water = static_cast<size_t>(arguments.rank("high_water", high)),
                        .low_water = static_cast<size_t>(arguments.rank("low_water", low)),
                        .check_interrupt = [borrowed] { run_signal_handlers(); }};
  arguments.throw_if_refused();
  new (self) PyEngine(std::make_shared<Engine>(*borrowed, std::move(options)));
}

PyEngine engine_of(const PyContext& context) {
  const auto owner = std::make_shared<Context>(*context);
  return PyEngine({owner, &owner->engine()});
}

PyStream make_stream(const PyEngine& self, nb::handle name, bool ordered) {
  return PyStream(self->make_stream(text_of("name", name),
                                    ordered ? StreamOrder::ordered : StreamOrder::concurrent));
}

}  // namespace

void bind_engine(nb::module_& module) {
  nb::class_<PyStream>(module, "Stream", "A queue of instructions, from Engine.make_stream().")
      .def_prop_ro("name", [](const PyStream& self) { return to_str(self->name()); })
      .def(
          "idle", [](const PyStream& self) { return self->idle(); },
          "Says whether nothing is queued or running on it.");

  nb::class_<PyDone>(module, "Done", R"(Ends a `start` instruction, from any thread.

Only the first call counts. If it is dropped without a call, the instruction fails.)")
      .def("__call__", call_done, any("error") = nb::none(),
           "Ends the instruction, which has failed if `error` is an exception.");

  nb::class_<PyEngine>(module, "Engine", "The native half of plait.Engine.")
      .def("__init__", open_engine, nb::arg("pool"), any("high_water"), any("low_water"))
      .def_static("of", engine_of)
      .def("make_stream", make_stream, any("name"), nb::arg("ordered"))
      .def("submit", submit_list)
      .def("copy", copy, any("to"), any("source"), any("stream"))
      .def("wait", wait, any("timeout"))
      .def("stall_report",
           [](const PyEngine& self) {
             return to_str(without_gil([&] { return self->stall_report(); }));
           })
      .def("shutdown", [](const PyEngine& self) { self->shutdown(); }, ReleaseGil());
}

}  // namespace plait::python
