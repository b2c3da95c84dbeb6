#pragma once

#include <plait/guard.h>
#include <plait/mutex.h>

#include <map>
#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "errors.h"

namespace plait::adapter {

// Whether the calling thread runs a backward pass.
bool is_in_backward();

// The guard of one default process group, from its creation to its destruction, and what it knows
// of PyTorch's groups and streams. Safe on any thread. `mutex_` guards those two lists.
class GuardSession {
 public:
  // One backend of one process group. A group's backends order their calls independently.
  struct Target {
    std::shared_ptr<guard::WatchedGroup> group;  // Null if the guard cannot watch it.
    int member = 0;
    int size = 0;
    bool ignores_tags = false;
  };

  GuardSession(const ContextOptions& context, guard::Mode mode);

  // Null if there is none, as in a forked child.
  static std::shared_ptr<GuardSession> current();
  static void make_current(std::shared_ptr<GuardSession> session);

  guard::Guard& guard() { return guard_; }
  // The first call for a group takes the GIL.
  Target target(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::DeviceType device);
  // The current stream of that device may come to wait for a call.
  void note_stream(c10::Device device);

  // Calls `function`, and throws the guard's errors as PyTorch's.
  template <typename Function>
  static auto raising(const Function& function) {
    try {
      return function();
    } catch (const Error& error) {
      std::rethrow_exception(backend_error(error.what()));
    }
  }
  void check(const guard::RecordPtr& call) {
    raising([&] { guard_.check(call); });
  }
  // For a catch block around a backend's call. Returns the guard's report as an exception, if it
  // has one, and else the backend's own.
  std::exception_ptr explain(const guard::RecordPtr& call, guard::Stage stage);

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10d::ProcessGroup> group;  // Keeps its address from being reused.
    Target target;
  };
  using Key = std::pair<const c10d::ProcessGroup*, c10::DeviceType>;

  Entry describe(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::DeviceType device);
  void abort(uint64_t id);
  std::function<bool()> mark_streams();

  Mutex mutex_;
  std::map<Key, Entry> entries_ PLAIT_GUARDED_BY(mutex_);
  std::vector<c10::Stream> streams_ PLAIT_GUARDED_BY(mutex_);
  guard::Guard guard_;  // Last, since its threads use the rest.
};

}  // namespace plait::adapter
