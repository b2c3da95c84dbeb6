#pragma once

#include <functional>
#include <optional>

#include "base/loop.h"
#include "base/pending_operations.h"

namespace plait {

// The calling thread's wait, as an entry in the registry of pending operations. It gets a deadline,
// a warning and Ctrl-C from there, and shows in `plait status` and the trace. It registers only
// once it has lasted half a tick, so a short wait takes no lock.
//
// For one thread, which must not hold the loop's lock. Its `describe` runs on that thread, a few
// times a second and at the deadline.
class BlockingWait final : private PendingOperation::Owner {
 public:
  using Describe = std::function<WaitReport()>;

  // The clock starts now.
  explicit BlockingWait(Loop& loop, Seconds timeout = Seconds::max(),
                        PendingOperation::Kind kind = PendingOperation::Kind::blocking);
  BlockingWait(const BlockingWait&) = delete;
  BlockingWait& operator=(const BlockingWait&) = delete;
  ~BlockingWait() override;

  // Turns the loop until `done`, which must only read atomics, holds. Returns the timeout failure
  // if the deadline comes first, and throws an interrupt. `describe` runs under the loop's lock,
  // and only while `done` is false.
  [[nodiscard]] std::optional<Failure> until(const std::function<bool()>& done,
                                             const Describe& describe);

  // For a thread that sleeps somewhere else, and wakes by wake_at() to call this. Returns the
  // timeout failure once the deadline has passed, and throws an interrupt if `interruptible`.
  // `describe` runs without the loop's lock.
  [[nodiscard]] std::optional<Failure> check(const Describe& describe, bool interruptible = true);
  Time wake_at() const { return std::min(deadline_, loop_.now() + kTick); }

  // Starts the clock afresh, after progress.
  void restart();
  Seconds waited() const { return loop_.now() - start_; }
  const Loop& loop() const { return loop_; }
  Time deadline() const { return deadline_; }

 private:
  WaitReport describe(const PendingOperation& /*operation*/) const override { return report_; }
  void on_timeout(PendingOperation& /*operation*/) override {}  // The thread reads the clock too.

  bool is_report_due(Time now) const { return now >= std::min(next_report_, deadline_); }
  std::optional<Failure> publish(WaitReport report, Time now);
  void unregister();

  Loop& loop_;
  const Seconds timeout_;
  Time start_;
  Time deadline_;
  Time next_report_;
  bool registered_ = false;

  // Guarded by the loop's lock.
  WaitReport report_;
  PendingOperation operation_;
};

}  // namespace plait
