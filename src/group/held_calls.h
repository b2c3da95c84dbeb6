#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <unordered_map>

#include "cluster/groups/channel.h"
#include "group/group_services.h"

namespace plait {

// Holds back a group's sends, receives and keyed calls (collectives matched by a key) until the
// engine's instructions on their arrays have ended. Callers hold the event loop's lock, which
// guards it.
//
// Calls that must be matched in the order of their issue, such as sends to one peer with one tag,
// share a queue and leave it in that order. So a call may also be held only because an earlier one
// is.
class HeldCalls {
 public:
  using QueueKey = uint64_t;
  struct Held {
    std::shared_ptr<Request> request;    // Null once it has been posted or has failed.
    std::function<void(Request&)> post;  // Passes the call on, to be matched.
    QueueKey queue;
    bool ready;  // No instruction is in its way.
  };

  HeldCalls(const GroupServices& services, Channel& channel)
      : services_(services), channel_(channel) {}

  size_t pending() const { return count_; }
  // Whether a new call of that queue would have to wait behind another.
  bool occupied(QueueKey queue) const { return count_ != 0 && queues_.contains(queue); }

  // Appends the call to its queue, and returns the entry to pass to release().
  std::shared_ptr<Held> hold(Held call);
  // The engine has started the instruction of a call that is still held; `done` ends that
  // instruction. Marks the call as ready, and posts the ready calls at the front of its queue.
  void release(Held& call, Done done);

  // What `operation` waits for, or nothing if it is not one of these calls.
  std::optional<WaitReport> describe(const PendingOperation& operation) const;
  void fail_all(const Failure& failure);

 private:
  const GroupServices& services_;
  Channel& channel_;
  std::unordered_map<QueueKey, std::deque<std::shared_ptr<Held>>> queues_;  // None is empty.
  size_t count_ = 0;
};

}  // namespace plait
