// Shows the guard the program's waits: on a Work, on its future, and at the end of a backward pass.

#include "guard_work.h"

#include <torch/csrc/autograd/engine.h>

#include <list>
#include <mutex>

namespace plait::adapter {
namespace {

using c10::ivalue::Future;

// A wait on a future cannot be seen. But DDP waits for its futures in a callback at the end of the
// backward pass, so this counts the thread as blocked from before that callback until after it.
void mark_wait_after_backward(const GuardedWork::Call& call,
                              const c10::intrusive_ptr<Future>& future) {
  torch::autograd::Engine::get_default_engine().queue_callback([call, future] {
    if (future->completed()) return;
    // If a callback throws, the wait ends with the list of callbacks.
    auto wait = std::make_shared<std::optional<BackendWait>>();
    wait->emplace(*call.session, call.record, /*has_timeout=*/false);
    call.session->check(call.record);
    torch::autograd::Engine::get_default_engine().queue_callback([wait] { wait->reset(); });
  });
}

void forward_result(const GuardedWork::Call& call, Future& from, Future& to) {
  if (!from.hasError()) {
    call.session->guard().complete(call.record);
    return to.markCompleted(from.constValue(), from.storages());
  }
  try {
    try {
      std::rethrow_exception(from.exception_ptr());
    } catch (...) {
      std::rethrow_exception(call.session->explain(call.record, guard::Stage::wait));
    }
  } catch (...) {
    to.setError(std::current_exception());
  }
}

}  // namespace

BackendWait::BackendWait(GuardSession& session, const guard::RecordPtr& call, bool has_timeout)
    : session_(session), id_(session.guard().begin_wait(call, has_timeout, is_in_backward())) {}

void GuardedWork::Call::complete(Rank source) const {
  if (!device.is_cpu()) session->note_stream(device);
  session->guard().complete(record, source);
}

// DDP has its streams wait at the end of the backward pass. The program may block on the device
// right after that, and never reach its step.
void GuardedWork::Call::complete_unseen() const {
  if (!device.is_cpu()) session->note_stream(device);
  if (!is_in_backward()) return session->guard().complete_unseen(record);
  torch::autograd::Engine::get_default_engine().queue_callback([*this] { complete(); });
}

void GuardedWork::complete() {
  Rank source = guard::kAnyMember;
  try {
    if (call_.is_from_any) source = work_->sourceRank();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the backend cannot tell.
  }
  call_.complete(source);
  for (const Call& other : other_calls_) other.complete();
}

// A program that polls must not spin for ever on a call that the guard has given up.
bool GuardedWork::isCompleted() {
  call_.session->check(call_.record);
  const bool completed = work_->isCompleted();
  if (completed && !call_.is_from_any) complete();
  return completed;
}

bool GuardedWork::wait(Milliseconds timeout) {
  GuardSession& session = *call_.session;
  const bool has_timeout = timeout != kNoTimeout;
  std::optional<BackendWait> blocked(std::in_place, session, call_.record, has_timeout);
  session.check(call_.record);
  bool finished = false;
  try {
    std::list<BackendWait> also_blocked;
    for (const Call& other : other_calls_) {
      also_blocked.emplace_back(session, other.record, has_timeout);
    }
    finished = work_->wait(timeout);
  } catch (...) {
    blocked.reset();
    const auto stage = has_timeout ? guard::Stage::timed_wait : guard::Stage::wait;
    std::rethrow_exception(session.explain(call_.record, stage));
  }
  blocked.reset();
  if (finished) complete();
  // The backend's wait() does this for its own Work, but PyTorch has registered this one.
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
  }
  session.check(call_.record);
  return finished;
}

void GuardedWork::synchronize() {
  work_->synchronize();
  if (!call_.device.is_cpu()) complete();
}

void GuardedWork::blockCurrentStream() {
  work_->blockCurrentStream();
  if (!call_.device.is_cpu()) complete();
}

c10::intrusive_ptr<Future> GuardedWork::getFuture() {
  c10::intrusive_ptr<Future> inner = work_->getFuture();
  for (const Call& other : other_calls_) other.complete_unseen();
  if (!call_.device.is_cpu()) {  // Such a future is complete at once, and holds up a stream.
    call_.complete_unseen();
    return inner;
  }
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  const auto future = future_ = inner->createInstance(inner->elementType());
  lock.unlock();
  inner->addCallback([call = call_, future](Future& from) { forward_result(call, from, *future); });
  if (is_in_backward()) mark_wait_after_backward(call_, future);
  return future;
}

}  // namespace plait::adapter
