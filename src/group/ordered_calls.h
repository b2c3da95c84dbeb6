#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "collective/algorithms.h"
#include "collective/services.h"
#include "collective/stall.h"
#include "collective/traced.h"

namespace plait {

// A group has at most this many pending collectives without a key, and as many other calls.
inline constexpr size_t kMaxPendingCalls = 65536;

// What a thread that waits in Plait does meanwhile. Either may be empty.
struct CallerHooks {
  std::function<void()> check_interrupt;
  std::function<std::string()> call_site;
};

// A group's collectives without a key, which run one after another on its engine stream.
// Whoever holds the stream, a caller's thread or the loop, has the board to itself.
class OrderedCalls {
 public:
  OrderedCalls(const Services& services, Channel& channel);

  const Stream& stream() const { return stream_; }

  // For the thread that has entered the stream: numbers the call and returns its routine. If
  // members disagree, the routine asks `call_site` where the call was made.
  Run begin(Workbench& bench, const Call& call, const std::function<std::string()>* call_site);
  Stall stall(const Workbench& bench, const Call& call) const;

  // The rest needs the loop's lock. A queued request starts when the stream calls start().
  void queue(std::shared_ptr<Request> request);
  void start(const std::shared_ptr<Request>& request, Done done, Seconds group_timeout);
  // For a caller that has entered the stream, and waits. If members disagree, the call goes on only
  // once that thread has said where it was made.
  void start_for_caller(std::shared_ptr<Request> request, Seconds group_timeout);
  // Likewise, for a call that the caller has begun. Borrows `call` until the request has ended.
  void adopt(std::shared_ptr<Request> request, const Call& call, Run routine);
  void give_call_site(std::string site);
  // Runs `action`, outside the lock, once the running call has ended.
  void after_current(std::function<void()> action) { after_current_ = std::move(action); }
  bool poll(Workbench& bench);
  // Fails the group if a call needs a member that is gone.
  void check_peers(const Workbench& bench);
  void fail_all(const Failure& failure);

  // Nothing unless the operation is one of these calls.
  std::optional<WaitReport> describe(const Workbench& bench,
                                     const PendingOperation& operation) const;

  // These four need no lock.
  uint64_t succeeded() const { return succeeded_.load(std::memory_order_relaxed); }
  bool wants_call_site() const { return wants_call_site_.load(std::memory_order_relaxed); }
  size_t queued() const { return queued_count_.load(std::memory_order_relaxed); }
  uint64_t begun() const { return sequence_.load(std::memory_order_relaxed); }

  // Those that have begun, and those that will without another call.
  uint64_t issued() const { return begun() + queued_.size() + (current_ && !running_ ? 1 : 0); }
  bool running() const { return current_ != nullptr; }
  // Whether the running call has reached the board and can go on from there.
  bool started() const { return running_ && !running_->done(); }
  bool pending() const { return running() || !queued_.empty(); }

 private:
  Run run(Workbench& bench, const Call& call);
  std::string subject() const;
  void finish_current(std::optional<Failure> failure);

  const Services& services_;
  Channel& channel_;
  const Stream stream_;
  // Of the latest call to start. Stored by the stream's holder.
  std::atomic<uint64_t> sequence_{0};
  std::atomic<uint64_t> succeeded_{0};  // Likewise, of the latest to succeed.
  // Set while the call runs on its caller's thread. Used by the stream's holder.
  const std::function<std::string()>* ask_call_site_ = nullptr;

  std::list<std::shared_ptr<Request>> queued_;
  std::atomic<size_t> queued_count_{0};  // Stored under the loop's lock.
  std::shared_ptr<Request> current_;
  const Call* current_call_ = nullptr;
  std::function<void()> after_current_;
  std::optional<Run> running_;
  std::atomic<bool> wants_call_site_{false};  // Stored under the loop's lock.
  std::optional<std::string> call_site_;
};

}  // namespace plait
