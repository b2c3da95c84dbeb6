#include "async_call.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "interpreter.h"

namespace plait::adapter {
namespace {

// Scripts written for Gloo look for the last line.
[[noreturn]] void throw_expired(const std::string& awaited, const char* cure,
                                Milliseconds timeout) {
  std::rethrow_exception(backend_error(
      c10::str("plait: waited ", Seconds(timeout).count(), " s for ", awaited, "; ", cure,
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

void AsyncCall::follow(std::shared_ptr<AsyncCalls> calls, uint64_t mark) {
  followed_ = std::move(calls);
  followed_mark_ = mark;
}

AsyncCall::Promises AsyncCall::promises() const {
  const ScopedLock lock(mutex_);
  return promises_;
}

FuturePtr AsyncCall::future(FutureKind kind, const std::shared_ptr<Promise>& fresh,
                            Interest interest) {
  ScopedLock lock(mutex_);
  std::shared_ptr<Promise>& slot = promises_[static_cast<size_t>(kind)];
  if (!slot) slot = fresh;
  const std::shared_ptr<Promise> promise = slot;
  lock.unlock();

  // A callback may go on to block on this future, as PowerSGD's does. The future could then only be
  // completed once that callback had been overtaken, so it is completed here.
  if (kind == FutureKind::value && Promise::in_callback()) {
    const WithoutGil unlocked;  // PyTorch holds it in get_future().
    translating(timeout(), [&] { wait(); });
  }
  if (poll()) {
    fulfil(*promise);
  } else if (interest == Interest::observes || promise->needs_callback()) {
    then([this, promise] { fulfil(*promise); }, interest);
  }
  return promise->future();
}

void AsyncCall::fulfil(Promise& promise) {
  // Even if an earlier callback is stuck, the future must not stay open.
  const auto in_any_case = c10::make_scope_exit([&] { promise.fulfil(*this); });
  if (followed_ && !error()) followed_->finish_before(followed_mark_);
}

bool AsyncCall::has_finished() {
  if (!poll() || (followed_ && !error() && !followed_->have_finished_before(followed_mark_))) {
    return false;
  }
  return std::ranges::all_of(promises(), [](const std::shared_ptr<Promise>& promise) {
    return !promise || promise->is_fulfilled();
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
  if (followed_ && !error()) followed_->finish_before(followed_mark_);
  for (const std::shared_ptr<Promise>& promise : promises()) {
    if (promise) promise->fulfil(*this);
  }
  await_futures(bounded ? timeout : this->timeout());
}

void AsyncCall::await_futures(Milliseconds timeout) const {
  for (const std::shared_ptr<Promise>& promise : promises()) {
    if (promise && !promise->wait_for(timeout))
      throw_expired("a callback of a future", "it must not wait for this thread", timeout);
  }
}

void AsyncCall::await_in_order() {
  wait();
  await_futures(timeout());
}

void AsyncCalls::add(const std::shared_ptr<AsyncCall>& call, bool is_collective) {
  call->is_collective_ = is_collective;
  const ScopedLock lock(mutex_);
  call->number_ = next_number_++;
  calls_.emplace_hint(calls_.end(), call->number_, call);
  call->list_ = shared_from_this();
}

void AsyncCalls::remove(uint64_t number) {
  const ScopedLock lock(mutex_);
  calls_.erase(number);
}

uint64_t AsyncCalls::mark() const {
  const ScopedLock lock(mutex_);
  return calls_.empty() ? 0 : next_number_;
}

std::vector<std::shared_ptr<AsyncCall>> AsyncCalls::before(uint64_t mark) const {
  std::vector<std::shared_ptr<AsyncCall>> found;
  const ScopedLock lock(mutex_);
  found.reserve(calls_.size());
  for (const auto& [number, weak] : calls_) {
    if (number >= mark) break;
    if (std::shared_ptr<AsyncCall> call = weak.lock()) found.push_back(std::move(call));
  }
  return found;
}

void AsyncCalls::settle_before(uint64_t mark) const {
  for (const std::shared_ptr<AsyncCall>& call : before(mark)) {
    if (call->is_collective_) call->wait();
  }
}

void AsyncCalls::finish_before(uint64_t mark) {
  for (const std::shared_ptr<AsyncCall>& call : before(mark)) {
    if (call->is_collective_) call->await_in_order();
    if (call->is_collective_ || call->has_finished()) remove(call->number_);
  }
}

bool AsyncCalls::have_finished_before(uint64_t mark) const {
  return std::ranges::all_of(before(mark), [](const std::shared_ptr<AsyncCall>& call) {
    return !call->is_collective_ || call->has_finished();
  });
}

void AsyncCalls::drain() const {
  for (const std::shared_ptr<AsyncCall>& call : before(mark())) {
    if (!call->is_collective_) continue;
    if (call->overdue_ && !call->poll()) return;  // The later ones are queued behind it.
    call->await_in_order();
  }
}

std::vector<Rank> AsyncCalls::late_ranks() const {
  std::vector<Rank> late;
  for (const std::shared_ptr<AsyncCall>& call : before(mark())) {
    if (call->overdue_) std::ranges::copy(call->awaited_ranks(), std::back_inserter(late));
  }
  return late;
}

}  // namespace plait::adapter
