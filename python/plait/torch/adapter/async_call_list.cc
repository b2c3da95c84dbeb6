// Tracks a group's unfinished asynchronous calls, so that barriers and shutdown can wait for them.
// `mutex_` guards the map of calls; all waiting is done on a copy, without the lock.

#include "async_call_list.h"

#include <algorithm>
#include <iterator>

namespace plait::adapter {

void AsyncCallList::add(const std::shared_ptr<AsyncCall>& call, bool is_collective) {
  call->is_collective_ = is_collective;
  const ScopedLock lock(mutex_);
  call->number_ = next_number_++;
  calls_.emplace_hint(calls_.end(), call->number_, call);
  call->list_ = shared_from_this();
}

void AsyncCallList::remove(uint64_t number) {
  const ScopedLock lock(mutex_);
  calls_.erase(number);
}

uint64_t AsyncCallList::cursor() const {
  const ScopedLock lock(mutex_);
  return calls_.empty() ? 0 : next_number_;
}

std::vector<std::shared_ptr<AsyncCall>> AsyncCallList::before(uint64_t cursor) const {
  std::vector<std::shared_ptr<AsyncCall>> found;
  const ScopedLock lock(mutex_);
  found.reserve(calls_.size());
  for (const auto& [number, weak] : calls_) {
    if (number >= cursor) break;
    if (std::shared_ptr<AsyncCall> call = weak.lock()) found.push_back(std::move(call));
  }
  return found;
}

void AsyncCallList::settle_before(uint64_t cursor) const {
  for (const std::shared_ptr<AsyncCall>& call : before(cursor)) {
    if (call->is_collective_) call->wait();
  }
}

void AsyncCallList::finish_before(uint64_t cursor) {
  for (const std::shared_ptr<AsyncCall>& call : before(cursor)) {
    if (call->is_collective_) call->await_in_order();
    if (call->is_collective_ || call->has_finished()) remove(call->number_);
  }
}

bool AsyncCallList::have_finished_before(uint64_t cursor) const {
  return std::ranges::all_of(before(cursor), [](const std::shared_ptr<AsyncCall>& call) {
    return !call->is_collective_ || call->has_finished();
  });
}

void AsyncCallList::drain() const {
  for (const std::shared_ptr<AsyncCall>& call : before(cursor())) {
    if (!call->is_collective_) continue;
    if (call->overdue_ && !call->poll()) return;  // The later ones are queued behind it.
    call->await_in_order();
  }
}

std::vector<Rank> AsyncCallList::late_ranks() const {
  std::vector<Rank> late;
  for (const std::shared_ptr<AsyncCall>& call : before(cursor())) {
    if (call->overdue_) std::ranges::copy(call->awaited_ranks(), std::back_inserter(late));
  }
  return late;
}

}  // namespace plait::adapter
