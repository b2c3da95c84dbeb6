#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "guard_session.h"
#include "version.h"

namespace plait::adapter {

// Marks the calling thread as blocked in a backend's call, for a scope. It borrows `session`.
class BackendWait {
 public:
  BackendWait(GuardSession& session, const guard::RecordPtr& call, bool has_timeout);
  BackendWait(const BackendWait&) = delete;
  BackendWait& operator=(const BackendWait&) = delete;
  ~BackendWait() { session_.guard().end_wait(id_); }

 private:
  GuardSession& session_;
  const uint64_t id_;
};

// A backend's Work, which also tells the guard when the program waits for the call, and when it
// goes on. Any thread may use it; `mutex_` of the base class guards `future_`.
class GuardedWork final : public c10d::Work {
 public:
  struct Call {
    std::shared_ptr<GuardSession> session;
    guard::RecordPtr record;
    c10::Device device;
    bool is_from_any = false;  // A receive from any member.

    void complete(Rank source = guard::kAnyMember) const;
    void complete_unseen() const;
  };

  // The Work of a batch also stands for the batch's `other_calls`.
  GuardedWork(c10::intrusive_ptr<c10d::Work> work, Call call, std::vector<Call> other_calls = {})
      : Work(-1, work->retrieveOpType()),
        work_(std::move(work)),
        call_(std::move(call)),
        other_calls_(std::move(other_calls)) {}

  bool isCompleted() override;
  bool wait(Milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  std::vector<at::Tensor> result() override { return work_->result(); }
  void abort() override { work_->abort(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    return work_->getFutureResult();
  }
#if PLAIT_TORCH_SINCE(2, 16)
  bool hasFutureResult() const override { return work_->hasFutureResult(); }
#endif
#if PLAIT_TORCH_SINCE(2, 14)
  Milliseconds getTimeout() const override { return work_->getTimeout(); }
#endif
  float getDuration() const override { return work_->getDuration(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }

 private:
  void complete();

  const c10::intrusive_ptr<c10d::Work> work_;
  const Call call_;
  const std::vector<Call> other_calls_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace plait::adapter
