// Waits for a TorchCall, and settles it when its steps have ended: it writes back temporary copies,
// or translates the error. The thread that moves the atomic `state_` from running to settling owns
// the outcome, until it stores settled.

#include "torch_call.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <utility>

#include "interpreter.h"

namespace plait::adapter {
namespace {

// Once a callback has been idle for this long, later callbacks run on another thread. It may be
// blocked inside PyTorch on a later future, which Plait cannot see. Or the program may be waiting
// for such a future, which Gloo would complete concurrently.
constexpr Seconds kBlockedCallback(0.2);

// About what the hand-offs to the loop's thread and to the callback thread take.
constexpr std::chrono::microseconds kBriefWait(50);

bool is_timeout(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const TimeoutError&) {
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace

TorchCall::TorchCall(bool async_op, Milliseconds timeout, Milliseconds group_timeout)
    : options_{.async_op = async_op}, timeout_(timeout.count() > 0 ? timeout : group_timeout) {
  if (timeout.count() > 0) options_.timeout = timeout;
}

void TorchCall::profile(const std::string& backend, const char* operation, at::TensorList inputs) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return;
  auto event = std::make_shared<at::RecordFunction>(std::move(*callbacks));
  event->_setAsync();
  const std::vector<c10::IValue> values(inputs.begin(), inputs.end());
  event->before(backend + ":" + operation,
                c10::ArrayRef<const c10::IValue>(values.data(), values.size()));
  end_profile_ = at::wrapPropagateTLSState([event] { event->end(); });
}

void TorchCall::end_issue() {
  if (steps_.empty()) {
    settle();
    if (error_) std::rethrow_exception(error_);
  } else if (error_) {
    std::rethrow_exception(translate(error_, timeout_));
  } else if (end_profile_ || !on_success_.empty()) {
    then([] {}, Interest::observes);  // Those are due when the steps end, even if nobody waits.
  }
}

bool TorchCall::try_settle() {
  State seen = State::running;
  if (!state_.compare_exchange_strong(seen, State::settling)) return seen == State::settled;
  for (const plait::Work& work : steps_) {
    if (!error_) error_ = work.error();
  }
  if (error_) {
    timed_out_ = is_timeout(error_);
    error_ = translate(error_, timeout_);
  } else if (!on_success_.empty()) {
    try {
      const at::AutoDispatchBelowADInplaceOrView no_autograd;
      for (const auto& action : on_success_) action();
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
  }
  if (end_profile_) std::exchange(end_profile_, nullptr)();
  state_ = State::settled;
  state_.notify_all();
  return true;
}

void TorchCall::settle() {
  if (try_settle()) return;
  const WithoutGil unlocked;
  state_.wait(State::settling);
}

bool TorchCall::poll() {
  if (state_ == State::settled) return true;
  return std::ranges::all_of(steps_, &plait::Work::is_completed) && try_settle();
}

void TorchCall::wait() {
  if (state_ == State::settled) return;
  for (const plait::Work& work : steps_) {
    try {
      work.wait();
    } catch (const Error&) {
      if (!work.is_completed()) throw;  // In a forked child. Otherwise settle() reads the error.
    }
  }
  settle();
}

bool TorchCall::wait_for(Milliseconds timeout) const {
  const auto start = std::chrono::steady_clock::now();
  try {
    return std::ranges::all_of(steps_, [&](const plait::Work& work) {
      const Seconds spent = std::chrono::steady_clock::now() - start;
      return work.wait_for(std::max<Seconds>(Seconds(timeout) - spent, Milliseconds(1)));
    });
  } catch (...) {
    cancel();  // Ctrl-C ends the call, as it does in wait().
    throw;
  }
}

void TorchCall::wait_briefly() const {
  if (state_ != State::running || steps_.empty()) return;
  const WithoutGil unlocked;
  steps_.back().wait_for(kBriefWait);
}

std::vector<Rank> TorchCall::awaited_ranks() const {
  const auto* const running = std::ranges::find_if_not(steps_, &plait::Work::is_completed);
  return running == steps_.end() ? std::vector<Rank>() : running->awaited_ranks();
}

void TorchCall::then(std::function<void()> callback, Interest interest) {
  auto awaited = std::make_shared<std::atomic<size_t>>(steps_.size() + 1);
  const auto on_step_end = [self = shared_from_this(), awaited,
                            callback = std::move(callback)](const std::exception_ptr&) {
    if (--*awaited > 0) return;
    self->settle();
    try {
      callback();
    } catch (const std::exception& error) {
      TORCH_WARN("plait: a future's callback failed: ", error.what());
    }
  };
  const CallbackOptions options = {.overtaken_after = kBlockedCallback,
                                   .starts_timeout = interest == Interest::waits,
                                   .is_awaited = interest == Interest::waits};
  for (const plait::Work& work : steps_) work.then(on_step_end, options);
  on_step_end(nullptr);
}

void TorchCall::cancel() const {
  for (const plait::Work& work : steps_) work.cancel();
}

std::optional<Rank> TorchCall::source() const {
  return steps_.empty() ? std::nullopt : steps_.front().source();
}

}  // namespace plait::adapter
