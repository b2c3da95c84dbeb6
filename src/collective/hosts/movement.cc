// The collectives that only move data, in a group that spans hosts: broadcast, all_gather, gather,
// scatter and all_to_all. The members have already agreed on the call. The state of a call lives in
// its coroutine, and whoever polls that holds the event loop's lock. The coroutines always return
// true.
//
// A host's leader is its first member, and a part is what one member sends to another. Broadcast
// and AllGather cut the data into segments, which run_in_segments() takes through collect() within
// the host, exchange() between hosts, and spread() within the host.

#include <algorithm>

#include "collective/hosts/block_exchange.h"
#include "collective/hosts/segments.h"

namespace plait {
namespace {

// Segments flow from the root down a tree of hosts. In each host one member relays them: the root
// in its own host, and the leader in the others. With at least as many segments as hosts the tree
// is a chain, so that no host sends the data twice. Otherwise it is binary, and log2(hosts) deep.
class Broadcast : HierarchicalCall {
 public:
  explicit Broadcast(const HierarchicalCall& collective) : HierarchicalCall(collective) {}

  size_t segments() const { return divide_up(whole_.size, context.tuning.relay_bytes); }

  // No segment waits for an answer, so the stream's window alone keeps the path full.
  static size_t depth() { return 1; }

  static Coroutine<bool> collect(size_t /*segment*/) { co_return true; }

  Coroutine<bool> exchange(size_t segment) const {
    if (relay_at(position_) != self) co_return true;
    LeaderStreams& streams = lanes[0];
    if (position_ > 0) {
      streams.receive(relay_at((position_ - 1) / fan_out_), data(segment));
      co_await streams.complete();
    }
    const int end = std::min((position_ + 1) * fan_out_ + 1, hosts_);
    for (int child = position_ * fan_out_ + 1; child < end; ++child) {
      streams.send(relay_at(child), data(segment));
    }
    co_return co_await streams.complete();
  }

  Coroutine<bool> spread(size_t segment) const {
    return broadcast_on_host(topology.local_index(relay_at(position_)), DataType::uint8,
                             {data(segment).data(), data(segment).size()});
  }

 private:
  MemberIndex relay_at(int position) const {
    return position == 0 ? call.root : topology.leader((root_host_ + position) % hosts_);
  }
  std::span<std::byte> data(size_t segment) const {
    const Chunk chunk = whole_.at(segment, context.tuning.relay_bytes);
    return {call.data.data + chunk.start, chunk.size};
  }

  const Chunk whole_{0, call.data.count * size_bytes(call.type)};
  const int hosts_ = topology.host_count();
  const int root_host_ = topology.host_of(call.root);
  // This host's position in the tree, which is numbered like a heap from the root's host.
  const int position_ = (topology.own_host() - root_host_ + hosts_) % hosts_;
  const int fan_out_ = std::cmp_less(segments(), hosts_) ? 2 : 1;
};

// A segment has a chunk of every member's part, in the order of their hosts. Each leader gathers
// its host's chunks, swaps them with the other leaders, and broadcasts the segment in its host. So
// each byte reaches each other host once.
class AllGather : HierarchicalCall {
 public:
  explicit AllGather(const HierarchicalCall& collective) : HierarchicalCall(collective) {
    reserve_staging(segments(), std::min(largest_bytes_, chunk_bytes_) * size);
  }

  size_t segments() const { return divide_up(largest_bytes_, chunk_bytes_); }
  size_t depth() const { return lanes.depth(); }

  Coroutine<bool> collect(size_t segment) const {
    const Chunk own = chunk(self, segment);
    Call part(Operation::gather);
    part.root = 0;
    part.sends.resize(topology.local_members().size());
    part.receives.resize(topology.local_members().size());
    part.sends[0] = {call.sends[self].data + own.start, own.size};
    if (is_leader()) {
      std::byte* next = blocks_of(segment).of(topology.own_host()).data();
      for (const MemberIndex member : topology.local_members()) {
        part.receives[topology.local_index(member)] = {next, chunk(member, segment).size};
        next += chunk(member, segment).size;
      }
    }
    return on_host(std::move(part));
  }

  Coroutine<bool> exchange(size_t segment) const {
    if (!is_leader()) co_return true;
    const Blocks blocks = blocks_of(segment);
    const HostRing ring(topology, lanes.of_segment(segment));
    co_return co_await share_blocks(ring, blocks);
  }

  Coroutine<bool> spread(size_t segment) const {
    std::byte* next = staging[segment];
    if (!alone_on_host()) {
      const Region whole{next, blocks_of(segment).starts.back()};
      co_await broadcast_on_host(/*local_root=*/0, DataType::uint8, whole);
    }
    for (int host = 0; host < topology.host_count(); ++host) {
      for (const MemberIndex member : topology.members(host)) {
        const Chunk part = chunk(member, segment);
        copy_bytes(call.receives[member].data + part.start, next, part.size);
        next += part.size;
      }
    }
    co_return true;
  }

 private:
  Chunk chunk(MemberIndex member, size_t segment) const {
    return Chunk{0, call.receives[member].count * size_bytes(call.type)}.at(segment, chunk_bytes_);
  }
  Blocks blocks_of(size_t segment) const {
    return Blocks::by_host(topology, staging[segment],
                           [&](MemberIndex member) { return chunk(member, segment).size; });
  }

  const size_t largest_bytes_ = largest_count(call.receives) * size_bytes(call.type);
  const size_t chunk_bytes_ =
      round_up(divide_up(context.tuning.segment_bytes, size), kChunkAlignmentBytes);
};

// gather, scatter and all_to_all. No part has two receivers, so each goes straight to its receiver,
// through the host's shared memory or over a stream, and all in one round.
Coroutine<bool> move_parts(const HierarchicalCall& collective) {
  const Topology& topology = collective.topology;
  LeaderStreams& streams = collective.lanes[0];
  const Call& call = collective.call;
  const auto bytes = [&](Region part) {
    return std::span(part.data, part.count * size_bytes(call.type));
  };
  for (int distance = 1; distance < collective.size; ++distance) {
    const MemberIndex member = (collective.self + distance) % collective.size;
    if (topology.host_of(member) == topology.own_host()) continue;
    streams.receive(member, bytes(call.receives[member]));
    streams.send(member, bytes(call.sends[member]));
  }
  if (call.root != kNoRoot && topology.host_of(call.root) != topology.own_host()) {
    return streams.complete();
  }

  Call part(call.operation);
  part.type = call.type;
  if (call.root != kNoRoot) part.root = topology.local_index(call.root);
  for (const MemberIndex member : topology.local_members()) {
    part.sends.push_back(call.sends[member]);
    part.receives.push_back(call.receives[member]);
  }
  return run_both(streams.complete(), collective.on_host(std::move(part)));
}

}  // namespace

Coroutine<bool> move_across_hosts(const HierarchicalCall& collective) {
  switch (collective.call.operation) {
    case Operation::broadcast:
      return run_in_segments(Broadcast(collective));
    case Operation::all_gather:
    case Operation::split:
      return run_in_segments(AllGather(collective));
    default:
      return move_parts(collective);
  }
}

}  // namespace plait
