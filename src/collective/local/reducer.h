#pragma once

#include "collective/algorithms.h"
#include "collective/chunk.h"
#include "kernels/reduce.h"
#include "kernels/standard_float_mode.h"

namespace plait {

// What the reductions on one host share: facts about the call, and the way to run its kernel. Every
// algorithm gives each element to one kernel call, with the members' values in rank order, so that
// a result depends on neither size nor algorithm.
//
// It borrows the context and the call, and its own fields never change. Only the thread that runs
// the call may use reduce_peer_buffers(), which writes the context's scratch list; the pool's
// threads may use run_kernel() too.
struct Reducer {
  Reducer(CollectiveContext& of_context, const Call& of_call)
      : context(of_context), call(of_call) {}

  // The bytes of the array of an all_reduce or a reduce.
  Chunk whole() const { return {0, call.data.count * element_bytes}; }
  bool gets_result(MemberIndex member) const { return call.root == kNoRoot || call.root == member; }

  // Takes one input for each member, and writes the same result to every output.
  void run_kernel(std::span<const void* const> inputs, std::span<void* const> outputs,
                  size_t size_bytes) const {
    if (size_bytes == 0) return;
    const StandardFloatMode mode;
    kernel({inputs, outputs, size_bytes / element_bytes, context.factors.data()});
  }

  // Follows a Workspace::step(). Reduces `size_bytes` of `own`, and of what each other member has
  // published at `offset(member)` in its buffer, into `output`. `buffer_bytes` is the size that
  // those members passed to send_buffer().
  template <typename Offset>
  void reduce_peer_buffers(std::byte* output, const std::byte* own, size_t size_bytes,
                           size_t buffer_bytes, Offset offset) const {
    for (MemberIndex member = 0; member < size; ++member) {
      context.inputs[member] =
          member == self ? own : workspace.peer_buffer(member, buffer_bytes) + offset(member);
    }
    void* const outputs[] = {output};
    run_kernel(context.inputs, outputs, size_bytes);
  }

  CollectiveContext& context;
  const Call& call;
  Workspace& workspace = context.workspace;
  const MemberIndex self = workspace.self();
  const int size = workspace.size();
  const size_t element_bytes = size_bytes(call.type);
  const bool scatters = call.operation == Operation::reduce_scatter;
  const ReduceKernel kernel = find_reduce_kernel(call.type, call.reduction.op, context.tuning.isa);
};

}  // namespace plait
