#include "lease.h"

#include <atomic>
#include <utility>

namespace plait::python {
namespace {

// A stack without a lock, so that fork() cannot catch it locked.
std::atomic<Lease*> dropped{nullptr};
std::atomic<bool> interpreter_asked{false};

void queue(Lease* lease) {
  lease->next_dropped = dropped.load();
  while (!dropped.compare_exchange_weak(lease->next_dropped, lease)) {
  }
}

int end_leases_for_interpreter(void* /*unused*/) {
  interpreter_asked.store(false);
  end_dropped_leases();
  return 0;
}

// Without this, the arrays of finished work would live until the next call into Plait.
void queue_and_ask_interpreter(Lease* lease) {
  queue(lease);
  if (exiting() || interpreter_asked.exchange(true)) return;
  if (Py_AddPendingCall(end_leases_for_interpreter, nullptr) != 0) interpreter_asked.store(false);
}

}  // namespace

std::shared_ptr<Lease> make_lease(bool outlives_call) {
  return {new Lease(), outlives_call ? queue_and_ask_interpreter : queue};
}

void end_dropped_leases() noexcept {
  if (dropped.load(std::memory_order_relaxed) == nullptr) return;
  const nb::error_scope pending_error;
  for (Lease* next = dropped.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<Lease> lease(std::exchange(next, next->next_dropped));
    sleep_if_finalizing([&] {
      PyBuffer_Release(&lease->buffer);
      Py_XDECREF(lease->object.release().ptr());
    });
  }
}

}  // namespace plait::python
