// The fast path of a blocking collective. The calling thread has reserved the engine stream on
// which such calls run in turn, and so has the workspace (the memory shared with this host's
// members) to itself. On one host it polls the algorithm itself, without a lock. If that stalls, or
// the group spans hosts, it hands the call to the loop under the event loop's lock, and waits.

#include "group/blocking_call.h"

#include <algorithm>
#include <utility>

#include "group/call_site.h"

namespace plait {
namespace {

// A call that has made no progress for this long goes to the loop.
constexpr Duration kMaxIdleOnCaller = kTick / 2;

}  // namespace

BlockingCall::~BlockingCall() {
  if (!stream_left_ || !stream_left_->exchange(true)) ordered_.stream().leave();
}

std::optional<Failure> BlockingCall::run() {
  if (group_.failed()) return group_.channel().failure();
  try {
    if (!group_.workspaces().span_hosts()) return run_on_this_thread();
    Loop::Waiter waiter(loop_);
    start_on_loop();
    give_call_site_when_needed(loop_, waiter, *request_->completion);
    return await_loop(waiter);
  } catch (...) {
    if (!request_ || !has_ended()) group_.give_up();
    throw;
  }
}

std::optional<Failure> BlockingCall::run_on_this_thread() {
  loop_.hand_over_now();  // A peer may come only after another group's call has ended.
  CollectiveContext& context = group_.workspaces().ordered();
  CollectiveRoutine routine = ordered_.begin(context, call_, /*on_caller=*/true);
  Spinner spinner(loop_.spin_policy());
  Time since = kNever;  // The first sleep, from which the timeout counts.
  while (!routine.done()) {
    // Read this before polling: a member that left or died after doing its part has not broken this
    // call.
    const bool has_error = group_.has_error(std::memory_order_acquire);
    if (routine.poll()) {
      spinner.reset();
    } else if (has_error) {
      return fail_with_group(context);
    } else if (!spinner.pause()) {
      const Time now = loop_.now();
      since = std::min(since, now);
      const Time deadline = deadline_after(since, timeout_.value_or(group_.timeout()));
      if (sleep(routine, std::min(now + kMaxIdleOnCaller, deadline))) {
        spinner.reset();
      } else if (Loop::Waiter waiter(loop_); hand_over(routine, since)) {
        return await_loop(waiter);
      }
    }
  }
  return routine.result();
}

// For a call on this thread that cannot go on, since the group has failed or lost a member.
std::optional<Failure> BlockingCall::fail_with_group(const CollectiveContext& context) {
  const std::string call_site = loop_.pending().find_call_site();
  return loop_.locked([&] {
    Channel& channel = group_.channel();
    if (!channel.failure()) {
      const StalledCall stalled = ordered_.stall(context, call_, call_site);
      channel.fail(stalled.peer_lost_failure(channel, channel.gone()));
    }
    return channel.failure();
  });
}

// Sleeps until the routine can make progress, and returns whether it has made any. Gives up at
// `until`, or if the group has failed or lost a member.
bool BlockingCall::sleep(CollectiveRoutine& routine, Time until) {
  while (true) {
    const uint32_t epoch = loop_.wakeup().listen(kWorkspaceTopic);
    if (routine.poll()) return true;
    if (group_.has_error() || loop_.now() >= until) return false;
    loop_.wakeup().sleep(epoch, until);
    if (routine.poll()) return true;
  }
}

// Gives the running call to the loop. Returns false, having done nothing, if the group has failed
// or lost a member.
bool BlockingCall::hand_over(CollectiveRoutine& routine, Time since) {
  // The routine refers to `call_`, so `call_` must not move, and the request gets an empty Call.
  auto request = std::make_shared<Request>(Call(call_.operation));
  request->completion->call_site = loop_.pending().find_call_site();
  return loop_.locked([&] {
    if (group_.has_error() || !group_.submitter().accept(*request, /*timeout=*/std::nullopt))
      return false;
    request->completion->operation.set_kind(PendingOperation::Kind::blocking);
    request->completion->operation.start(since, timeout_.value_or(group_.timeout()));
    request_ = request;
    ordered_.adopt(std::move(request), call_, std::move(routine));
    return true;
  });
}

void BlockingCall::start_on_loop() {
  request_ = std::make_shared<Request>(std::move(call_));
  request_->completion->call_site.reset();
  loop_.locked([&] {
    if (!group_.submitter().accept(*request_, timeout_)) return;
    request_->completion->operation.set_kind(PendingOperation::Kind::blocking);
    ordered_.start_for_caller(request_, group_.timeout());
    group_.poll();
  });
}

std::optional<Failure> BlockingCall::await_loop(Loop::Waiter& waiter) {
  const auto on_tick = [this] {
    if (!stream_left_) prepare_for_interrupts();
    loop_.pending().check_interrupt();
  };
  waiter.wait([this] { return has_ended(); }, kNever, on_tick);
  return request_->completion->failure;
}

// Checking for interrupts may run a signal handler, which may wait on this group. So the loop must
// be able to end the call, and leave the stream, without this thread.
void BlockingCall::prepare_for_interrupts() {
  stream_left_ = std::make_shared<std::atomic<bool>>(false);
  const Loop::Lock lock(loop_);
  if (has_ended()) return;
  ordered_.after_current([stream = ordered_.stream(), left = stream_left_] {
    if (!left->exchange(true)) stream.leave();
  });
}

}  // namespace plait
