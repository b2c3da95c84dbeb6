#pragma once

#include <utility>

namespace plait {

// Runs `action` when its scope ends, by return or by exception. A local variable, for one thread.
template <typename Action>
class ScopeExit {
 public:
  explicit ScopeExit(Action action) : action_(std::move(action)) {}
  ScopeExit(ScopeExit&&) = delete;
  ~ScopeExit() { action_(); }

 private:
  Action action_;
};

}  // namespace plait
