#include "plait/context.h"

#include "runtime/group_handle.h"
#include "runtime/joining.h"
#include "runtime/share.h"
#include "runtime/syncs.h"

namespace plait {

// NOLINTNEXTLINE(performance-unnecessary-value-param): it may come to keep them.
Context::Context(ContextOptions options) : Context(join_job(options)) {}

Context::Context(Group world)
    : runtime_(GroupHandle::of(world).runtime()), world_(std::move(world)) {
  GroupHandle::of(world_).mark_as_world();
}

Context Context::within(const Group& group, const GroupOptions& options) {
  return Context(join_within(group, options));
}

Array Context::empty(const std::vector<int64_t>& shape, DataType type) const {
  Share::of(runtime_).require_open();
  std::shared_ptr<void> memory = runtime_->allocate(Array(nullptr, type, shape).size_bytes());
  Array array(memory.get(), type, shape);
  array.set_owner(std::move(memory));
  return array;
}

Pool& Context::pool() const { return runtime_->node().pool(); }

Engine& Context::engine() const { return GroupHandle::of(world_).engine(); }

void Context::rank_sync(std::optional<Seconds> timeout) const {
  plait::rank_sync(world_, timeout.value_or(world_.timeout()));
}

void Context::cluster_sync(std::optional<Seconds> timeout) const {
  plait::cluster_sync(world_, timeout.value_or(world_.timeout()));
}

const std::string& Context::leader_ip() const { return runtime_->leader_ip(); }

void Context::close() const { Share::of(runtime_).close(); }

Seconds default_timeout() { return Settings::from_environment().timeout; }

const char* version() { return PLAIT_VERSION; }

}  // namespace plait
