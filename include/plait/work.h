#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "plait/array.h"
#include "plait/export.h"
#include "plait/types.h"

namespace plait {

class Completion;
class GroupHandle;

struct CallbackOptions {
  // For a callback that may block until a later callback has run. Once its thread has been idle for
  // this long, the next callback starts on another thread. Calls that the next callback makes on a
  // group still wait for this one to return.
  std::optional<Seconds> overtaken_after = std::nullopt;
  // If false, the callback only watches: it does not start the timeout of a send or a receive.
  bool starts_timeout = true;
  // The program waits for the callback where Plait cannot see, as in a future. Ranks that wait for
  // this rank meanwhile then blame the ranks that the work waits for.
  bool is_awaited = false;
};

// A call that runs, or has run, on a group. It progresses whether or not anyone waits, also when
// every handle to it is dropped. Safe to use from any thread.
class PLAIT_API Work {
 public:
  // Work that has succeeded.
  Work() = default;

  // Returns when the work has ended, and throws its error. If `timeout` passes first, the work
  // and its group fail with TimeoutError. Either way the arrays are no longer in use.
  void wait(std::optional<Seconds> timeout = std::nullopt) const;

  // Waits at most `duration` and says whether the work has ended. Leaves the work running.
  bool wait_for(Seconds duration) const;

  bool is_completed() const;

  // The ranks of the world that this work waits for right now. If it is queued behind a collective,
  // the ranks which that collective waits for.
  std::vector<Rank> awaited_ranks() const;

  // Null while running and after success.
  std::exception_ptr error() const;

  // Fails the work, and with it the group, with CancelledError. Does nothing once it has ended.
  void cancel() const;

  // Runs `callback` with error() once the work has ended: at once if it has, else on the context's
  // callback thread, in order of completion. It may block and make calls; it must not throw.
  // If this throws, as when no thread can start, the callback never runs. Otherwise it is sure to.
  void then(std::function<void(std::exception_ptr)> callback) const;
  void then(std::function<void(std::exception_ptr)> callback, const CallbackOptions& options) const;

  // After success: the sender of a receive, or the source of a keyed broadcast.
  std::optional<Rank> source() const;

  // After success: the array that a keyed broadcast made for a receiver that passed none.
  std::optional<Array> result() const;

 private:
  friend class GroupHandle;
  Work(std::shared_ptr<GroupHandle> group, std::shared_ptr<Completion> completion);

  std::shared_ptr<GroupHandle> group_;
  std::shared_ptr<Completion> completion_;
};

}  // namespace plait
