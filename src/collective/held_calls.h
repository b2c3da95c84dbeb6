#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <unordered_map>

#include "cluster/channel.h"
#include "collective/services.h"

namespace plait {

// Sends, receives and keyed calls that wait for instructions on their arrays. Runs under the
// loop's lock.
//
// Calls that must be matched in the order of issue share a lane, and leave it in that order.
class HeldCalls {
 public:
  using Lane = uint64_t;
  struct Held {
    std::shared_ptr<Request> request;  // Null once it has been posted or has failed.
    std::function<void(Request&)> post;
    Lane lane;
    bool ready;
  };

  HeldCalls(const Services& services, Channel& channel) : services_(services), channel_(channel) {}

  size_t pending() const { return count_; }
  bool occupied(Lane lane) const { return count_ != 0 && lanes_.contains(lane); }

  std::shared_ptr<Held> hold(Held call);
  // The engine has started a call that is still held.
  void release(Held& call, Done done);

  // Nothing unless the operation is one of these calls.
  std::optional<WaitReport> describe(const PendingOperation& operation) const;
  void fail_all(const Failure& failure);

 private:
  const Services& services_;
  Channel& channel_;
  std::unordered_map<Lane, std::deque<std::shared_ptr<Held>>> lanes_;
  size_t count_ = 0;
};

}  // namespace plait
