#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <functional>
#include <future>
#include <vector>

#include "errors.h"

namespace plait::adapter {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

class Call;

// A future of PyTorch's that the first of several threads completes.
class Promise {
 public:
  // What `value` throws becomes the future's error. A future that knows the CUDA `devices` of its
  // value orders the kernels of its callbacks before those of its waiters.
  Promise(c10::TypePtr type, std::vector<c10::Device> devices,
          std::function<c10::IValue(const Call&)> value);

  const FuturePtr& future() const { return future_; }

  // Completes the future and runs its callbacks, unless another thread has begun to.
  void fulfil(const Call& settled);
  // Whether the future is complete and its callbacks have returned. Inside a callback, which may be
  // one of those, only the first counts.
  bool is_fulfilled() const;
  // Waits at most `timeout` for is_fulfilled(), and returns it. Ctrl-C gets in.
  bool wait_for(Milliseconds timeout) const;

  // Whether this thread runs a future's callback.
  static bool in_callback();

  // Returns true once: to the caller who is to arrange for fulfil().
  bool needs_callback() { return !has_callback_.test_and_set(); }

 private:
  FuturePtr future_;
  std::function<c10::IValue(const Call&)> value_;
  std::atomic_flag claimed_;
  std::atomic_flag has_callback_;
  std::promise<void> callbacks_return_;
  std::shared_future<void> callbacks_returned_ = callbacks_return_.get_future().share();
};

}  // namespace plait::adapter
