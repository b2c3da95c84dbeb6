#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "collective/group_core.h"

namespace plait {

// A collective whose caller has entered the group's stream, and waits for it without the engine.
//
// On one host it starts on the caller's thread, without the loop's lock. If it stalls there, and
// always between hosts, the loop runs it and it is a pending operation like any other. Only then
// are interrupts checked. So a signal handler that waits in Plait, even on this group, lets it end.
class BlockingCall {
 public:
  // Borrows all. The stream is left when the call has ended.
  BlockingCall(GroupCore& group, Call& call, GroupCore::Timeout timeout, const CallerHooks& hooks)
      : group_(group), call_(call), timeout_(timeout), hooks_(hooks) {}
  BlockingCall(const BlockingCall&) = delete;
  BlockingCall& operator=(const BlockingCall&) = delete;
  ~BlockingCall();

  // Returns the failure, if any. What a hook throws cancels the call, and is passed on.
  std::optional<Failure> run();

 private:
  std::optional<Failure> run_on_this_thread();
  bool sleep(Run& routine, Time until);
  bool hand_over(Run& routine, Time since);
  void start_on_loop();
  std::optional<Failure> await_loop(Loop::Waiter& waiter);
  void prepare_for_interrupts();
  void give_call_site();
  bool has_ended() const { return request_->completion->done.load(std::memory_order_acquire); }

  GroupCore& group_;
  Call& call_;
  const GroupCore::Timeout timeout_;
  const CallerHooks& hooks_;
  std::shared_ptr<Request> request_;  // Once the loop has the call.
  // Once the loop may leave the stream too: whoever sets this first does.
  std::shared_ptr<std::atomic<bool>> stream_left_;
};

}  // namespace plait
