// The reduce-scatter and the all-gather among hosts' leaders (each host's first member). A buffer
// has one block for each host, and each round sends a run of blocks to the leader some distance
// ahead or behind on a ring of hosts. It has no lasting state, and whoever polls its coroutines
// holds the event loop's lock.

#include "collective/hosts/block_exchange.h"

#include <algorithm>

namespace plait {
namespace {

// The count of hosts, halved (rounding up) again and again down to 1. Round r, counted from 1,
// pairs hosts that are distances[r] apart.
std::vector<int> distances(int hosts) {
  std::vector<int> list = {hosts};
  while (list.back() > 1) list.push_back((list.back() + 1) / 2);
  return list;
}

// The ring of hosts and their blocks. Hosts and blocks are given as offsets from this host.
class Ring {
 public:
  Ring(const HierarchicalCall& collective, const Blocks& blocks)
      : topology_(collective.topology), streams_(collective.streams), blocks_(blocks) {}

  // These two take the blocks from `first` up to, but without, `end`.
  void send(int to, int first, int end) const {
    for (const auto run : runs(first, end)) streams_.send(leader_at(to), run);
  }
  void receive(int from, int first, int end, const Partials* partials) const {
    for (const auto run : runs(first, end)) streams_.receive(leader_at(from), run, partials);
  }

 private:
  int host_at(int offset) const {
    return (topology_.own_host() + offset + topology_.host_count()) % topology_.host_count();
  }
  MemberIndex leader_at(int offset) const { return topology_.leader(host_at(offset)); }

  // The memory of those blocks. The second span is empty unless they wrap around the buffer's end.
  std::array<std::span<std::byte>, 2> runs(int first, int end) const {
    const int start = host_at(first);
    const int stop = start + end - first;
    const auto run = [&](int from, int to) {
      return std::span(blocks_.data + blocks_.starts[from], blocks_.data + blocks_.starts[to]);
    };
    return {run(start, std::min(stop, topology_.host_count())),
            run(0, std::max(stop - topology_.host_count(), 0))};
  }

  const Topology& topology_;
  LeaderStreams& streams_;
  const Blocks& blocks_;
};

}  // namespace

Coroutine<bool> combine_blocks(const HierarchicalCall& collective, const Blocks& blocks,
                               const Partials& partials) {
  const Ring ring(collective, blocks);
  const std::vector<int> rounds = distances(collective.topology.host_count());
  for (size_t round = 1; round < rounds.size(); ++round) {
    const int held = rounds[round - 1];
    const int kept = rounds[round];
    ring.receive(-kept, 0, held - kept, &partials);
    ring.send(kept, kept, held);
    co_await collective.streams.complete();
  }
  co_return true;
}

Coroutine<bool> share_blocks(const HierarchicalCall& collective, const Blocks& blocks) {
  const Ring ring(collective, blocks);
  const std::vector<int> rounds = distances(collective.topology.host_count());
  for (size_t round = rounds.size() - 1; round > 0; --round) {
    const int held = rounds[round];
    const int wanted = rounds[round - 1];
    ring.receive(held, held, wanted, /*partials=*/nullptr);
    ring.send(-held, 0, wanted - held);
    co_await collective.streams.complete();
  }
  co_return true;
}

Coroutine<bool> both(Coroutine<bool> first, Coroutine<bool> second) {
  const auto advance = [&] {
    const bool first_moved = !first.done() && first.poll();
    const bool second_moved = !second.done() && second.poll();
    return first_moved || second_moved;
  };
  advance();
  while (!first.done() || !second.done()) {
    co_await Until(advance);
    // Rethrow at once: a coroutine that has thrown would leave the other waiting for good.
    if (first.done()) first.result();
    if (second.done()) second.result();
  }
  co_return first.result() && second.result();
}

}  // namespace plait
