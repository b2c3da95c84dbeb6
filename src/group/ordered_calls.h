#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "collective/algorithms.h"
#include "group/collective_trace.h"
#include "group/group_services.h"
#include "group/stalled_call.h"

namespace plait {

// A group has at most this many pending collectives without a key, and as many other calls.
inline constexpr size_t kMaxPendingCalls = 65536;

// A group's collectives without a key, which members match by their order. They run one after
// another on the group's engine stream, and whoever holds that stream has their workspace (the
// memory shared with this host's members) to itself. That is either the loop, for a call that the
// engine has started, or a blocking caller's thread (BlockingCall).
//
// The event loop's lock guards the queue and the current request. The stream's holder numbers the
// calls.
class OrderedCalls {
 public:
  OrderedCalls(const GroupServices& services, Channel& channel);

  const Stream& stream() const { return stream_; }

  // For the stream's holder: numbers the call and returns its coroutine, which borrows the
  // arguments. If the members disagree, the coroutine needs the call site. `on_caller` says that
  // until adopt() it runs on the calling thread, without the loop's lock, and can find that itself.
  CollectiveRoutine begin(CollectiveContext& context, Call& call, bool on_caller);
  // Whom `call`, the latest to begin, waits for.
  StalledCall stall(const CollectiveContext& context, const Call& call,
                    std::string call_site) const;

  // For the rest, callers hold the loop's lock. A queued request runs once the engine has called
  // start(), whose `done` ends the request's instruction.
  void queue(std::shared_ptr<Request> request);
  void start(const std::shared_ptr<Request>& request, Done done, Seconds group_timeout);
  // For a caller that holds the stream, and blocks.
  void start_for_caller(std::shared_ptr<Request> request, Seconds group_timeout);
  // Likewise, for a call that the caller has begun itself. Borrows `call` until the request has
  // ended.
  void adopt(std::shared_ptr<Request> request, const Call& call, CollectiveRoutine routine);
  // Runs `action`, outside the lock, once the running call has ended.
  void after_current(std::function<void()> action) { after_current_ = std::move(action); }
  // Advances the current call, and returns whether it made progress.
  bool poll(CollectiveContext& context);
  // Fails the group if the current call needs a member that is gone (has died or left). Call it
  // only if poll() has made no progress.
  void check_peers(const CollectiveContext& context);
  void fail_all(const Failure& failure);

  // What `operation` waits for, or nothing if it is not one of these calls.
  std::optional<WaitReport> describe(const CollectiveContext& context,
                                     const PendingOperation& operation) const;

  // These three need no lock. Calls are numbered from 1; succeeded() and begun() give the latest
  // such call's number, or 0.
  uint64_t succeeded() const { return succeeded_.load(std::memory_order_relaxed); }
  size_t queued() const { return queued_count_.load(std::memory_order_relaxed); }
  uint64_t begun() const { return sequence_.load(std::memory_order_relaxed); }

  // How many calls have begun, or will begin without the program doing anything more.
  uint64_t issued() const { return begun() + queued_.size() + (current_ && !running_ ? 1 : 0); }
  bool running() const { return current_ != nullptr; }
  // Whether the current call has begun its algorithm, and can go on from there.
  bool started() const { return running_ && !running_->done(); }
  bool pending() const { return running() || !queued_.empty(); }

 private:
  CollectiveRoutine run(CollectiveContext& context, Call& call);
  CollectiveRoutine explain_or_retry(CollectiveContext& context, Call& call, uint32_t sequence);
  StalledCall stall_of_current(const CollectiveContext& context) const;
  std::string subject() const;
  void finish_current(std::optional<Failure> failure);

  const GroupServices& services_;
  Channel& channel_;
  const Stream stream_;
  // The number of the latest call to begin. Stored by the stream's holder.
  std::atomic<uint64_t> sequence_{0};
  std::atomic<uint64_t> succeeded_{0};  // Likewise, of the latest to succeed.
  // Set while the call runs on its caller's thread. Used by the stream's holder.
  bool on_caller_ = false;

  std::list<std::shared_ptr<Request>> queued_;
  std::atomic<size_t> queued_count_{0};  // Stored under the loop's lock.
  std::shared_ptr<Request> current_;
  // The current request's call, or the one that adopt() borrowed.
  const Call* current_call_ = nullptr;
  std::function<void()> after_current_;
  std::optional<CollectiveRoutine> running_;  // Made by the first poll() of the current request.
};

}  // namespace plait
