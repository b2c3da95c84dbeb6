#pragma once

#include <functional>
#include <string_view>
#include <utility>

#include "base/clock.h"
#include "base/pending_operations.h"

namespace plait {

// The clock of one wait for other ranks: one warning, then the deadline.
class Patience {
 public:
  enum class Verdict : uint8_t { keep_waiting, warn, give_up };

  bool started() const { return start_ != kNever; }

  // Starts the clock if need be, and brings the deadline forward to `timeout` from now.
  void limit(Time now, Seconds timeout) {
    if (!started()) start_ = now;
    deadline_ = std::min(deadline_, deadline_after(now, timeout));
  }

  Verdict check(Time now, const WarningPolicy& warnings) {
    if (now >= deadline_) return Verdict::give_up;
    if (!started() || waited(now) < warnings.after) return Verdict::keep_waiting;
    return std::exchange(warned_, true) ? Verdict::keep_waiting : Verdict::warn;
  }

  Time deadline() const { return deadline_; }
  // Up to the deadline, so that messages give the timeout that the user set.
  Seconds waited(Time now) const { return std::min(now, deadline_) - start_; }

 private:
  Time start_ = kNever;
  Time deadline_ = kNever;
  bool warned_ = false;
};

}  // namespace plait
