#pragma once

#include <functional>
#include <optional>

#include "base/loop.h"
#include "base/pending_operations.h"

namespace plait {

// Makes one thread's wait an entry in the registry of pending operations. The registry words the
// wait's timeout and warning, checks for interrupts such as Ctrl-C, and shows the wait in
// `plait status` and the trace. A wait registers only once it has lasted half a tick (kTick) or
// reached its deadline, so a short one takes no lock to register.
//
// A BlockingWait belongs to the waiting thread, which must not hold the event loop's lock. The
// `describe` arguments say what is awaited. They run on that thread, about every other tick and at
// the deadline. The wait adds the thread's call site to what they return.
class BlockingWait final : private PendingOperation::Owner {
 public:
  using Describe = std::function<WaitReport()>;

  // The timeout starts now. Borrows `loop`.
  explicit BlockingWait(Loop& loop, Seconds timeout = Seconds::max(),
                        PendingOperation::Kind kind = PendingOperation::Kind::blocking);
  BlockingWait(const BlockingWait&) = delete;
  BlockingWait& operator=(const BlockingWait&) = delete;
  ~BlockingWait() override;

  // Turns (polls) the loop until `done` holds. `done` must only read atomics. Returns the timeout
  // failure if the deadline comes first. Throws what the interrupt check throws, or the failure of
  // a failed loop. `describe` runs under the loop's lock, and only while `done` is false.
  [[nodiscard]] std::optional<Failure> until(const std::function<bool()>& done,
                                             const Describe& describe);

  // For a thread that sleeps on something other than the loop. The thread must wake by wake_at()
  // and call check(). Returns the timeout failure once the deadline has passed. If `interruptible`,
  // throws what the interrupt check throws. `describe` runs without the loop's lock.
  [[nodiscard]] std::optional<Failure> check(const Describe& describe, bool interruptible = true);
  Time wake_at() const { return std::min(deadline_, loop_.now() + kTick); }

  // For a thread that reports another rank's wait, to which its own call site does not belong.
  void omit_call_site() { needs_call_site_ = false; }
  // Restarts the timeout, after the wait has made progress.
  void restart();
  Seconds waited() const { return loop_.now() - start_; }
  Loop& loop() const { return loop_; }
  Time deadline() const { return deadline_; }

 private:
  WaitReport describe(const PendingOperation& /*operation*/) const override { return report_; }
  // Nothing to do: the waiting thread checks the deadline itself.
  void on_timeout(PendingOperation& /*operation*/) override {}

  bool is_report_due(Time now) const { return now >= std::min(next_report_, deadline_); }
  void find_call_site();
  std::optional<Failure> publish(WaitReport report, Time now);
  void unregister();

  Loop& loop_;
  const Seconds timeout_;
  Time start_;
  Time deadline_;
  Time next_report_;
  bool registered_ = false;
  bool needs_call_site_;
  std::string call_site_;

  // Other threads read these two through the registry, so the loop's lock guards them.
  WaitReport report_;
  PendingOperation operation_;
};

}  // namespace plait
