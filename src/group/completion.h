#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/failure.h"
#include "base/loop.h"
#include "base/pending_operations.h"
#include "plait/array.h"
#include "plait/instruction.h"

namespace plait {

// How a call that runs on the loop has ended. The loop's lock guards it until `done`; from then on
// its outcome never changes. It holds all that ending the call takes, so that needs no memory.
class Completion final : public Loop::Action {
 public:
  struct Callback {
    std::function<void(std::exception_ptr)> function;
    Duration overtaken_after;  // As for detail::Overtakable.
  };

  std::atomic<bool> done{false};  // Release: whoever waits acquires it.
  // The program has been given the failure, so the engine need not raise it. Needs no lock.
  mutable std::atomic<bool> reported{false};
  std::optional<Failure> failure;
  std::optional<Rank> source;
  std::optional<Array> result;

  PendingOperation operation;  // Ends before `done` is set.
  bool has_own_timeout = false;
  bool open_ended = false;  // The group's timeout starts only when somebody waits.

  // For Services.
  std::optional<Done> token;  // Ends its instruction, if it has one.
  std::vector<Callback> callbacks;
  std::vector<std::shared_ptr<void>> owners;  // Of its arrays, once it has ended.
  std::optional<size_t> index;                // In Services::unfinished.
  std::shared_ptr<Completion> self;           // While it is deferred.

  // Starts the group's timeout, unless the call has one of its own.
  void start_waiting(Time now, Seconds group_timeout) {
    if (!has_own_timeout) operation.start(now, group_timeout);
  }

  std::exception_ptr error() const { return failure ? failure->exception() : nullptr; }

 private:
  // What follows its end, outside the loop's lock.
  void run() override {
    const std::shared_ptr<Completion> alive = std::move(self);
    owners.clear();
    if (token) (*std::exchange(token, std::nullopt))(error());
    // These are left only if the engine has been shut down.
    for (const Callback& callback : std::exchange(callbacks, {})) callback.function(error());
  }
};

}  // namespace plait
