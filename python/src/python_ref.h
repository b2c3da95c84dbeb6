#pragma once

#include <memory>

#include "gil.h"

namespace plait::python {

// Keeps a Python object, or a buffer that it exported, alive for the library. Releasing either
// needs the GIL, so a dropped PythonRef waits on a lock-free stack for a thread that holds it.
struct PythonRef {
  Py_buffer buffer{};
  nb::object object;
  PythonRef* next_dropped = nullptr;
};

// The result may be dropped on any thread, and dropping it never waits for the GIL: it is only
// queued. If it `outlives_call`, dropping it also asks the interpreter to empty that queue soon.
std::shared_ptr<PythonRef> make_ref(bool outlives_call);

// Releases the objects and buffers of all dropped PythonRefs. Needs the GIL.
void release_dropped_refs() noexcept;

}  // namespace plait::python
