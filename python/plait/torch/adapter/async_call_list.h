#pragma once

#include <map>

#include "async_call.h"

namespace plait::adapter {

// A group's asynchronous calls that may not have finished, in the order of issue. Barriers and
// shutdown use it to wait for earlier calls. It keeps none of them alive. Any thread may use it:
// `mutex_` guards the list.
class AsyncCallList : public std::enable_shared_from_this<AsyncCallList> {
 public:
  // Call this once `call` has issued all its steps.
  void add(const std::shared_ptr<AsyncCall>& call, bool is_collective);

  // A position behind the calls added so far, or 0 if the list is empty.
  uint64_t cursor() const;
  // Makes the outputs of the collectives before `cursor` final. Their steps must have ended.
  void settle_before(uint64_t cursor) const;
  // The same, and waits for their futures and callbacks.
  void finish_before(uint64_t cursor);
  bool have_finished_before(uint64_t cursor) const;

  // Waits for the collectives, each within its timeout, up to the first that is overdue. A call is
  // overdue once a work.wait(timeout) for it has expired.
  void drain() const;
  // The ranks of the world that overdue calls still wait for.
  std::vector<Rank> late_ranks() const;

 private:
  friend class AsyncCall;

  std::vector<std::shared_ptr<AsyncCall>> before(uint64_t cursor) const;
  void remove(uint64_t number);

  mutable Mutex mutex_;  // Destroy no call while holding it: ~AsyncCall takes it, and the GIL.
  uint64_t next_number_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, std::weak_ptr<AsyncCall>> calls_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::adapter
