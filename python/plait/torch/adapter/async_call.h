#pragma once

#include <plait/mutex.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "future_completer.h"
#include "torch_call.h"

namespace plait::adapter {

class AsyncCallList;

// A TorchCall that PyTorch has a Work handle for, with the futures that were requested from it. It
// has *finished* once it has settled (its outputs are final), its futures are complete and their
// callbacks have returned. Any thread may use it: `mutex_` guards the futures.
class AsyncCall final : public TorchCall {
 public:
  enum class FutureKind { value, result };  // For getFuture() and getFutureResult().

  using TorchCall::TorchCall;
  ~AsyncCall();
  AsyncCall(const AsyncCall&) = delete;
  AsyncCall& operator=(const AsyncCall&) = delete;

  // For a barrier: it finishes only after the collectives that `calls` has before `cursor`.
  void follow(std::shared_ptr<AsyncCallList> calls, uint64_t cursor);

  // Returns the call's future of that kind. The first request installs `fresh` to complete it.
  FuturePtr future(FutureKind kind, const std::shared_ptr<FutureCompleter>& fresh,
                   Interest interest);

  bool has_finished();
  // Returns once the call has finished, even with an error. If a positive `timeout` passes first,
  // this throws, and the call goes on.
  void finish(Milliseconds timeout);

 private:
  friend class AsyncCallList;
  using Completers = std::array<std::shared_ptr<FutureCompleter>, 2>;

  Completers completers() const;
  void complete(FutureCompleter& completer);
  void await_futures(Milliseconds timeout) const;
  // Like finish(), but leaves the callbacks to Plait's callback thread, which runs them in order.
  void await_in_order();

  // Set before any other thread sees the call.
  std::shared_ptr<AsyncCallList> list_;
  uint64_t number_ = 0;
  bool is_collective_ = false;
  std::shared_ptr<AsyncCallList> followed_;
  uint64_t followed_cursor_ = 0;

  std::atomic<bool> overdue_ = false;  // A wait with a timeout has expired.
  mutable Mutex mutex_;
  Completers completers_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::adapter
