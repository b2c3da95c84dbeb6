// The reduce-scatter and the all-gather among hosts' leaders (each host's first member). A buffer
// has one block for each host, and each round sends a run of blocks to the leader some distance
// ahead or behind on a ring of hosts. It has no lasting state, and whoever polls its coroutines
// holds the event loop's lock.

#include "collective/hosts/block_exchange.h"

#include <algorithm>

namespace plait {

std::vector<HostRing::Round> HostRing::rounds() const {
  std::vector<Round> list;
  for (int held = topology_.host_count(); held > 1; held = list.back().kept) {
    list.push_back({held, (held + 1) / 2});
  }
  return list;
}

void HostRing::send(int to, const Blocks& blocks, int first, int end, FragmentFormat format) const {
  for (const auto run : runs(blocks, first, end)) {
    streams_.send(topology_.leader(host_at(to)), run, format);
  }
}

void HostRing::receive(int from, const Blocks& blocks, int first, int end,
                       const Partials* partials) const {
  for (const auto run : runs(blocks, first, end)) {
    streams_.receive(topology_.leader(host_at(from)), run, partials);
  }
}

// The memory of those blocks. The second span is empty unless they wrap around the buffer's end.
std::array<std::span<std::byte>, 2> HostRing::runs(const Blocks& blocks, int first, int end) const {
  const int start = host_at(first);
  const int stop = start + end - first;
  const auto run = [&](int from, int to) {
    return std::span(blocks.data + blocks.starts[from], blocks.data + blocks.starts[to]);
  };
  return {run(start, std::min(stop, topology_.host_count())),
          run(0, std::max(stop - topology_.host_count(), 0))};
}

Coroutine<bool> combine_blocks(const HostRing& ring, const Blocks& blocks, const Partials& partials,
                               FragmentFormat own, FragmentFormat combined) {
  int first_own = 0;  // The blocks before this one have had another host's data added.
  for (const HostRing::Round round : ring.rounds()) {
    const int split = std::clamp(first_own, round.kept, round.held);
    ring.receive(-round.kept, blocks, 0, split - round.kept, &partials);
    ring.receive(-round.kept, blocks, split - round.kept, round.held - round.kept, &partials);
    ring.send(round.kept, blocks, round.kept, split, combined);
    ring.send(round.kept, blocks, split, round.held, own);
    co_await ring.complete();
    first_own = std::max(first_own, round.held - round.kept);
  }
  co_return true;
}

Coroutine<bool> share_blocks(const HostRing& ring, const Blocks& blocks) {
  const std::vector<HostRing::Round> rounds = ring.rounds();
  for (auto round = rounds.rbegin(); round != rounds.rend(); ++round) {
    ring.receive(round->kept, blocks, round->kept, round->held);
    ring.send(-round->kept, blocks, 0, round->held - round->kept);
    co_await ring.complete();
  }
  co_return true;
}

}  // namespace plait
