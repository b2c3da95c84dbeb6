// Large all_reduce, reduce and reduce_scatter in a group that spans hosts. The members have already
// agreed on the call. The call's state lives in its coroutine, and whoever polls that holds the
// event loop's lock. The coroutines always return true.
//
// The data is cut into segments, which run_in_segments() takes through collect(), exchange() and
// spread(). A host's members reduce a segment into their leader (first member), as partial results:
// values in a form that can be combined again without loss, such as float32 for bfloat16. The
// leaders combine those so that each has one block of the result, and send their blocks to whoever
// gets the result. A leader sends (hosts - 1) / hosts of the partial results, and for all_reduce as
// much of the values again.

#include <algorithm>

#include "collective/hosts/block_exchange.h"
#include "collective/hosts/compressed_blocks.h"
#include "collective/hosts/segments.h"

namespace plait {
namespace {

// What the two algorithms below share. Their chunks count elements, not bytes.
class ReductionStages : protected HierarchicalCall {
 protected:
  explicit ReductionStages(const HierarchicalCall& collective) : HierarchicalCall(collective) {}

  // `count` is the number of the input's elements, and `per_segment` the most in one segment.
  void prepare_compression(size_t count, size_t per_segment) const {
    if (!compresses_ || !is_leader()) return;
    CompressedBlocks::prepare(*this, partials_, count, per_segment);
  }

  // For a leader: leaves in this host's block of `sums` the total over all hosts.
  Coroutine<bool> combine_exactly(const HostRing& ring, const Blocks& sums) const {
    FragmentFormat combined;
    if (partial_bytes_ > value_bytes_ && partials_.type() != DataType::int64) {
      combined.encoding = FragmentFormat::Encoding::trimmed;
    }
    const bool holds_values = partial_bytes_ > value_bytes_ && alone_on_host() &&
                              call.reduction.op != ReduceOp::premul_sum;
    const FragmentFormat own =
        holds_values ? FragmentFormat{FragmentFormat::Encoding::values, call.type} : combined;
    return combine_blocks(ring, sums, partials_, own, combined);
  }

  Coroutine<bool> reduce_to_leader(std::byte* partials, size_t count) const {
    Call part(Operation::reduce);
    part.type = partials_.type();
    part.reduction = partials_.op();
    part.root = 0;
    part.data = {partials, count * partial_bytes_ / size_bytes(part.type)};
    return on_host(std::move(part));
  }

  // Turns partial results into values for `member`. This member's own go to `values`. Another's
  // overwrite the partial results, and are sent from there.
  void deliver(LeaderStreams& streams, std::byte* partials, size_t count, MemberIndex member,
               std::byte* values) const {
    partials_.finish(partials, member == self ? values : partials, count);
    if (member != self) streams.send(member, {partials, count * value_bytes_});
  }

  const bool compresses_ = call.compression != Compression::none;
  const Partials partials_ = make_partials();
  const size_t partial_bytes_ = partials_.partial_bytes();  // Of one element, as is the next.
  const size_t value_bytes_ = partials_.value_bytes();
};

// all_reduce and reduce.
class WholeArray : ReductionStages {
 public:
  explicit WholeArray(const HierarchicalCall& collective) : ReductionStages(collective) {
    if (!in_place_) reserve_staging(segments(), chunk(0).size * partial_bytes_);
    prepare_compression(call.data.count, chunk(0).size);
  }

  size_t segments() const { return divide_up(call.data.count, per_segment_); }
  // A swap overwrites what it sends. With several in flight, the faster leader's data arrives
  // before there is room for it and must be copied aside, which on a short path costs more than it
  // gains.
  size_t depth() const {
    return swaps_whole_segments() && !compresses_ && lanes.is_short() ? 1 : lanes.depth();
  }

  Coroutine<bool> collect(size_t segment) const {
    partials_.prepare(values(segment), partials(segment), chunk(segment).size);
    if (!alone_on_host()) co_await reduce_to_leader(partials(segment), chunk(segment).size);
    co_return true;
  }

  Coroutine<bool> exchange(size_t segment) const {
    const Blocks results = blocks_of(segment, values(segment), value_bytes_);
    const size_t count = chunk(segment).size;
    LeaderStreams& streams = lanes.of_segment(segment);
    const HostRing ring(topology, streams);
    if (is_leader() && compresses_) {
      const Blocks sums = partial_blocks(segment);
      const CompressedBlocks blocks(*this, partials_, sums, segment, chunk(segment).start);
      co_await blocks.combine(ring);
      co_await blocks.share(ring);
      partials_.finish(partials(segment), values(segment), count);
    } else if (is_leader() && swaps_whole_segments()) {
      streams.combine_with(topology.leader(1 - topology.own_host()),
                           {partials(segment), count * partial_bytes_}, partials_);
      co_await streams.complete();
      partials_.finish(partials(segment), values(segment), count);
    } else if (is_leader()) {
      const Blocks sums = partial_blocks(segment);
      co_await combine_exactly(ring, sums);
      const std::span<std::byte> own = sums.of(topology.own_host());
      deliver(streams, own.data(), own.size() / partial_bytes_,
              has_root_ ? MemberIndex(call.root) : self, results.of(topology.own_host()).data());
      if (!has_root_) co_await share_blocks(ring, results);
    }
    for (int host = 0; call.root == self && host < topology.host_count(); ++host) {
      if (topology.leader(host) != self) streams.receive(topology.leader(host), results.of(host));
    }
    co_return co_await streams.complete();
  }

  Coroutine<bool> spread(size_t segment) const {
    const Region result{values(segment), chunk(segment).size};
    if (!has_root_ && !alone_on_host())
      co_await broadcast_on_host(/*local_root=*/0, call.type, result);
    co_return true;
  }

 private:
  // Between two hosts, each leader can send its whole segment and combine all of it. That sends no
  // more bytes, takes one round instead of two, and touches the data while it is in the cache.
  bool swaps_whole_segments() const {
    return topology.host_count() == 2 && !has_root_ && partial_bytes_ == value_bytes_;
  }

  Chunk chunk(size_t segment) const { return Chunk{0, call.data.count}.at(segment, per_segment_); }
  std::byte* values(size_t segment) const {
    return call.data.data + chunk(segment).start * value_bytes_;
  }
  std::byte* partials(size_t segment) const {
    return in_place_ ? values(segment) : staging[segment];
  }
  Blocks partial_blocks(size_t segment) const {
    return blocks_of(segment, partials(segment), partial_bytes_);
  }

  Blocks blocks_of(size_t segment, std::byte* data, size_t element_bytes) const {
    Blocks blocks{data, {}};
    for (int host = 0; host <= topology.host_count(); ++host) {
      blocks.starts.push_back(chunk(segment).size * host / topology.host_count() * element_bytes);
    }
    return blocks;
  }

  const bool has_root_ = call.root != kNoRoot;
  const size_t per_segment_ = context.tuning.segment_bytes / partial_bytes_;
  // Whether the user's array serves as the partial results. A leader overwrites its partial
  // results, so it may use the array only if it gets the result.
  const bool in_place_ =
      partials_.prepares_in_place() && (!is_leader() || !has_root_ || call.root == self);
};

// reduce_scatter. A segment has a chunk of every member's part (the input that is reduced for that
// member), in the order of their hosts.
class ScatteredParts : ReductionStages {
 public:
  explicit ScatteredParts(const HierarchicalCall& collective) : ReductionStages(collective) {
    reserve_staging(segments(), count_before(1) * partial_bytes_);
    prepare_compression(count_before(segments()), count_before(1));
  }

  size_t segments() const { return divide_up(largest_, per_chunk_); }
  size_t depth() const { return lanes.depth(); }

  Coroutine<bool> collect(size_t segment) const {
    size_t count = 0;
    for (int host = 0; host < topology.host_count(); ++host) {
      for (const MemberIndex member : topology.members(host)) {
        const Chunk part = chunk(member, segment);
        partials_.prepare(call.sends[member].data + part.start * value_bytes_,
                          staging[segment] + count * partial_bytes_, part.size);
        count += part.size;
      }
    }
    if (!alone_on_host()) co_await reduce_to_leader(staging[segment], count);
    co_return true;
  }

  Coroutine<bool> exchange(size_t segment) const {
    const Chunk own = chunk(self, segment);
    std::byte* const values = call.receives[self].data + own.start * value_bytes_;
    LeaderStreams& streams = lanes.of_segment(segment);
    if (is_leader()) {
      const Blocks sums = blocks_of(segment);
      const HostRing ring(topology, streams);
      if (compresses_) {
        const CompressedBlocks blocks(*this, partials_, sums, segment, count_before(segment));
        co_await blocks.combine(ring);
      } else {
        co_await combine_exactly(ring, sums);
      }
      std::byte* next = sums.of(topology.own_host()).data();
      for (const MemberIndex member : topology.local_members()) {
        const size_t count = chunk(member, segment).size;
        deliver(streams, next, count, member, values);
        next += count * partial_bytes_;
      }
    } else {
      streams.receive(topology.leader(topology.own_host()), {values, own.size * value_bytes_});
    }
    co_return co_await streams.complete();
  }

  static Coroutine<bool> spread(size_t /*segment*/) { co_return true; }

 private:
  Chunk chunk(MemberIndex member, size_t segment) const {
    return Chunk{0, call.sends[member].count}.at(segment, per_chunk_);
  }
  // The elements of all earlier segments.
  size_t count_before(size_t segment) const {
    size_t count = 0;
    for (const Region& part : call.sends) count += std::min(part.count, segment * per_chunk_);
    return count;
  }
  Blocks blocks_of(size_t segment) const {
    return Blocks::by_host(topology, staging[segment], [&](MemberIndex member) {
      return chunk(member, segment).size * partial_bytes_;
    });
  }

  const size_t largest_ = largest_count(call.sends);
  const size_t per_chunk_ =
      std::max<size_t>(context.tuning.segment_bytes / partial_bytes_ / size, 1);
};

}  // namespace

Coroutine<bool> reduce_across_hosts(const HierarchicalCall& collective) {
  if (has_parts(collective.call.operation)) return run_in_segments(ScatteredParts(collective));
  return run_in_segments(WholeArray(collective));
}

}  // namespace plait
