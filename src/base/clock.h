#pragma once

#include <algorithm>
#include <chrono>

#include "base/text.h"
#include "plait/error.h"
#include "plait/types.h"

// Time types, deadlines, and the Clock interface that lets a simulator replace real time. No state.

namespace plait {

using Duration = std::chrono::steady_clock::duration;
using Time = std::chrono::steady_clock::time_point;

inline constexpr Time kNever = Time::max();

// The period of a tick: how often waits check their deadlines and look for interrupts.
inline constexpr Duration kTick = std::chrono::milliseconds(50);

// Protocols read time only through this, so that a simulator can supply its own.
class Clock {
 public:
  virtual ~Clock() = default;
  virtual Time now() const = 0;
};

class SystemClock final : public Clock {
 public:
  Time now() const override { return std::chrono::steady_clock::now(); }
};

// Throws ArgumentError if `timeout` is negative or not a number.
inline void require_timeout(Seconds timeout) {
  if (timeout.count() >= 0) return;
  throw ArgumentError("timeout is " + describe(timeout) + ", but must be 0 s or more");
}

// `start + timeout`, where any timeout too long for the clock means never.
inline Time deadline_after(Time start, Seconds timeout) {
  constexpr Seconds kCentury = std::chrono::years(100);
  if (timeout >= kCentury) return kNever;
  return start + std::chrono::duration_cast<Duration>(std::max(timeout, Seconds::zero()));
}

}  // namespace plait
