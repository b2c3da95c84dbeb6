// What the algorithms between hosts share: their buffers, and the steps that run among one host's
// members, in their shared memory. Callers hold the event loop's lock, which guards all that a
// HierarchicalCall refers to.

#include "collective/hosts/hierarchical_call.h"

namespace plait {

void SegmentBuffers::reserve(size_t count, size_t size_bytes) {
  if (size_bytes > size_bytes_) {
    buffers_.clear();
    size_bytes_ = size_bytes;
  }
  while (buffers_.size() < count) {
    buffers_.push_back(std::make_unique_for_overwrite<std::byte[]>(size_bytes_));
  }
  count_ = count;
}

Partials HierarchicalCall::make_partials() const {
  const bool is_exact_pair = size == 2 && call.compression == Compression::none;
  return is_exact_pair ? Partials::of_pair(call.type, call.reduction, context.tuning.isa)
                       : Partials(call.type, call.reduction, size, context.tuning.isa);
}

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
