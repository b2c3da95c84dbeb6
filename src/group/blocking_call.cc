#include "collective/blocking_call.h"

#include <algorithm>
#include <utility>

namespace plait {
namespace {

// A call that has not moved for this long goes to the loop.
constexpr Duration kLongestStall = kTick / 2;

}  // namespace

BlockingCall::~BlockingCall() {
  if (!stream_left_ || !stream_left_->exchange(true)) group_.ordered_.stream().leave();
}

std::optional<Failure> BlockingCall::run() {
  if (group_.failed_.load(std::memory_order_acquire)) return group_.channel_.failure();
  Loop& loop = group_.services_.loop();
  try {
    if (!group_.benches_.span_hosts()) return run_on_this_thread();
    Loop::Waiter waiter(loop);
    start_on_loop();
    return await_loop(waiter);
  } catch (...) {
    if (!request_ || !has_ended()) group_.give_up();
    throw;
  }
}

std::optional<Failure> BlockingCall::run_on_this_thread() {
  Loop& loop = group_.services_.loop();
  Workbench& bench = group_.benches_.ordered();
  Run routine = group_.ordered_.begin(bench, call_, &hooks_.call_site);
  Spinner spinner(loop.spin_policy());
  Time since = kNever;  // The first sleep, from which the timeout counts.
  while (!routine.done()) {
    // Read first: a member that went after its last step has not deserted this call.
    const bool troubled = group_.troubled_.load(std::memory_order_acquire);
    if (routine.poll()) {
      spinner.reset();
    } else if (troubled) {
      return loop.locked([&] {
        Channel& channel = group_.channel_;
        if (!channel.failure()) {
          channel.fail(group_.ordered_.stall(bench, call_).deserted(channel, channel.gone()));
        }
        return channel.failure();
      });
    } else if (!spinner.pause()) {
      const Time now = loop.now();
      since = std::min(since, now);
      const Time deadline = deadline_after(since, timeout_.value_or(group_.timeout()));
      if (sleep(routine, std::min(now + kLongestStall, deadline))) {
        spinner.reset();
      } else if (Loop::Waiter waiter(loop); hand_over(routine, since)) {
        return await_loop(waiter);
      }
    }
  }
  return routine.result();
}

// Returns whether the routine has moved. Gives up at `until`, or if the group is in trouble.
bool BlockingCall::sleep(Run& routine, Time until) {
  Loop& loop = group_.services_.loop();
  while (true) {
    const uint32_t ticket = loop.bell().listen(kBoardTopic);
    if (routine.poll()) return true;
    if (group_.troubled_.load() || loop.now() >= until) return false;
    loop.bell().sleep(ticket, until);
    if (routine.poll()) return true;
  }
}

// Returns false, having done nothing, if the group is in trouble.
bool BlockingCall::hand_over(Run& routine, Time since) {
  // The routine refers to `call_`, which therefore stays where it is.
  auto request = std::make_shared<Request>(Call(call_.operation));
  return group_.services_.loop().locked([&] {
    if (group_.troubled_.load() || !group_.accept(*request, std::nullopt)) return false;
    request->completion->operation.set_kind(PendingOperation::Kind::blocking);
    request->completion->operation.start(since, timeout_.value_or(group_.timeout()));
    request_ = request;
    group_.ordered_.adopt(std::move(request), call_, std::move(routine));
    return true;
  });
}

void BlockingCall::start_on_loop() {
  request_ = std::make_shared<Request>(std::move(call_));
  group_.services_.loop().locked([&] {
    if (!group_.accept(*request_, timeout_)) return;
    request_->completion->operation.set_kind(PendingOperation::Kind::blocking);
    group_.ordered_.start_for_caller(request_, group_.timeout());
    group_.poll();
  });
}

std::optional<Failure> BlockingCall::await_loop(Loop::Waiter& waiter) {
  const auto on_tick = [this] {
    if (!stream_left_) prepare_for_interrupts();
    group_.services_.loop().pending().check_interrupt();
  };
  while (true) {
    waiter.wait([this] { return has_ended() || group_.ordered_.wants_call_site(); }, kNever,
                on_tick);
    if (has_ended()) return request_->completion->failure;
    give_call_site();
  }
}

// A signal handler may wait on this group, so the loop must be able to leave the stream by itself.
void BlockingCall::prepare_for_interrupts() {
  give_call_site();
  stream_left_ = std::make_shared<std::atomic<bool>>(false);
  const Loop::Access access(group_.services_.loop());
  if (has_ended()) return;
  group_.ordered_.after_current([stream = group_.ordered_.stream(), left = stream_left_] {
    if (!left->exchange(true)) stream.leave();
  });
}

void BlockingCall::give_call_site() {
  std::string site = hooks_.call_site ? hooks_.call_site() : std::string();
  const Loop::Access access(group_.services_.loop());
  if (!has_ended()) group_.ordered_.give_call_site(std::move(site));
}

}  // namespace plait
