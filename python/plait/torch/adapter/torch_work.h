#pragma once

#include <atomic>
#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "async_call.h"
#include "version.h"

namespace plait::adapter {

// PyTorch's Work handle to an AsyncCall. It makes futures only on request, so that a caller who
// just waits never involves the callback thread. The setters run before PyTorch gets the handle;
// after that only an atomic flag changes, and any thread may use it.
class TorchWork final : public c10d::Work {
 public:
  TorchWork(std::shared_ptr<AsyncCall> call, int rank, c10d::OpType type, at::TensorList results);
  // Leaves a running call running.
  ~TorchWork() override;

  void set_sequence_number(uint64_t number) { sequence_number_ = number; }
  // Makes the future's value a list of `rows` lists.
  void set_result_rows(size_t rows) { result_rows_ = rows; }
  // The flight recorder will ask for the result's future, which must not start a receive's timeout.
  void expect_recorder() { recorder_asks_next_ = true; }

  bool isCompleted() override { return call_->has_finished(); }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override { return {results_.begin(), results_.end()}; }
  bool wait(Milliseconds timeout) override;
  void abort() override { call_->cancel(); }
  FuturePtr getFuture() override;
  FuturePtr getFutureResult() override;
#if PLAIT_TORCH_SINCE(2, 16)
  bool hasFutureResult() const override { return true; }
#endif
  uint64_t getSequencenumber() const override { return sequence_number_; }
  Milliseconds getTimeout() const PLAIT_OVERRIDE_SINCE_2_14 { return call_->timeout(); }

 private:
  c10::IValue future_value() const;

  std::shared_ptr<AsyncCall> call_;
  c10::SmallVector<at::Tensor, 1> results_;
  size_t result_rows_ = 1;
  uint64_t sequence_number_ = 0;
  std::atomic<bool> recorder_asks_next_ = false;
};

}  // namespace plait::adapter
