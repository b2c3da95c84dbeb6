#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/runtime.h"

namespace plait {

// The state behind one Context: its groups and its engine. Several contexts of a process may share
// a Runtime, which closes when the last of them does. Every handle of a context's groups keeps its
// ContextCore alive.
//
// Any thread may call it. The event loop's lock guards `groups_`, and the functions take that
// themselves.
class ContextCore {
 public:
  // The first context of a runtime (`is_first`) starts open. Any other starts closed, until
  // open_sibling() has added it to the runtime's count of open contexts.
  ContextCore(std::shared_ptr<Runtime> runtime, std::shared_ptr<ContextServices> services,
              bool is_first);
  ContextCore(const ContextCore&) = delete;
  ContextCore& operator=(const ContextCore&) = delete;
  ~ContextCore();

  // A new context on the same runtime. Null if the runtime has closed, or is a parent process's.
  std::shared_ptr<ContextCore> open_sibling() const;

  Runtime& runtime() const { return *runtime_; }
  const GroupServices& services() const { return services_->services; }
  // Records a new group, or closes it at once if the context is closed.
  void add(const std::shared_ptr<GroupCore>& group) noexcept;

  // Throws CancelledError if the context is closed. May be called with the loop's lock.
  void require_open() const;
  // Closes this context's groups and engine, or the whole runtime if no other context is open.
  void close();

 private:
  const std::shared_ptr<Runtime> runtime_;
  const std::shared_ptr<ContextServices> services_;
  std::atomic<bool> closed_;
  std::vector<std::weak_ptr<GroupCore>> groups_;
};

}  // namespace plait
