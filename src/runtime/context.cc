// The public Context's small methods, which forward to its ContextCore and the process's Runtime.
// joining.cc has its constructors, and syncs.cc its syncs. A Context's own members never change, so
// they need no lock. Behind them, whether the context is closed is an atomic flag, and the event
// loop's lock guards its groups and the runtime's shared memory. The functions called here take
// that lock themselves.

#include "plait/context.h"

#include "runtime/group_handle.h"

namespace plait {

Array Context::empty(const std::vector<int64_t>& shape, DataType type) const {
  GroupHandle::original(world_).context()->require_open();
  std::shared_ptr<void> memory = runtime_->allocate(Array(nullptr, type, shape).size_bytes());
  return Array(memory.get(), type, shape).set_owner(memory);
}

Pool& Context::pool() const { return runtime_->stack().pool(); }

Engine& Context::engine() const { return GroupHandle::original(world_).core().services().engine; }

const std::string& Context::leader_ip() const { return runtime_->leader_ip(); }

bool Context::joined() const { return GroupHandle::original(world_).context()->joined(); }

void Context::close() const { GroupHandle::original(world_).context()->close(); }

Seconds default_timeout() { return Settings::from_environment().timeout; }

const char* version() { return PLAIT_VERSION; }

}  // namespace plait
