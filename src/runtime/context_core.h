#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/runtime.h"

namespace plait {

class GroupHandle;

// What a process needs to let its job grow, or to come back to it. It never changes.
struct JoinSettings {
  JoinAddress address;  // Without a text on a worker that leaves newcomers to its controller.
  Settings settings;
  CallerHooks hooks;
};

// The state behind one Context: its groups and its engine. Several contexts of a process may share
// a Runtime, which closes when the last of them does. Every handle of a context's groups keeps its
// ContextCore alive.
//
// Each time that the job grows, the process gets another ContextCore on a new Runtime. The program
// sees only the first, the origin. The later ones borrow its engine, and close with it.
//
// Any thread may call it. The event loop's lock guards `groups_`, `grown_` and `latest_world_`, and
// the functions take that themselves.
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

  // These two are called before another thread can use the context. `origin` is null for the
  // process's first context. Throws Error if the port for newcomers is taken.
  void take_newcomers(std::shared_ptr<const JoinSettings> settings,
                      std::shared_ptr<ContextCore> origin);
  void mark_as_joined(JoinPurpose purpose) { joined_as_ = purpose; }

  // Null if the job takes no newcomers.
  const std::shared_ptr<const JoinSettings>& join_settings() const { return join_settings_; }
  // Nothing unless the process came to this runtime as a newcomer.
  std::optional<JoinPurpose> joined_as() const { return joined_as_; }
  bool joined() const { return joined_as_.has_value(); }
  static std::shared_ptr<ContextCore> origin_of(const std::shared_ptr<ContextCore>& context) {
    return context->origin_ ? context->origin_ : context;
  }

  // The rest is for an origin.
  static Inheritance inheritance(const std::shared_ptr<ContextCore>& origin);
  // Records a context that has borrowed the engine. Throws CancelledError if this one is closed.
  void adopt(const std::shared_ptr<ContextCore>& grown);
  void set_latest_world(std::weak_ptr<GroupHandle> world);
  // The group to which the job has last grown. Nothing if it never has; null if that group is gone.
  std::optional<std::shared_ptr<GroupHandle>> latest_world() const;

 private:
  void close_grown();

  std::shared_ptr<ContextCore> origin_;
  const std::shared_ptr<Runtime> runtime_;
  const std::shared_ptr<ContextServices> services_;
  std::atomic<bool> closed_;
  std::vector<std::weak_ptr<GroupCore>> groups_;
  std::shared_ptr<const JoinSettings> join_settings_;
  std::optional<JoinPurpose> joined_as_;
  std::vector<std::weak_ptr<ContextCore>> grown_;
  std::optional<std::weak_ptr<GroupHandle>> latest_world_;
};

}  // namespace plait
