// all_reduce, reduce and reduce_scatter among the members of one host, and the choice of their
// algorithm. To stage data is to copy it into the workspace, the memory that those members share. A
// call's state lives in its coroutine, which one thread at a time runs. Members synchronise only by
// the workspace's steps, in which each publishes a buffer and waits for all the others.
//
// The first step compares the members' calls. A coroutine here returns false only if they differ. A
// small call stages its data in that step, and takes no other. In the first step of a larger one,
// each member says whether its array lies in shared memory. If all do, the members reduce directly
// in those arrays. Otherwise they stage the data in rounds. Below, n is the number of members.

#include <vector>

#include "collective/local/direct_reduction.h"
#include "collective/local/reducer.h"

namespace plait {
namespace {

// Every member stages a whole chunk of its array, and each that gets the result reduces all of it.
// One step a round; each receiver reads n - 1 times the data.
struct WholeChunks : Reducer {
  using Reducer::Reducer;

  size_t rounds() const { return divide_up(whole().size, chunk_bytes); }

  void stage(size_t round) const {
    if (call.root == self) return;  // Nobody else reads the root's values.
    const Chunk chunk = whole().at(round, chunk_bytes);
    copy_all(1, chunk.size, [&](size_t) {
      return Copy{workspace.send_buffer(chunk.size), call.data.data + chunk.start, chunk.size};
    });
  }

  void reduce(size_t round) const {
    if (!gets_result(self)) return;
    const Chunk chunk = whole().at(round, chunk_bytes);
    std::byte* const own = call.data.data + chunk.start;
    reduce_peer_buffers(own, own, chunk.size, chunk.size, [](MemberIndex) { return size_t{0}; });
  }

  size_t chunk_bytes = workspace.slot_bytes();
};

// For reduce_scatter: every member stages a chunk of each other member's part, and reduces its own.
// One step a round; each member stages and reads (n - 1) / n of its input.
struct ScatteredChunks : Reducer {
  using Reducer::Reducer;

  size_t rounds() const { return largest_bytes == 0 ? 0 : divide_up(largest_bytes, chunk_bytes); }

  void stage(size_t round) const {
    std::byte* const buffer = workspace.send_buffer(chunk_bytes * peers);
    copy_all(size - 1, chunk_bytes, [&](size_t index) {
      const MemberIndex member = peer_at(self, index);
      const Chunk chunk = chunk_for(member, round);
      return Copy{buffer + index * chunk_bytes, call.sends[member].data + chunk.start, chunk.size};
    });
  }

  void reduce(size_t round) const {
    const Chunk chunk = chunk_for(self, round);
    reduce_peer_buffers(call.receives[self].data + chunk.start, call.sends[self].data + chunk.start,
                        chunk.size, chunk_bytes * peers,
                        [&](MemberIndex member) { return peer_index(member, self) * chunk_bytes; });
  }

  Chunk chunk_for(MemberIndex member, size_t round) const {
    return Chunk{0, call.sends[member].count * element_bytes}.at(round, chunk_bytes);
  }

  const size_t largest_bytes = largest_count(call.sends) * element_bytes;
  const size_t peers = std::max(size - 1, 1);
  const size_t chunk_bytes =
      std::min(largest_bytes, round_down(workspace.slot_bytes() / peers, kChunkAlignmentBytes));
};

// Each member owns a slice of each round. The others stage their values of that slice. The owner
// reduces them and writes the result back over what it read, which is in the others' send buffers.
// They fetch it from there two rounds later, just before they fill that buffer again. One step a
// round, and one more; each member stages, and fetches, (n - 1) / n of the data.
struct OwnedSlices : Reducer {
  using Reducer::Reducer;

  size_t rounds() const { return divide_up(whole().size, slice_bytes * size); }

  void stage(size_t round) const {
    copy_other_slices(round, [&](std::byte* staged, Chunk slice) {
      return Copy{staged, call.data.data + slice.start, slice.size};
    });
  }

  void reduce(size_t round) const {
    const Chunk slice = slice_of(self, round);
    size_t outputs = 0;
    for (MemberIndex member = 0; member < size; ++member) {
      std::byte* const values = member == self ? call.data.data + slice.start
                                               : workspace.peer_buffer(member, slot_bytes) +
                                                     peer_index(member, self) * slice_bytes;
      context.inputs[member] = values;
      if (gets_result(member)) context.outputs[outputs++] = values;
    }
    reduce_staged(std::span(context.outputs).first(outputs), slice.size);
  }

  void fetch(size_t round) const {
    if (!gets_result(self)) return;
    copy_other_slices(round, [&](const std::byte* staged, Chunk slice) {
      return Copy{call.data.data + slice.start, staged, slice.size};
    });
  }

  Chunk slice_of(MemberIndex member, size_t round) const {
    return whole().at(round, slice_bytes * size).slice(member, size);
  }

  // `copy_of` gets each other member's slice, and its place in this member's send buffer.
  template <typename CopyOf>
  void copy_other_slices(size_t round, CopyOf copy_of) const {
    std::byte* const buffer = workspace.send_buffer(slot_bytes);
    copy_all(size - 1, slice_bytes, [&](size_t index) {
      return copy_of(buffer + index * slice_bytes, slice_of(peer_at(self, index), round));
    });
  }

  const size_t slot_bytes = workspace.slot_bytes();
  const size_t slice_bytes = size <= 2 ? std::min(context.tuning.pair_bytes, slot_bytes)
                                       : round_down(slot_bytes / (size - 1), kChunkAlignmentBytes);
};

template <typename Chunks>
Coroutine<bool> reduce_in_rounds(Chunks chunks) {
  for (size_t round = 0; round < chunks.rounds(); ++round) {
    chunks.stage(round);
    co_await chunks.workspace.step();
    chunks.reduce(round);
  }
  co_return true;
}

Coroutine<bool> reduce_owned_slices(OwnedSlices slices) {
  const size_t rounds = slices.rounds();
  for (size_t round = 0; round < rounds + 2; ++round) {
    if (round >= 2) slices.fetch(round - 2);
    if (round < rounds) slices.stage(round);
    if (round <= rounds) co_await slices.workspace.step();
    if (round < rounds) slices.reduce(round);
  }
  co_return true;
}

Coroutine<bool> reduce_by_staging(CollectiveContext& context, const Call& call) {
  if (has_parts(call.operation)) return reduce_in_rounds(ScatteredChunks(context, call));
  if (call.root == kNoRoot || context.workspace.size() != 2) {
    return reduce_owned_slices(OwnedSlices(context, call));
  }
  // With one sender and one receiver, staging and reducing already share the work equally.
  WholeChunks chunks(context, call);
  chunks.chunk_bytes = std::min(context.tuning.move_bytes, chunks.chunk_bytes);
  return reduce_in_rounds(chunks);
}

Coroutine<bool> reduce_large(CollectiveContext& context, const Call& call) {
  // What each member publishes in the first step.
  struct Announcement {
    SharedBuffer buffer;  // Empty unless its input lies in shared memory.
    double factor;        // For premul_sum.
  };
  const Reducer reducer(context, call);
  Workspace& workspace = context.workspace;
  SharedInputGuard shared_input(reducer);
  Announcement announcement{shared_input.buffer(), call.reduction.factor};
  std::memcpy(workspace.send_buffer(sizeof(announcement)), &announcement, sizeof(announcement));
  co_await workspace.step();
  if (!workspace.agreed()) {
    shared_input.end();
    co_return false;
  }
  std::vector<SharedBuffer> buffers(workspace.size());
  for (MemberIndex member = 0; member < workspace.size(); ++member) {
    std::memcpy(&announcement, workspace.peer_buffer(member, sizeof(announcement)),
                sizeof(announcement));
    buffers[member] = announcement.buffer;
    context.factors[member] = announcement.factor;
  }
  if (can_reduce_directly(reducer, buffers)) {
    co_await reduce_directly(reducer, buffers);
    shared_input.end();
  } else {
    shared_input.end();
    co_await reduce_by_staging(context, call);
  }
  co_return true;
}

template <typename Chunks>
Coroutine<bool> reduce_small(CollectiveContext& context, const Call& call) {
  const Chunks chunks(context, call);
  chunks.stage(0);
  co_await context.workspace.step();
  if (!context.workspace.agreed()) co_return false;
  chunks.reduce(0);
  co_return true;
}

}  // namespace

Coroutine<bool> run_reduction(CollectiveContext& context, const Call& call) {
  const bool scatters = call.operation == Operation::reduce_scatter;
  const size_t count = scatters ? largest_count(call.sends) : call.data.count;
  const size_t limit_bytes =
      std::min(context.tuning.one_step_bytes, context.workspace.slot_bytes() / 2);
  // premul_sum needs the members' factors, which only the first step of a large call carries.
  if (count * size_bytes(call.type) > limit_bytes / context.workspace.size() ||
      call.reduction.op == ReduceOp::premul_sum) {
    return reduce_large(context, call);
  }
  if (scatters) return reduce_small<ScatteredChunks>(context, call);
  return reduce_small<WholeChunks>(context, call);
}

}  // namespace plait
