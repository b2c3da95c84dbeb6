#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/failure.h"
#include "base/loop.h"
#include "base/pending_operations.h"
#include "plait/array.h"
#include "plait/instruction.h"

namespace plait {

// Where the program made a call: "train.py:88", or an empty text if that is unknown. A caller that
// blocks leaves it unset, and finds it only if it is needed; see give_call_site_when_needed().
using CallSite = std::optional<std::string>;

// The outcome of a call that runs on the loop, which the loop and the call's waiters share. The
// event loop's lock guards it until `done` is set; from then on the outcome (`failure`, `source`
// and `result`) never changes, and any thread may read it. It holds all that ending the call takes,
// so that ending allocates nothing.
class Completion final : public Loop::DeferredAction {
 public:
  struct Callback {
    std::function<void(std::exception_ptr)> function;
    // How long it may be blocked before later callbacks go ahead; see detail::Overtakable.
    Duration overtaken_after;
  };

  std::atomic<bool> done{false};  // Release: whoever waits acquires it.
  // The program has been given the failure, so the engine need not raise it. Needs no lock.
  mutable std::atomic<bool> reported{false};
  std::optional<Failure> failure;
  std::optional<Rank> source;  // The member that a receive or a keyed broadcast got its data from.
  // The array that a broadcast with a key made for a receiver that passed none.
  std::optional<Array> result;

  // The call's entry in the loop's registry of waits, which gives it its timeout and warnings. Ends
  // before `done` is set.
  PendingOperation operation;
  bool has_own_timeout = false;
  bool open_ended = false;  // The group's timeout starts only when somebody waits.

  CallSite call_site = std::string();
  std::atomic<bool> wants_call_site{false};  // Wakes the blocked caller. Needs no lock.

  // For GroupServices.
  std::optional<Done> token;  // Ends the call's engine instruction, if it has one.
  std::vector<Callback> callbacks;
  std::vector<std::shared_ptr<void>> owners;  // Of the call's arrays, from its end until run().
  std::optional<size_t> index;                // Its position in GroupServices::unfinished.
  std::shared_ptr<Completion> self;           // Keeps this object alive until run().

  // Starts the group's timeout, unless the call has one of its own.
  void start_waiting(Time now, Seconds group_timeout) {
    if (!has_own_timeout) operation.start(now, group_timeout);
  }

  // Whether `call_site` is set. If not, the caller is asked for it, and will set it soon.
  bool ask_for_call_site() {
    if (!call_site) wants_call_site.store(true, std::memory_order_relaxed);
    return call_site.has_value();
  }
  std::string known_call_site() const { return call_site.value_or(std::string()); }

  std::exception_ptr error() const { return failure ? failure->exception() : nullptr; }

 private:
  // What follows the call's end and may run the user's code, so it runs outside the loop's lock.
  void run() override {
    const std::shared_ptr<Completion> alive = std::move(self);
    owners.clear();
    if (token) (*std::exchange(token, std::nullopt))(error());
    // Callbacks normally go to the engine. They are left here only if that has been shut down.
    for (const Callback& callback : std::exchange(callbacks, {})) callback.function(error());
  }
};

}  // namespace plait
