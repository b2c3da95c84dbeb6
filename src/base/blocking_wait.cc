// Waits with a timeout. A long wait is registered as a pending operation, and its report is
// refreshed about every 100 ms. All of this runs on the waiting thread. The event loop's lock
// guards `report_` and `operation_`, which other threads read; the other fields are the waiting
// thread's alone.

#include "base/blocking_wait.h"

#include <utility>

namespace plait {
namespace {

constexpr Duration kReportPeriod = 2 * kTick;

}  // namespace

BlockingWait::BlockingWait(Loop& loop, Seconds timeout, PendingOperation::Kind kind)
    : loop_(loop),
      timeout_(timeout),
      needs_call_site_(kind != PendingOperation::Kind::background),
      operation_(loop.pending(), *this, kind) {
  restart();
}

BlockingWait::~BlockingWait() { unregister(); }

void BlockingWait::unregister() {
  if (!std::exchange(registered_, false)) return;
  const Loop::Lock lock(loop_);
  operation_.end();
}

void BlockingWait::restart() {
  unregister();
  start_ = loop_.now();
  deadline_ = deadline_after(start_, timeout_);
  next_report_ = start_ + kTick / 2;  // A shorter wait takes no lock to register.
}

// Without the loop's lock. A pipeline's threads take turns at one wait, and only one of them has a
// call site, so this asks until it gets an answer.
void BlockingWait::find_call_site() {
  if (!needs_call_site_) return;
  call_site_ = loop_.pending().find_call_site();
  needs_call_site_ = call_site_.empty();
}

// Registers the wait or updates its report. Returns the timeout failure once the deadline has
// passed. Needs the loop's lock.
std::optional<Failure> BlockingWait::publish(WaitReport report, Time now) {
  if (report.call_site.empty()) report.call_site = call_site_;
  report_ = std::move(report);
  next_report_ = now + kReportPeriod;
  registered_ = true;
  operation_.start(start_, timeout_);
  loop_.tick_if_due();  // Perhaps no other thread is polling the loop.
  if (now < deadline_) return std::nullopt;
  return operation_.timeout_failure();
}

std::optional<Failure> BlockingWait::until(const std::function<bool()>& done,
                                           const Describe& describe) {
  if (done()) return std::nullopt;
  std::optional<Failure> failure;
  const auto report = [&] {
    const Time now = loop_.now();
    if (!is_report_due(now)) return;
    find_call_site();
    loop_.locked([&] {
      if (!done()) failure = publish(describe(), now);
    });
  };
  const auto on_tick = [&] {
    report();
    loop_.pending().check_interrupt();
  };
  if (Loop::Waiter(loop_).wait(done, deadline_, std::ref(on_tick))) return std::nullopt;
  report();
  return done() ? std::nullopt : failure;
}

// For a thread that sleeps on something other than the loop: checks for an interrupt and for the
// deadline. Unlike until(), it calls `describe` without the loop's lock.
std::optional<Failure> BlockingWait::check(const Describe& describe, bool interruptible) {
  if (interruptible) loop_.pending().check_interrupt();
  const Time now = loop_.now();
  if (!is_report_due(now)) return std::nullopt;
  find_call_site();
  WaitReport report = describe();
  const Loop::Lock lock(loop_);
  return publish(std::move(report), now);
}

}  // namespace plait
