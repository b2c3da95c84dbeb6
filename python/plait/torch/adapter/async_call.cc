// Completes the PyTorch futures of an asynchronous call, and waits for them and their callbacks.
// The call's `mutex_` guards only its table of futures, and is never held across a wait or a
// callback. A call has *settled* once its outputs or its error are final.

#include "async_call.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "async_call_list.h"
#include "interpreter.h"

namespace plait::adapter {
namespace {

// The message's last line has Gloo's words, which scripts look for.
[[noreturn]] void throw_expired(const std::string& awaited, const char* advice,
                                Milliseconds timeout) {
  std::rethrow_exception(backend_error(
      c10::str("plait: waited ", Seconds(timeout).count(), " s for ", awaited, "; ", advice,
               "\n  Operation timed out! ", "Timed out waiting ", timeout.count(), "ms")));
}

std::string describe_awaited(const std::vector<Rank>& ranks) {
  if (ranks.empty()) return "its peers";
  return c10::str(ranks.size() > 1 ? "ranks " : "rank ", c10::Join(", ", ranks));
}

}  // namespace

AsyncCall::~AsyncCall() {
  if (list_) list_->remove(number_);
}

void AsyncCall::follow(std::shared_ptr<AsyncCallList> calls, uint64_t cursor) {
  followed_ = std::move(calls);
  followed_cursor_ = cursor;
}

AsyncCall::Completers AsyncCall::completers() const {
  const ScopedLock lock(mutex_);
  return completers_;
}

FuturePtr AsyncCall::future(FutureKind kind, const std::shared_ptr<FutureCompleter>& fresh,
                            Interest interest) {
  ScopedLock lock(mutex_);
  std::shared_ptr<FutureCompleter>& slot = completers_[static_cast<size_t>(kind)];
  if (!slot) slot = fresh;
  const std::shared_ptr<FutureCompleter> completer = slot;
  lock.unlock();

  // A callback that asks for a future may then block on it, as PowerSGD's does. That would occupy
  // the callback thread, which completes futures, until another thread took over. So wait for the
  // call now, and complete its future here.
  if (kind == FutureKind::value && FutureCompleter::in_callback()) {
    const WithoutGil unlocked;  // PyTorch holds it in get_future().
    translating(timeout(), [&] { wait(); });
  }
  if (poll()) {
    complete(*completer);
  } else if (interest == Interest::observes || completer->needs_callback()) {
    then([this, completer] { complete(*completer); }, interest);
  }
  return completer->future();
}

void AsyncCall::complete(FutureCompleter& completer) {
  // Even if an earlier callback is stuck, the future must be completed.
  const auto complete_on_exit = c10::make_scope_exit([&] { completer.complete(*this); });
  if (followed_ && !error()) followed_->finish_before(followed_cursor_);
}

bool AsyncCall::has_finished() {
  if (!poll() || (followed_ && !error() && !followed_->have_finished_before(followed_cursor_))) {
    return false;
  }
  return std::ranges::all_of(completers(), [](const std::shared_ptr<FutureCompleter>& completer) {
    return !completer || completer->has_finished();
  });
}

void AsyncCall::finish(Milliseconds timeout) {
  const bool bounded = timeout.count() > 0;
  if (bounded && !wait_for(timeout)) {
    overdue_ = true;
    throw_expired(describe_awaited(awaited_ranks()),
                  "the call goes on, so wait again or shrink the group", timeout);
  }
  wait();
  if (followed_ && !error()) followed_->finish_before(followed_cursor_);
  for (const std::shared_ptr<FutureCompleter>& completer : completers()) {
    if (completer) completer->complete(*this);
  }
  await_futures(bounded ? timeout : this->timeout());
}

void AsyncCall::await_futures(Milliseconds timeout) const {
  for (const std::shared_ptr<FutureCompleter>& completer : completers()) {
    if (completer && !completer->wait_for(timeout))
      throw_expired("a callback of a future", "it must not wait for this thread", timeout);
  }
}

void AsyncCall::await_in_order() {
  wait();
  await_futures(timeout());
}

}  // namespace plait::adapter
