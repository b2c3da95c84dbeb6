#include "runtime/group_handle.h"

#include "base/text.h"
#include "runtime/share.h"

namespace plait {
namespace {

constexpr size_t kMaxRefusalBytes = 2048;

bool has_ended(const Completion& completion) {
  return completion.done.load(std::memory_order_acquire);
}

void raise_if_failed(const Completion& completion) {
  if (!completion.failure) return;
  completion.reported = true;
  completion.failure->raise();
}

}  // namespace

Group GroupHandle::wrap(std::shared_ptr<Runtime> runtime, std::shared_ptr<GroupCore> core) {
  return Group(std::make_shared<GroupHandle>(std::move(runtime), std::move(core)));
}

GroupHandle::GroupHandle(std::shared_ptr<Runtime> runtime, std::shared_ptr<GroupCore> core)
    : runtime_(std::move(runtime)), core_(std::move(core)) {
  Share::of(runtime_).add(core_);
}

// In a forked child the runtime keeps the core, and is itself never destroyed.
GroupHandle::~GroupHandle() { runtime_->close(*core_); }

void GroupHandle::check(const CallOptions& options) {
  if (!options.refusal.empty()) throw ArgumentError(std::string(options.refusal));
  if (options.timeout) require_timeout(*options.timeout);
  if (options.key.size() > kMaxNameBytes) {
    throw ArgumentError(
        concat("key has ", options.key.size(), " bytes, but may have at most ", kMaxNameBytes));
  }
}

Call GroupHandle::refused(Operation operation, const std::exception& error) {
  Call call(operation);
  call.refusal = shorten(Failure::from(error).text, kMaxRefusalBytes);
  return call;
}

// `submit(timeout)` hands the call to the core, and may move from it.
template <typename Submit>
Work GroupHandle::on_loop(const Call& call, const CallOptions& options, Submit submit) {
  if (!call.refusal.empty()) {
    // The peers fail when they get to this call. This rank need not wait for that.
    const std::string text = concat(name(call.operation), ": ", call.refusal);
    submit(std::nullopt);
    throw ArgumentError(text);
  }
  if (options.async_op) return {shared_from_this(), submit(options.timeout)};
  Loop::Waiter waiter(runtime_->loop());
  std::shared_ptr<Completion> completion = submit(options.timeout);
  await(waiter, *completion);
  return {shared_from_this(), std::move(completion)};
}

Work GroupHandle::ordered(Call& call, const CallOptions& options) {
  issued_.fetch_add(1, std::memory_order_relaxed);
  if (!options.async_op && call.refusal.empty() &&
      core_->try_call(call, options.timeout, runtime_->hooks())) {
    return {};
  }
  return on_loop(call, options, [&](GroupCore::Timeout timeout) {
    return core_->submit(std::move(call), timeout, !options.async_op);
  });
}

Work GroupHandle::keyed(KeyedRequest request, const CallOptions& options) {
  return on_loop(request.call, options, [&](GroupCore::Timeout timeout) {
    return core_->submit_keyed(std::move(request), timeout, !options.async_op);
  });
}

Work GroupHandle::transfer(Call call, Rank peer, int64_t tag, const CallOptions& options) {
  const bool has_peer = (peer >= 0 && peer < channel().size()) ||
                        (peer == kAnySource && call.operation == Operation::recv);
  const auto waiting = options.async_op || !call.refusal.empty() ? GroupCore::Waiting::later
                                                                 : GroupCore::Waiting::at_once;
  return on_loop(call, options, [&](GroupCore::Timeout timeout) {
    return has_peer ? core_->submit_transfer(std::move(call), peer, tag, timeout, waiting)
                    : nullptr;
  });
}

void GroupHandle::await(Loop::Waiter& waiter, const Completion& completion) const {
  try {
    waiter.wait([&] { return has_ended(completion); }, kNever, runtime_->hooks().check_interrupt);
  } catch (...) {
    cancel(completion, "interrupted");
    completion.reported = true;
    throw;
  }
  raise_if_failed(completion);
}

void GroupHandle::wait(Completion& completion, std::optional<Seconds> timeout) const {
  if (timeout) require_timeout(*timeout);
  if (has_ended(completion)) return raise_if_failed(completion);
  runtime_->require_own_process();
  Loop& loop = runtime_->loop();
  Loop::Waiter waiter(loop);
  {
    const Loop::Access access(loop);
    if (timeout) {
      completion.patience.limit(loop.now(), *timeout);
    } else if (completion.open_ended) {
      completion.start_waiting(loop.now(), core_->timeout());
    }
  }
  await(waiter, completion);
}

bool GroupHandle::wait_for(const Completion& completion, Seconds duration) const {
  if (has_ended(completion)) return true;
  runtime_->require_own_process();
  require_timeout(duration);
  Loop& loop = runtime_->loop();
  return Loop::Waiter(loop).wait([&] { return has_ended(completion); },
                                 deadline_after(loop.now(), duration),
                                 runtime_->hooks().check_interrupt);
}

void GroupHandle::then(Completion& completion,
                       std::function<void(std::exception_ptr)> callback) const {
  if (!has_ended(completion)) {
    runtime_->require_own_process();
    const Loop::Access access(runtime_->loop());
    if (!has_ended(completion)) {
      if (completion.open_ended) completion.start_waiting(runtime_->loop().now(), core_->timeout());
      return completion.callbacks.push_back(std::move(callback));
    }
  }
  callback(completion.error());
}

void GroupHandle::cancel(const Completion& completion, std::string_view how) const {
  if (has_ended(completion)) return;
  runtime_->require_own_process();
  const Loop::Access access(runtime_->loop());
  if (has_ended(completion)) return;
  core_->channel().fail(
      {Failure::Kind::cancelled, concat("a call on ", channel().title(), " was ", how)});
}

}  // namespace plait
