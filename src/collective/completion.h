#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <optional>
#include <vector>

#include "base/failure.h"
#include "base/pending_operations.h"
#include "plait/array.h"

namespace plait {

// How a call that runs on the loop has ended. The loop's lock guards it until `done`; from then on
// it never changes.
class Completion {
 public:
  std::atomic<bool> done{false};  // Release: whoever waits acquires it.
  // The program has been given the failure, so the engine need not raise it. Needs no lock.
  mutable std::atomic<bool> reported{false};
  std::optional<Failure> failure;
  std::optional<Rank> source;
  std::optional<Array> result;

  PendingOperation operation;  // Ends before `done` is set.
  bool has_own_timeout = false;
  bool open_ended = false;  // The group's timeout starts only when somebody waits.
  std::vector<std::function<void(std::exception_ptr)>> callbacks;

  // Starts the group's timeout, unless the call has one of its own.
  void start_waiting(Time now, Seconds group_timeout) {
    if (!has_own_timeout) operation.start(now, group_timeout);
  }

  std::exception_ptr error() const { return failure ? failure->exception() : nullptr; }
};

}  // namespace plait
