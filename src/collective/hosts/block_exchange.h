#pragma once

#include <vector>

#include "collective/chunk.h"
#include "collective/hosts/hierarchical_call.h"

// The building blocks of large calls between hosts. Such a call is cut into segments, and a segment
// into one block for each host. Here the hosts' leaders (each host's first member) exchange blocks,
// and consecutive segments overlap in time. There is no lasting state, and whoever polls these
// coroutines holds the event loop's lock. They borrow their reference arguments. Their result says
// nothing: it is true unless an argument of both() returns false.

namespace plait {

// Adjacent blocks of memory, one for each host.
struct Blocks {
  std::byte* data;
  std::vector<size_t> starts;  // Byte offsets from `data`, by host, and then the end's.

  // Each block holds `bytes_of(member)` for each of the host's members.
  template <typename BytesOf>
  static Blocks by_host(const Topology& topology, std::byte* data, BytesOf bytes_of) {
    Blocks blocks{data, {0}};
    for (int host = 0; host < topology.host_count(); ++host) {
      size_t end = blocks.starts.back();
      for (const MemberIndex member : topology.members(host)) end += bytes_of(member);
      blocks.starts.push_back(end);
    }
    return blocks;
  }

  std::span<std::byte> of(int host) const {
    return {data + starts[host], starts[host + 1] - starts[host]};
  }
};

// These two are for leaders. The hosts form a ring, on which each round halves or doubles the
// distance between partners (a circulant graph). For any count of hosts they take
// ceil(log2(hosts)) rounds, in which a leader sends hosts - 1 blocks in all.

// A reduce-scatter: leaves in this host's block the combination of all leaders' versions of it.
Coroutine<bool> combine_blocks(const HierarchicalCall& collective, const Blocks& blocks,
                               const Partials& partials);
// An all-gather: fills each other host's block with its leader's version.
Coroutine<bool> share_blocks(const HierarchicalCall& collective, const Blocks& blocks);

// Runs two coroutines side by side, and returns whether both returned true.
Coroutine<bool> both(Coroutine<bool> first, Coroutine<bool> second);

// Takes each of `stages.segments()` through three stages: collect() within the host, exchange()
// between hosts, and spread() within the host. While one segment is exchanged, the one before it is
// spread and the one after it is collected.
template <typename Stages>
Coroutine<bool> run_in_segments(Stages stages) {
  const size_t count = stages.segments();
  const auto within_host = [](Stages& of, size_t turn, size_t segments) -> Coroutine<bool> {
    if (turn >= 2) co_await of.spread(turn - 2);
    if (turn < segments) co_await of.collect(turn);
    co_return true;
  };
  for (size_t turn = 0; count > 0 && turn < count + 2; ++turn) {
    Coroutine<bool> work = turn == 0 || turn > count
                               ? within_host(stages, turn, count)
                               : both(stages.exchange(turn - 1), within_host(stages, turn, count));
    co_await work;
  }
  co_return true;
}

}  // namespace plait
