#include "runtime/group_handle.h"

#include "base/blocking_wait.h"
#include "base/text.h"
#include "engine/scheduler.h"
#include "runtime/share.h"

namespace plait {
namespace {

constexpr size_t kMaxRefusalBytes = 2048;
// How far a program may be ahead of its collectives while they make progress.
constexpr size_t kCollectivesAhead = 1024;

bool has_ended(const Completion& completion) {
  return completion.done.load(std::memory_order_acquire);
}

void raise_if_failed(const Completion& completion) {
  if (!completion.failure) return;
  completion.reported = true;
  completion.failure->raise();
}

// While it lives, the registry of pending operations shows that a thread is blocked on a call.
class BlockedOn {
 public:
  BlockedOn(Loop& loop, Completion& completion) : loop_(loop), completion_(completion) {
    const Loop::Access access(loop_);
    if (has_ended(completion_)) return;
    completion_.operation.set_kind(PendingOperation::Kind::blocking);
    completion_.operation.start(loop_.now());
  }
  BlockedOn(const BlockedOn&) = delete;
  BlockedOn& operator=(const BlockedOn&) = delete;
  ~BlockedOn() {
    if (has_ended(completion_)) return;
    const Loop::Access access(loop_);
    if (has_ended(completion_)) return;
    completion_.operation.set_kind(PendingOperation::Kind::background);
    // A send or a receive that nobody has waited for in earnest may stay open for ever.
    if (completion_.open_ended && completion_.operation.deadline() == kNever) {
      completion_.operation.end();
    }
  }

 private:
  Loop& loop_;
  Completion& completion_;
};

}  // namespace

Group GroupHandle::wrap(std::shared_ptr<Runtime> runtime, std::shared_ptr<GroupCore> core) {
  return Group(std::make_shared<GroupHandle>(std::move(runtime), std::move(core)));
}

GroupHandle::GroupHandle(std::shared_ptr<Runtime> runtime, std::shared_ptr<GroupCore> core)
    : runtime_(std::move(runtime)),
      core_(std::move(core)),
      scheduler_(detail::Scheduler::of(core_->services().engine)) {
  Share::of(runtime_).add(core_);
}

// In a forked child the runtime keeps the core, and is itself never destroyed.
GroupHandle::~GroupHandle() { runtime_->close(*core_, is_world_); }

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

// Calls pair up by their order. So a callback that has overtaken others makes its calls after
// theirs, as it does on the ranks where nothing was overtaken.
void GroupHandle::await_earlier_callbacks() const {
  BlockingWait wait(runtime_->loop(), core_->timeout());
  const std::optional<Failure> failure = scheduler_.await_overtaken(wait);
  if (!failure) return;
  runtime_->loop().locked([&] { core_->channel().fail(*failure); });
  failure->raise();
}

Work GroupHandle::ordered(Call& call, const CallOptions& options) {
  issued_.fetch_add(1, std::memory_order_relaxed);
  if (!options.async_op && call.refusal.empty() &&
      core_->try_call(call, options.timeout, runtime_->hooks())) {
    return {};
  }
  if (options.async_op && core_->queued_collectives() >= kCollectivesAhead) await_room();
  return on_loop(call, options, [&](GroupCore::Timeout timeout) {
    return core_->submit(std::move(call), timeout);
  });
}

// A program that issues calls faster than they run is held back, which bounds its memory. But the
// peers may be waiting for something that it does next, so once the calls stall it may go on.
void GroupHandle::await_room() {
  if (detail::Scheduler::Scope::inside_any()) return;  // The calls may be waiting for this thread.
  Loop& loop = runtime_->loop();
  const auto has_room = [&] { return core_->queued_collectives() <= kCollectivesAhead / 2; };
  try {
    while (stalled_at_.exchange(core_->collectives_begun()) != core_->collectives_begun()) {
      if (Loop::Waiter(loop).wait(has_room, loop.now() + kTick)) return;
      loop.pending().check_interrupt();
    }
    const auto is_below_limit = [&] { return core_->queued_collectives() < kMaxPendingCalls; };
    // No deadline: the call at the head of the queue gets one as it starts, and fails all the rest.
    std::ignore = BlockingWait(loop).until(is_below_limit, [&] {
      return WaitReport{
          .subject = "a collective",
          .group = channel().name(),
          .detail = concat(" for one of its ", kMaxPendingCalls, " pending collectives"),
          .local = true};
    });
  } catch (...) {
    core_->give_up();
    throw;
  }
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

// Says whether the call ended before `deadline`. Throws an interrupt.
bool GroupHandle::block_on(Loop::Waiter& waiter, Completion& completion, Time deadline) const {
  Loop& loop = runtime_->loop();
  std::optional<BlockedOn> blocked;  // From the first tick, so that a short wait takes no lock.
  const auto on_tick = [&] {
    if (!blocked) blocked.emplace(loop, completion);
    loop.pending().check_interrupt();
  };
  return waiter.wait([&] { return has_ended(completion); }, deadline, std::ref(on_tick));
}

void GroupHandle::await(Loop::Waiter& waiter, Completion& completion) const {
  try {
    block_on(waiter, completion, kNever);
  } catch (...) {
    if (!has_ended(completion)) core_->give_up();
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
    const bool is_pending = !has_ended(completion);
    if (is_pending && timeout) {
      completion.operation.start(loop.now(), *timeout);
    } else if (is_pending && completion.open_ended) {
      completion.start_waiting(loop.now(), core_->timeout());
    }
  }
  await(waiter, completion);
}

bool GroupHandle::wait_for(Completion& completion, Seconds duration) const {
  if (has_ended(completion)) return true;
  runtime_->require_own_process();
  require_timeout(duration);
  Loop& loop = runtime_->loop();
  Loop::Waiter waiter(loop);
  return block_on(waiter, completion, deadline_after(loop.now(), duration));
}

std::vector<Rank> GroupHandle::awaited_ranks(const Completion& completion) const {
  runtime_->require_own_process();
  const Loop::Access access(runtime_->loop());
  return has_ended(completion) ? std::vector<Rank>() : completion.operation.report().missing;
}

void GroupHandle::then(Completion& completion, std::function<void(std::exception_ptr)> callback,
                       const CallbackOptions& options) const {
  if (!has_ended(completion)) {
    runtime_->require_own_process();
    const Loop::Access access(runtime_->loop());
    if (!has_ended(completion)) {
      const Time never_or_after =
          deadline_after(Time(), options.overtaken_after.value_or(Seconds::max()));
      core_->services().then(completion, {std::move(callback), never_or_after.time_since_epoch()});
      if (options.is_awaited) completion.operation.set_awaited_elsewhere();
      if (completion.open_ended && options.starts_timeout) {
        completion.start_waiting(runtime_->loop().now(), core_->timeout());
      }
      return;
    }
  }
  callback(completion.error());
}

void GroupHandle::cancel(const Completion& completion) const {
  if (has_ended(completion)) return;
  runtime_->require_own_process();
  runtime_->loop().locked_noexcept([&] {
    if (has_ended(completion)) return;
    core_->channel().fail(
        {Failure::Kind::cancelled, "a call on " + channel().title() + " was cancelled"});
  });
}

}  // namespace plait
