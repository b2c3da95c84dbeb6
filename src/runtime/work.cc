#include "plait/work.h"

#include "runtime/group_handle.h"

namespace plait {

Work::Work(std::shared_ptr<GroupHandle> group, std::shared_ptr<Completion> completion)
    : group_(std::move(group)), completion_(std::move(completion)) {}

void Work::wait(std::optional<Seconds> timeout) const {
  if (completion_) group_->wait(*completion_, timeout);
}

bool Work::wait_for(Seconds duration) const {
  return !completion_ || group_->wait_for(*completion_, duration);
}

bool Work::is_completed() const {
  return !completion_ || completion_->done.load(std::memory_order_acquire);
}

std::vector<Rank> Work::awaited_ranks() const {
  return completion_ ? group_->awaited_ranks(*completion_) : std::vector<Rank>();
}

std::exception_ptr Work::error() const {
  if (!completion_ || !is_completed() || !completion_->failure) return nullptr;
  completion_->reported = true;
  return completion_->error();
}

void Work::cancel() const {
  if (completion_) group_->cancel(*completion_);
}

void Work::then(std::function<void(std::exception_ptr)> callback) const {
  then(std::move(callback), {});
}

void Work::then(std::function<void(std::exception_ptr)> callback,
                const CallbackOptions& options) const {
  if (options.overtaken_after) require_timeout(*options.overtaken_after);
  if (!completion_) return callback(nullptr);
  group_->then(*completion_, std::move(callback), options);
}

std::optional<Rank> Work::source() const {
  if (!completion_ || !is_completed() || completion_->failure) return std::nullopt;
  return completion_->source;
}

std::optional<Array> Work::result() const {
  if (!completion_ || !is_completed() || completion_->failure) return std::nullopt;
  return completion_->result;
}

}  // namespace plait
