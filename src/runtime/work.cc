// The public Work, a handle to one call of a group, and how a thread blocks until a call has ended.
// The call's state is its Completion, which the event loop's lock guards until its atomic `done` is
// set. After that its outcome never changes. A Work without a Completion has succeeded.

#include "plait/work.h"

#include "group/call_site.h"
#include "runtime/group_handle.h"

namespace plait {
namespace {

bool has_ended(const Completion& completion) {
  return completion.done.load(std::memory_order_acquire);
}

bool has_ended(const std::shared_ptr<Completion>& completion) {
  return !completion || has_ended(*completion);
}

void raise_if_failed(const Completion& completion) {
  if (!completion.failure) return;
  completion.reported = true;
  completion.failure->raise();
}

// While it lives, the registry of pending operations (behind warnings and `plait status`) shows
// that a thread is blocked on a call.
class BlockedOn {
 public:
  BlockedOn(Loop& loop, Completion& completion) : loop_(loop), completion_(completion) {
    const Loop::Lock access(loop_);
    if (has_ended(completion_)) return;
    completion_.operation.set_kind(PendingOperation::Kind::blocking);
    completion_.operation.start(loop_.now());
  }
  BlockedOn(const BlockedOn&) = delete;
  BlockedOn& operator=(const BlockedOn&) = delete;
  ~BlockedOn() {
    if (has_ended(completion_)) return;
    const Loop::Lock access(loop_);
    if (has_ended(completion_)) return;
    completion_.operation.set_kind(PendingOperation::Kind::background);
    // wait_for() starts no timeout. A send or receive that still has none may stay open for ever,
    // so it leaves the registry, which would warn of it.
    if (completion_.open_ended && completion_.operation.deadline() == kNever) {
      completion_.operation.end();
    }
  }

 private:
  Loop& loop_;
  Completion& completion_;
};

// Says whether the call ended before `deadline`. Throws what the check for Ctrl-C throws.
bool block_on(Loop& loop, Loop::Waiter& waiter, Completion& completion, Time deadline) {
  std::optional<BlockedOn> blocked;  // Made at the first tick, so that a short wait takes no lock.
  const auto on_tick = [&] {
    if (!blocked) blocked.emplace(loop, completion);
    loop.pending().check_interrupt();
  };
  return waiter.wait([&] { return has_ended(completion); }, deadline, std::ref(on_tick));
}

}  // namespace

void await_call(const GroupHandle& group, Loop::Waiter& waiter, Completion& completion,
                bool owes_call_site) {
  try {
    if (owes_call_site) give_call_site_when_needed(group.runtime()->loop(), waiter, completion);
    block_on(group.runtime()->loop(), waiter, completion, kNever);
  } catch (...) {
    if (!has_ended(completion)) group.core().give_up();
    completion.reported = true;
    throw;
  }
  raise_if_failed(completion);
}

Work::Work(std::shared_ptr<GroupHandle> group, std::shared_ptr<Completion> completion)
    : group_(std::move(group)), completion_(std::move(completion)) {}

bool Work::is_completed() const {
  if (has_ended(completion_)) return true;
  // A caller that polls does not turn the loop.
  if (!group_->runtime()->in_forked_child()) group_->runtime()->loop().hand_over_now();
  return false;
}

// An asynchronous send or receive has no timeout until somebody waits for it, here or in then().
void Work::wait(std::optional<Seconds> timeout) const {
  if (!completion_) return;
  if (timeout) require_timeout(*timeout);
  if (has_ended(completion_)) return raise_if_failed(*completion_);
  Loop& loop = group_->own_loop();
  Loop::Waiter waiter(loop);
  if (timeout || completion_->open_ended) {
    if (const Loop::Lock access(loop); !has_ended(completion_)) {
      if (timeout) {
        completion_->operation.start(loop.now(), *timeout);
      } else {
        completion_->start_waiting(loop.now(), group_->core().timeout());
      }
    }
  }
  await_call(*group_, waiter, *completion_);
}

bool Work::wait_for(Seconds duration) const {
  if (has_ended(completion_)) return true;
  Loop& loop = group_->own_loop();
  require_timeout(duration);
  Loop::Waiter waiter(loop);
  return block_on(loop, waiter, *completion_, deadline_after(loop.now(), duration));
}

std::vector<Rank> Work::awaited_ranks() const {
  if (!completion_) return {};
  const Loop::Lock access(group_->own_loop());
  return has_ended(completion_) ? std::vector<Rank>() : completion_->operation.report().missing;
}

std::exception_ptr Work::error() const {
  if (!completion_ || !has_ended(completion_) || !completion_->failure) return nullptr;
  completion_->reported = true;
  return completion_->error();
}

void Work::cancel() const {
  if (has_ended(completion_)) return;
  group_->own_loop().locked_noexcept([&] {
    if (has_ended(completion_)) return;
    Channel& channel = group_->core().channel();
    channel.fail({Failure::Kind::cancelled, "a call on " + channel.title() + " was cancelled"});
  });
}

void Work::then(std::function<void(std::exception_ptr)> callback) const {
  then(std::move(callback), {});
}

void Work::then(std::function<void(std::exception_ptr)> callback,
                const CallbackOptions& options) const {
  if (options.overtaken_after) require_timeout(*options.overtaken_after);
  if (!has_ended(completion_)) {
    Loop& loop = group_->own_loop();
    if (const Loop::Lock access(loop); !has_ended(completion_)) {
      // deadline_after() converts to a Duration without overflow.
      const Time after = deadline_after(Time(), options.overtaken_after.value_or(Seconds::max()));
      group_->core().services().then(*completion_, {std::move(callback), after.time_since_epoch()});
      if (options.is_awaited) completion_->operation.set_awaited_elsewhere();
      if (completion_->open_ended && options.starts_timeout) {
        completion_->start_waiting(loop.now(), group_->core().timeout());
      }
      return;
    }
  }
  callback(completion_ ? completion_->error() : nullptr);
}

std::optional<Rank> Work::source() const {
  if (!completion_ || !has_ended(completion_) || completion_->failure) return std::nullopt;
  return completion_->source;
}

std::optional<Array> Work::result() const {
  if (!completion_ || !has_ended(completion_) || completion_->failure) return std::nullopt;
  return completion_->result;
}

}  // namespace plait
