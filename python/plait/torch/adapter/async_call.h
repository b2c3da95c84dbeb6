#pragma once

#include <plait/mutex.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "call.h"
#include "promise.h"

namespace plait::adapter {

class AsyncCalls;

// A call that has a handle. It has finished once it has settled and its futures are fulfilled.
class AsyncCall final : public Call {
 public:
  enum class FutureKind { value, result };

  using Call::Call;
  ~AsyncCall();
  AsyncCall(const AsyncCall&) = delete;
  AsyncCall& operator=(const AsyncCall&) = delete;

  // Makes it finish only after the collectives of `calls` before `mark`. For barriers.
  void follow(std::shared_ptr<AsyncCalls> calls, uint64_t mark);

  // The call's future of that kind, which is that of `fresh` if it has none yet.
  FuturePtr future(FutureKind kind, const std::shared_ptr<Promise>& fresh, Interest interest);

  bool has_finished();
  // Returns once the call has finished, well or not. If a positive `timeout` passes first, this
  // throws, and the call goes on.
  void finish(Milliseconds timeout);

 private:
  friend class AsyncCalls;
  using Promises = std::array<std::shared_ptr<Promise>, 2>;

  Promises promises() const;
  void fulfil(Promise& promise);
  void await_futures(Milliseconds timeout) const;
  // Like finish(), but leaves the callbacks to Plait's thread, which runs them in order.
  void await_in_order();

  // Set before any other thread sees the call.
  std::shared_ptr<AsyncCalls> list_;
  uint64_t number_ = 0;
  bool is_collective_ = false;
  std::shared_ptr<AsyncCalls> followed_;
  uint64_t followed_mark_ = 0;

  std::atomic<bool> overdue_ = false;  // A wait with a timeout has expired.
  mutable Mutex mutex_;
  Promises promises_ PLAIT_GUARDED_BY(mutex_);
};

// A group's asynchronous calls that may not have finished, in the order of issue. It keeps none of
// them alive. Safe to use from any thread.
class AsyncCalls : public std::enable_shared_from_this<AsyncCalls> {
 public:
  // `call` has issued all its steps.
  void add(const std::shared_ptr<AsyncCall>& call, bool is_collective);

  // Stands for the calls added so far. It is 0 if none of them is left.
  uint64_t mark() const;
  // For the collectives before `mark`, whose steps have ended: gives their outputs their values.
  void settle_before(uint64_t mark) const;
  // The same, and waits for their futures and callbacks.
  void finish_before(uint64_t mark);
  bool have_finished_before(uint64_t mark) const;

  // Waits for the collectives, each within its timeout, as far as the first that is overdue.
  void drain() const;
  // The ranks of the world that overdue calls still wait for.
  std::vector<Rank> late_ranks() const;

 private:
  friend class AsyncCall;

  std::vector<std::shared_ptr<AsyncCall>> before(uint64_t mark) const;
  void remove(uint64_t number);

  mutable Mutex mutex_;  // No call may be destroyed under it: that takes this lock, and the GIL.
  uint64_t next_number_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, std::weak_ptr<AsyncCall>> calls_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::adapter
