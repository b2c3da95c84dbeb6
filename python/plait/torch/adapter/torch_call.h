#pragma once

#include <c10/util/SmallVector.h>
#include <plait/group.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "errors.h"
#include "tensors.h"

namespace plait::adapter {

// One call from PyTorch. It consists of one or more *steps*, which are calls on a plait::Group, and
// keeps their tensors alive. Plait's core owns none of those, because releasing a tensor may take
// the GIL. The call has *settled* once its steps have ended and its on_success() actions have run.
//
// One thread issues the steps and calls end_issue(). After that any thread may poll or wait, and
// the atomic `state_` lets exactly one of them settle the call.
class TorchCall : public std::enable_shared_from_this<TorchCall> {
 public:
  // Why a callback is registered. The timeout of a send or receive starts only when somebody waits.
  enum class Interest { waits, observes };

  // A `timeout` that is not positive leaves `group_timeout` in force.
  TorchCall(bool async_op, Milliseconds timeout, Milliseconds group_timeout);

  // Records a profiler event from now until the call has settled, if a profiler is running.
  void profile(const std::string& backend, const char* operation, at::TensorList inputs);

  // These convert the arguments of the next step. Convert the outputs first: an input that overlaps
  // one is copied, unless the caller passes `in_place`. A wrong argument *refuses* the step: it is
  // still issued, and fails on every rank with that reason.
  // A CUDA tensor is read now, and written when the call has succeeded. So are CPU outputs that
  // the core cannot write in place.
  Array updates(const at::Tensor& tensor);  // Read, then written.
  Array writes(const at::Tensor& tensor);
  Parts writes_each(at::TensorList tensors);
  Array reads(const at::Tensor& tensor, bool in_place = false);
  Parts reads_each(at::TensorList tensors, int in_place_index = -1);
  Reduction reduction(const c10d::ReduceOp& op);
  void refuse(std::string reason);
  // Borrows `key` for all later steps.
  void compress(Compression compression, std::string_view key);

  // `outputs`, with a copy in place of each that overlaps another. On success the copies are
  // written back in the order of the list, so the last one wins, as on Gloo.
  std::vector<at::Tensor> without_overlaps(at::TensorList outputs);
  // For a call whose step i reads inputs[i] and writes every outputs[j] with j % inputs.size() ==
  // i: `inputs`, with a copy in place of each that an earlier step would overwrite.
  static std::vector<at::Tensor> without_overwritten(at::TensorList inputs, at::TensorList outputs);

  // Runs `issue(options)`, which makes one call to Plait. A failed step does not stop the next,
  // since peers that did not wait for it have issued theirs already.
  template <typename Issue>
  void step(const Issue& issue) {
    try {
      plait::Work work = issue(options_);
      if (options_.async_op) steps_.push_back(std::move(work));
    } catch (const Error&) {
      if (!error_) error_ = std::current_exception();
    }
    options_.refusal = {};
    written_.clear();
  }

  // Runs once, on any thread, when all steps have succeeded and before anyone learns of that.
  void on_success(std::function<void()> action) { on_success_.push_back(std::move(action)); }

  // Throws if a step has failed already.
  void end_issue();

  // Both settle the call if its steps have ended. poll() returns whether it has settled.
  bool poll();
  void wait();
  // Returns whether the steps have ended within `timeout`. If not, they go on.
  bool wait_for(Milliseconds timeout) const;
  // Gives small steps a moment to end on this thread, which saves two hand-offs if they do.
  void wait_briefly() const;
  // The ranks of the world that the first running step waits for.
  std::vector<Rank> awaited_ranks() const;
  // Runs `callback` once settled: at once, or on a thread of Plait's. The call lives till then.
  void then(std::function<void()> callback, Interest interest);
  void cancel() const;

  Milliseconds timeout() const { return timeout_; }
  // Once settled:
  const std::exception_ptr& error() const { return error_; }
  bool timed_out() const { return timed_out_; }
  std::optional<Rank> source() const;

 private:
  enum class State { running, settling, settled };
  enum class Access { read, write, update };

  bool accept(const at::Tensor& tensor);
  void keep_alive(const at::Tensor& tensor);
  at::Tensor temporary_for(const at::Tensor& output);
  Array write_in_place(const at::Tensor& tensor);
  Array stage(const at::Tensor& tensor, Access access);
  // Call these once the steps have ended. The first returns false while another thread is settling.
  bool try_settle();
  void settle();

  CallOptions options_;
  Milliseconds timeout_;
  std::string refusal_;
  c10::SmallVector<Extent, 2> written_;  // The outputs of the next step.
  // Storages rather than tensors, since `x.data = y` makes a tensor release its storage.
  c10::SmallVector<c10::Storage, 2> kept_alive_;
  c10::SmallVector<plait::Work, 1> steps_;

  // The thread that moves state_ to settling owns the fields below, until it stores settled.
  std::atomic<State> state_ = State::running;
  std::vector<std::function<void()>> on_success_;
  std::function<void()> end_profile_;
  std::exception_ptr error_;
  bool timed_out_ = false;
};

}  // namespace plait::adapter
