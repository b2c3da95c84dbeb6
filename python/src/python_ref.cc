// Defers the release of Python objects that the library drops without the GIL. Any thread pushes
// them on the atomic stack `dropped`, and a thread with the GIL empties it.

#include "python_ref.h"

#include <atomic>
#include <utility>

namespace plait::python {
namespace {

// A stack without a lock, so that fork() cannot catch it locked.
std::atomic<PythonRef*> dropped{nullptr};
std::atomic<bool> interpreter_asked{false};

void queue(PythonRef* ref) {
  ref->next_dropped = dropped.load();
  while (!dropped.compare_exchange_weak(ref->next_dropped, ref)) {
  }
}

int release_from_pending_call(void* /*unused*/) {
  interpreter_asked.store(false);
  release_dropped_refs();
  return 0;
}

// Without this, the arrays of finished work would live until the next call into Plait.
void queue_and_ask_interpreter(PythonRef* ref) {
  queue(ref);
  if (exiting() || interpreter_asked.exchange(true)) return;
  if (Py_AddPendingCall(release_from_pending_call, nullptr) != 0) interpreter_asked.store(false);
}

}  // namespace

std::shared_ptr<PythonRef> make_ref(bool outlives_call) {
  return {new PythonRef(), outlives_call ? queue_and_ask_interpreter : queue};
}

void release_dropped_refs() noexcept {
  if (dropped.load(std::memory_order_relaxed) == nullptr) return;
  const nb::error_scope pending_error;
  for (PythonRef* next = dropped.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<PythonRef> ref(std::exchange(next, next->next_dropped));
    sleep_if_finalizing([&] {
      PyBuffer_Release(&ref->buffer);
      Py_XDECREF(ref->object.release().ptr());
    });
  }
}

}  // namespace plait::python
