// Completes a PyTorch future, and lets other threads wait until its callbacks have returned. The
// atomic `claimed_` picks the one thread that completes it. `inside_callback` is per thread.

#include "future_completer.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "interpreter.h"
#include "staging.h"

namespace plait::adapter {
namespace {

thread_local bool inside_callback = false;

}  // namespace

FutureCompleter::FutureCompleter(c10::TypePtr type, std::vector<c10::Device> devices,
                                 std::function<c10::IValue(const TorchCall&)> value)
    : future_(c10::make_intrusive<c10::ivalue::Future>(std::move(type), std::move(devices))),
      value_(std::move(value)) {}

void FutureCompleter::complete(const TorchCall& settled) {
  if (claimed_.test_and_set()) return;
  const auto leave = c10::make_scope_exit([this, was = std::exchange(inside_callback, true)] {
    inside_callback = was;
    callbacks_return_.set_value();
  });
  c10::IValue value;
  c10::OptionalStreamGuard stream;
  try {
    // The future makes its users wait for the current CUDA stream, which may hold unrelated work.
    if (!future_->devices().empty()) stream.reset_stream(side_stream(future_->devices().front()));
    value = value_(settled);
  } catch (...) {
    return future_->setError(std::current_exception());
  }
  future_->markCompleted(std::move(value));
}

bool FutureCompleter::in_callback() { return inside_callback; }

bool FutureCompleter::has_finished() const {
  if (inside_callback) return future_->completed();
  return callbacks_returned_.wait_for(Milliseconds(0)) == std::future_status::ready;
}

bool FutureCompleter::wait_for(Milliseconds timeout) const {
  if (has_finished()) return true;
  const WithoutGil unlocked;
  if (inside_callback) {
    future_->wait();  // Its call has settled, so another thread is about to complete it.
    return true;
  }
  constexpr Milliseconds kSignalInterval(50);
  for (Milliseconds left = timeout; left.count() > 0; left -= kSignalInterval) {
    callbacks_returned_.wait_for(std::min(left, kSignalInterval));
    if (has_finished()) return true;
    check_signals();
  }
  return false;
}

}  // namespace plait::adapter
