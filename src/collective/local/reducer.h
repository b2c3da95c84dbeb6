#pragma once

#include <algorithm>
#include <vector>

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
// the call may use it, except that the pool's threads use run_kernel() too.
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

  // Runs the kernel on `chunk` of the inputs and outputs, in pieces of at least `grain_bytes`.
  void run_kernel_on_pool(std::span<const void* const> inputs, std::span<void* const> outputs,
                          Chunk chunk, size_t grain_bytes) const {
    context.pool.parallel_for(chunk.size, grain_bytes, [&](size_t begin, size_t end) {
      std::vector<const void*> from(inputs.begin(), inputs.end());
      std::vector<void*> to(outputs.begin(), outputs.end());
      const size_t offset = chunk.start + begin;
      for (const void*& input : from) input = static_cast<const std::byte*>(input) + offset;
      for (void*& output : to) output = static_cast<std::byte*>(output) + offset;
      run_kernel(from, to, end - begin);
    });
  }

  // These two are for staged data, and use the pool if the call is large.
  void reduce_staged(std::span<void* const> outputs, size_t size_bytes) const {
    if (!uses_pool) return run_kernel(context.inputs, outputs, size_bytes);
    // A piece is read once from each member.
    const size_t grain_bytes = divide_up(context.tuning.pool_grain_bytes, size);
    run_kernel_on_pool(context.inputs, outputs, {0, size_bytes},
                       round_up(grain_bytes, kChunkAlignmentBytes));
  }
  struct Copy {
    std::byte* to = nullptr;
    const std::byte* from = nullptr;
    size_t size_bytes = 0;
  };
  // Makes `count` copies of at most `stride` bytes each. `copy_of(index)` describes one.
  template <typename CopyOf>
  void copy_all(size_t count, size_t stride, CopyOf copy_of) const {
    const auto copy_range = [&](size_t begin, size_t end) {
      for (size_t index = begin / stride; index * stride < end; ++index) {
        const Copy copy = copy_of(index);
        const size_t first = std::max(begin, index * stride) - index * stride;
        const size_t last = std::min(end - index * stride, copy.size_bytes);
        if (first < last) copy_bytes(copy.to + first, copy.from + first, last - first);
      }
    };
    if (!uses_pool) {
      for (size_t index = 0; index < count; ++index) {
        const Copy copy = copy_of(index);
        copy_bytes(copy.to, copy.from, copy.size_bytes);
      }
      return;
    }
    context.pool.parallel_for(count * stride, context.tuning.pool_grain_bytes, copy_range);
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
    reduce_staged(outputs, size_bytes);
  }

  CollectiveContext& context;
  const Call& call;
  Workspace& workspace = context.workspace;
  const MemberIndex self = workspace.self();
  const int size = workspace.size();
  const size_t element_bytes = size_bytes(call.type);
  const bool scatters = call.operation == Operation::reduce_scatter;
  const bool uses_pool = context.pool.size() > 1 && call.size_bytes() >= context.tuning.pool_bytes;
  const ReduceKernel kernel = find_reduce_kernel(call.type, call.reduction.op, context.tuning.isa);
};

}  // namespace plait
