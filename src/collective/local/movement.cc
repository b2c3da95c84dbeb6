// broadcast, all_gather, gather, scatter and all_to_all among the members of one host. A call's
// state lives in its coroutine, which one thread at a time runs. The members share a workspace
// (workspace.h), and synchronise only by its steps, in which each publishes a buffer and waits for
// all the others.
//
// In each step a sender stages (copies into the workspace) one chunk, while receivers copy out the
// chunk before. So each byte is copied twice, on two cores and within the cache. A sender with one
// array for all readers stages it once. The number of steps is the largest part (what one member
// sends to another) divided by the chunk size, and at least one.

#include "collective/algorithms.h"
#include "collective/chunk.h"
#include "collective/local/peer_reads.h"
#include "kernels/copy.h"

namespace plait {
namespace {

class Movement {
 public:
  Movement(CollectiveContext& context, const Call& call)
      : workspace_(context.workspace), tuning_(context.tuning), call_(call) {
    size_t received = 0;
    for (MemberIndex member = 0; member < workspace_.size(); ++member) {
      received += part_from(member).count;
      if (part_for(member).count >= largest_.count) largest_ = part_for(member);
    }
    streaming_ = received * element_bytes_ >= tuning_.streaming_bytes;
  }

  // Copies what this member sends in that round into its send buffer.
  void stage(size_t round) const {
    const size_t stride = stride_for(largest_.count);
    std::byte* const buffer = workspace_.send_buffer(stride * chunks_);
    if (!chunk_per_reader_) {
      const bool has_readers = workspace_.size() > 1 && (is_broadcast_ || call_.root != self_);
      if (has_readers) stage_part(buffer, largest_, round);
      return;
    }
    for (MemberIndex member = 0; member < workspace_.size(); ++member) {
      if (member == self_) continue;
      stage_part(buffer + peer_index(self_, member) * stride, part_for(member), round);
    }
  }

  // Follows the round's step: copies what this member receives into its output.
  void collect(size_t round) const {
    for (MemberIndex member = 0; member < workspace_.size(); ++member) {
      const Region part = part_from(member);
      const Chunk chunk = chunk_of(part, round);
      if (chunk.size == 0) continue;
      const std::byte* source = nullptr;
      if (member == self_) {
        source = part_for(self_).data + chunk.start;
      } else {
        const size_t stride = stride_for(workspace_.extent(member).count);
        source = workspace_.peer_buffer(member, stride * chunks_);
        if (chunk_per_reader_) source += peer_index(member, self_) * stride;
      }
      if (streaming_ && source != part.data + chunk.start) {
        copy_streaming(part.data + chunk.start, source, chunk.size);
      } else {
        copy_bytes(part.data + chunk.start, source, chunk.size);
      }
    }
  }

  // Follows the first step, which has published each member's largest part.
  size_t rounds() const {
    return divide_up(workspace_.summary().extent.count * element_bytes_, chunk_bytes_);
  }

 private:
  Region part_for(MemberIndex member) const {
    if (!is_broadcast_) return call_.sends[member];
    return call_.root == self_ ? call_.data : Region{};
  }
  Region part_from(MemberIndex member) const {
    if (!is_broadcast_) return call_.receives[member];
    return member == call_.root && member != self_ ? call_.data : Region{};
  }
  // The distance between the chunks in the buffer of a sender whose largest part has that count.
  size_t stride_for(size_t largest) const {
    return std::min(largest * element_bytes_, chunk_bytes_);
  }
  Chunk chunk_of(Region part, size_t round) const {
    return Chunk{0, part.count * element_bytes_}.at(round, chunk_bytes_);
  }
  void stage_part(std::byte* staged, Region part, size_t round) const {
    const Chunk chunk = chunk_of(part, round);
    copy_bytes(staged, part.data + chunk.start, chunk.size);
  }

  Workspace& workspace_;
  const Tuning& tuning_;
  const Call& call_;
  const MemberIndex self_ = workspace_.self();
  const size_t element_bytes_ = size_bytes(call_.type);
  const bool is_broadcast_ = call_.operation == Operation::broadcast;
  // Whether a sender stages a chunk for each reader, rather than one for all.
  const bool chunk_per_reader_ =
      call_.operation == Operation::scatter || call_.operation == Operation::all_to_all;
  // How many chunks a send buffer holds.
  const size_t chunks_ = chunk_per_reader_ ? std::max(workspace_.size() - 1, 1) : 1;
  const size_t chunk_bytes_ = std::min(
      tuning_.move_bytes, round_down(workspace_.slot_bytes() / chunks_, kChunkAlignmentBytes));
  Region largest_;          // Of the parts that this member sends.
  bool streaming_ = false;  // Whether stores to the output bypass the cache.
};

}  // namespace

// Returns false, with no output touched, if the members have not all made the same call.
Coroutine<bool> run_movement(CollectiveContext& context, const Call& call) {
  const Movement movement(context, call);
  // Peers may read large parts straight from the sender's array instead, but only if every member
  // offers its parts for that.
  PeerReads reads(context, call);
  if (!reads.offered()) movement.stage(0);
  co_await context.workspace.step();
  const bool agreed = context.workspace.agreed();
  const int offers = agreed ? reads.offers() : 0;
  if (offers == context.workspace.size()) {
    const bool done = co_await reads.read_all();
    if (done) co_return true;
  }
  reads.end();
  if (!agreed) co_return false;
  // Those that offered their parts have staged nothing, so all members take the first round again.
  if (offers > 0) {
    movement.stage(0);
    co_await context.workspace.step();
  }
  const size_t rounds = movement.rounds();
  movement.collect(0);
  for (size_t round = 1; round < rounds; ++round) {
    movement.stage(round);
    co_await context.workspace.step();
    movement.collect(round);
  }
  co_return true;
}

}  // namespace plait
