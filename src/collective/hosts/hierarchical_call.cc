// The steps of a call between hosts that run among one host's members, in their shared memory.
// Callers hold the event loop's lock, which guards all that a HierarchicalCall refers to.

#include "collective/hosts/hierarchical_call.h"

namespace plait {

Coroutine<bool> HierarchicalCall::on_host(Call part) const {
  co_return co_await attempt_on_host(context, part, sequence);
}

Coroutine<bool> HierarchicalCall::broadcast_on_host(int local_root, DataType type,
                                                    Region data) const {
  if (alone_on_host()) co_return true;
  Call part(Operation::broadcast);
  part.type = type;
  part.root = local_root;
  part.data = data;
  co_return co_await attempt_on_host(context, part, sequence);
}

}  // namespace plait
