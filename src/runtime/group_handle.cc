// Takes a user's call to its group. A blocking collective first tries to run on the caller's
// thread. Every other call is submitted to the loop, whose lock guards the GroupCore. The handle's
// own counters are atomic.

#include "runtime/group_handle.h"

#include <algorithm>
#include <utility>

#include "base/blocking_wait.h"
#include "base/text.h"
#include "group/call_site.h"

namespace plait {
namespace {

constexpr size_t kMaxRefusalBytes = 2048;
// How many asynchronous collectives a program may queue before await_room() holds it back.
constexpr size_t kCollectivesAhead = 1024;
// An asynchronous collective up to this size starts on its caller's thread, and is left for
// Work::wait() to finish. A larger one takes much longer than waking the loop's thread.
constexpr size_t kSmallCallBytes = 1 << 20;

}  // namespace

void check_name_length(std::string_view what, std::string_view name) {
  if (name.size() <= kMaxNameBytes) return;
  throw ArgumentError(
      str_format("{} has {} bytes, but may have at most {}", what, name.size(), kMaxNameBytes));
}

void check_group_options(const GroupOptions& options) {
  if (options.timeout) require_timeout(*options.timeout);
  check_name_length("name", options.name);
}

bool check_members(const Group& group, std::string_view argument, const std::vector<Rank>& ranks) {
  std::vector<bool> listed(group.size());
  for (const Rank rank : ranks) {
    if (rank < 0 || rank >= group.size()) {
      throw ArgumentError(str_format("{} holds rank {}, but the group has ranks 0 to {}", argument,
                                     rank, group.size() - 1));
    }
    if (listed[rank]) throw ArgumentError(str_format("{} holds rank {} twice", argument, rank));
    listed[rank] = true;
  }
  return listed[group.rank()];
}

Group GroupHandle::form(const std::shared_ptr<ContextCore>& context, GroupRequest request,
                        Seconds timeout, const Channel* parent) {
  Runtime& runtime = context->runtime();
  return wrap(context, runtime.form([&] {
    if (parent != nullptr && parent->has_left()) parent->failure()->raise();
    return runtime.stack().form(std::move(request), timeout, context->services());
  }));
}

GroupHandle::GroupHandle(std::shared_ptr<ContextCore> context, std::shared_ptr<GroupCore> core)
    : context_(std::move(context)),
      runtime_(context_, &context_->runtime()),
      core_(std::move(core)),
      scheduler_(detail::Scheduler::of(core_->services().engine)) {
  context_->add(core_);
}

void GroupHandle::redirect(const Group& from, const Group& to) {
  GroupHandle& first = original(from);
  const std::shared_ptr<GroupHandle> old = first.current();
  to.set_timeout(old->core().timeout());
  to.handle_->is_world_ = first.is_world_;
  {
    const ScopedLock lock(first.target_mutex_);
    first.target_ = to.handle_;
  }
  first.is_redirected_.store(true, std::memory_order_release);
  old->close(/*with_context=*/false);
}

std::optional<Group> GroupHandle::exchange_workers(std::optional<Group> workers) {
  const Loop::Lock access(own_loop());
  return std::exchange(workers_, std::move(workers));
}

std::optional<Group> GroupHandle::grown_world() {
  const Loop::Lock access(own_loop());
  return grown_world_;
}

// The world that it replaces closes outside the lock.
void GroupHandle::set_grown_world(std::optional<Group> world) {
  if (runtime_->in_forked_child()) return;
  const Loop::Lock access(runtime_->loop());
  grown_world_.swap(world);
}

Seconds GroupHandle::timeout_or_default(std::optional<Seconds> timeout) const {
  if (timeout) require_timeout(*timeout);
  return timeout.value_or(core_->timeout());
}

WaitReport GroupHandle::require_open_contexts(WaitReport report) const {
  context_->require_open();
  for (const ProcessId rank : channel().closed_contexts()) {
    if (std::ranges::find(report.missing, rank) == report.missing.end()) continue;
    const auto who = channel().messenger().roster().describe(rank, {Departure::Kind::left_job});
    throw PeerError(str_format("{}: {}", report.subject, who), {rank});
  }
  return report;
}

void GroupHandle::check(const CallOptions& options) {
  if (!options.refusal.empty()) throw ArgumentError(std::string(options.refusal));
  if (options.timeout) require_timeout(*options.timeout);
  check_name_length("key", options.key);
}

Call GroupHandle::refused(Operation operation, const std::exception& error) {
  Call call(operation);
  call.refusal = shorten(Failure::from(error).text, kMaxRefusalBytes);
  return call;
}

// `submit(timeout, call_site)` hands `call` to the GroupCore, and may move from `call`. A refused
// call (one with invalid arguments) is submitted too, and then throws here.
template <typename Submit>
Work GroupHandle::submit_to_loop(const Call& call, const CallOptions& options, Submit submit) {
  const PendingOperations& pending = runtime_->loop().pending();
  if (!call.refusal.empty()) {
    // The peers fail when they get to this call. This rank need not wait for that.
    const std::string text = str_format("{}: {}", name(call.operation), call.refusal);
    submit(std::nullopt, pending.find_call_site());
    throw ArgumentError(text);
  }
  if (options.async_op) {
    return {shared_from_this(), submit(options.timeout, pending.find_call_site())};
  }
  Loop::Waiter waiter(runtime_->loop());
  std::shared_ptr<Completion> completion = submit(options.timeout, /*call_site=*/std::nullopt);
  await_call(*this, waiter, *completion, /*owes_call_site=*/true);
  return {shared_from_this(), std::move(completion)};
}

// Ranks pair their calls up by order. A callback may start while an earlier one is still blocked
// (CallbackOptions::overtaken_after). The later callback's calls then wait for the earlier callback
// to return, which gives the same order as on the ranks where nothing was overtaken.
void GroupHandle::await_earlier_callbacks() const {
  BlockingWait wait(runtime_->loop(), core_->timeout());
  const std::optional<Failure> failure = scheduler_.await_overtaken(wait);
  if (!failure) return;
  runtime_->loop().locked([&] { core_->channel().fail(*failure); });
  failure->raise();
}

// Makes the call site a part of the collective's agreement check, if the settings ask for that.
void GroupHandle::compare_call_site(Call& call) const {
  if (!runtime_->checks_call_sites()) return;
  call.site_balance =
      site_balance(runtime_->loop().pending().find_call_site(), channel().self(), channel().size());
}

// A collective without a key.
Work GroupHandle::ordered(Call& call, const CallOptions& options) {
  issued_.fetch_add(1, std::memory_order_relaxed);
  compare_call_site(call);
  if (!options.async_op && call.refusal.empty() &&
      core_->submitter().try_call(call, options.timeout)) {
    return {};
  }
  if (options.async_op && core_->calls().ordered.queued() >= kCollectivesAhead) await_room();
  // Inside an instruction or a callback, the thread that waits for the result is another one.
  if (options.async_op && call.refusal.empty() && call.size_bytes() <= kSmallCallBytes &&
      !detail::Scheduler::Scope::inside_any()) {
    return {shared_from_this(), core_->submitter().submit_small(std::move(call), options.timeout)};
  }
  return submit_to_loop(call, options, [&](CallSubmitter::Timeout timeout, CallSite site) {
    return core_->submitter().submit(std::move(call), timeout, std::move(site));
  });
}

// A program that issues calls faster than they run is held back, which bounds its memory. But the
// peers may be waiting for something that the program does next, so once the calls stall the
// program may go on, up to kMaxPendingCalls.
void GroupHandle::await_room() {
  if (detail::Scheduler::Scope::inside_any()) return;  // The calls may be waiting for this thread.
  Loop& loop = runtime_->loop();
  const auto& calls = core_->calls().ordered;
  const auto has_room = [&] { return calls.queued() <= kCollectivesAhead / 2; };
  try {
    while (stalled_at_.exchange(calls.begun()) != calls.begun()) {
      if (Loop::Waiter(loop).wait(has_room, loop.now() + kTick)) return;
      loop.pending().check_interrupt();
    }
    const auto is_below_limit = [&] { return calls.queued() < kMaxPendingCalls; };
    // No deadline: the call at the head of the queue gets one as it starts, and fails all the rest.
    std::ignore = BlockingWait(loop).until(is_below_limit, [&] {
      return WaitReport{
          .subject = "a collective",
          .group = channel().name(),
          .detail = str_format(" for one of its {} pending collectives", kMaxPendingCalls),
          .local = true};
    });
  } catch (...) {
    core_->give_up();
    throw;
  }
}

Work GroupHandle::keyed(KeyedRequest request, const CallOptions& options) {
  compare_call_site(request.call);
  return submit_to_loop(request.call, options, [&](CallSubmitter::Timeout timeout, CallSite site) {
    return core_->submitter().submit_keyed(std::move(request), timeout, !options.async_op,
                                           std::move(site));
  });
}

Work GroupHandle::transfer(Call call, Rank peer, int64_t tag, const CallOptions& options) {
  const bool has_peer = (peer >= 0 && peer < channel().size()) ||
                        (peer == kAnySource && call.operation == Operation::recv);
  const auto waiting = options.async_op || !call.refusal.empty() ? CallSubmitter::Waiting::later
                                                                 : CallSubmitter::Waiting::at_once;
  return submit_to_loop(call, options, [&](CallSubmitter::Timeout timeout, CallSite site) {
    if (!has_peer) return std::shared_ptr<Completion>();
    return core_->submitter().submit_transfer(std::move(call), peer, tag, timeout, waiting,
                                              std::move(site));
  });
}

}  // namespace plait
