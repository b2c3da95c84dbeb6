#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <functional>
#include <future>
#include <vector>

#include "errors.h"

namespace plait::adapter {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

class TorchCall;

// Owns a PyTorch future and completes it exactly once, on whichever thread gets there first: a
// waiter, or Plait's callback thread. Atomic flags decide that; there is no lock.
class FutureCompleter {
 public:
  // What `value` throws becomes the future's error. A future that knows the CUDA `devices` of its
  // value orders the kernels of its callbacks before those of its waiters.
  FutureCompleter(c10::TypePtr type, std::vector<c10::Device> devices,
                  std::function<c10::IValue(const TorchCall&)> value);

  const FuturePtr& future() const { return future_; }

  // Completes the future and runs its callbacks, unless another thread has begun to.
  void complete(const TorchCall& settled);
  // Whether the future is complete and its callbacks have returned. Inside a callback, which may be
  // one of those, only completion counts.
  bool has_finished() const;
  // Waits at most `timeout` for has_finished(), and returns it. Ctrl-C interrupts the wait.
  bool wait_for(Milliseconds timeout) const;

  // Whether this thread runs a future's callback.
  static bool in_callback();

  // True for the first caller only, who must then schedule complete().
  bool needs_callback() { return !has_callback_.test_and_set(); }

 private:
  FuturePtr future_;
  std::function<c10::IValue(const TorchCall&)> value_;
  std::atomic_flag claimed_;
  std::atomic_flag has_callback_;
  std::promise<void> callbacks_return_;
  std::shared_future<void> callbacks_returned_ = callbacks_return_.get_future().share();
};

}  // namespace plait::adapter
