#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "group/group_core.h"

namespace plait {

// Runs one collective for a thread that blocks on it, bypassing the engine. That thread has entered
// (reserved) the engine stream on which the group's collectives without a key run in turn. That
// keeps all other calls off their workspace, the memory shared with this host's members. Only that
// thread uses this object.
//
// On one host the call starts on the caller's thread, without the event loop's lock. If it stalls
// there, and always between hosts, the loop runs it, with timeouts and warnings as for any other
// call. Interrupts are checked only once the loop has the call. So the call can end even while a
// signal handler waits in Plait, on this group too.
class BlockingCall {
 public:
  // Borrows its arguments, and may move from `call`. The caller must have entered the stream. This
  // object leaves it when destroyed, unless the loop has done so at the call's end.
  BlockingCall(GroupCore& group, Call& call, CallSubmitter::Timeout timeout)
      : group_(group),
        loop_(group.services().loop()),
        ordered_(group.calls().ordered),
        call_(call),
        timeout_(timeout) {}
  BlockingCall(const BlockingCall&) = delete;
  BlockingCall& operator=(const BlockingCall&) = delete;
  ~BlockingCall();

  // Returns the failure, if any. An interrupt fails the group, and is passed on.
  std::optional<Failure> run();

 private:
  std::optional<Failure> run_on_this_thread();
  std::optional<Failure> fail_with_group(const CollectiveContext& context);
  bool sleep(CollectiveRoutine& routine, Time until);
  bool hand_over(CollectiveRoutine& routine, Time since);
  void start_on_loop();
  std::optional<Failure> await_loop(Loop::Waiter& waiter);
  void prepare_for_interrupts();
  bool has_ended() const { return request_->completion->done.load(std::memory_order_acquire); }

  GroupCore& group_;
  Loop& loop_;
  OrderedCalls& ordered_;
  Call& call_;
  const CallSubmitter::Timeout timeout_;
  std::shared_ptr<Request> request_;  // Set once the loop has the call.
  // Made once the loop may leave the stream too. Whoever sets the flag first leaves it.
  std::shared_ptr<std::atomic<bool>> stream_left_;
};

}  // namespace plait
