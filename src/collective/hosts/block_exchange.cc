#include "collective/hosts/exchange.h"

#include <algorithm>

namespace plait {
namespace {

// Round r pairs hosts that are distances[r + 1] apart. From the count of hosts down to 1.
std::vector<int> distances(int hosts) {
  std::vector<int> list = {hosts};
  while (list.back() > 1) list.push_back((list.back() + 1) / 2);
  return list;
}

// The ring of blocks, and of leaders, as seen from this host.
class Ring {
 public:
  Ring(Hierarchy& hierarchy, const Blocks& blocks)
      : hosts_(hierarchy.hosts()), wires_(hierarchy.wires()), blocks_(blocks) {}

  // These take the blocks from `first` to before `end`.
  void send(int to, int first, int end) const {
    for (const auto run : runs(first, end)) wires_.send(leader_at(to), run);
  }
  void receive(int from, int first, int end, const Partials* partials) const {
    for (const auto run : runs(first, end)) wires_.receive(leader_at(from), run, partials);
  }

 private:
  int host_at(int offset) const {
    return (hosts_.own() + offset + hosts_.count()) % hosts_.count();
  }
  Rank leader_at(int offset) const { return hosts_.leader(host_at(offset)); }

  // The second is empty unless they wrap around.
  std::array<std::span<std::byte>, 2> runs(int first, int end) const {
    const int start = host_at(first);
    const int stop = start + end - first;
    const auto run = [&](int from, int to) {
      return std::span(blocks_.data + blocks_.starts[from], blocks_.data + blocks_.starts[to]);
    };
    return {run(start, std::min(stop, hosts_.count())), run(0, std::max(stop - hosts_.count(), 0))};
  }

  const HostMap& hosts_;
  Wires& wires_;
  const Blocks& blocks_;
};

}  // namespace

Routine<bool> combine_blocks(Hierarchy& hierarchy, const Blocks& blocks, const Partials& partials) {
  const Ring ring(hierarchy, blocks);
  const std::vector<int> rounds = distances(hierarchy.hosts().count());
  for (size_t round = 1; round < rounds.size(); ++round) {
    const int held = rounds[round - 1];
    const int kept = rounds[round];
    ring.receive(-kept, 0, held - kept, &partials);
    ring.send(kept, kept, held);
    co_await hierarchy.wires().complete();
  }
  co_return true;
}

Routine<bool> share_blocks(Hierarchy& hierarchy, const Blocks& blocks) {
  const Ring ring(hierarchy, blocks);
  const std::vector<int> rounds = distances(hierarchy.hosts().count());
  for (size_t round = rounds.size() - 1; round > 0; --round) {
    const int held = rounds[round];
    const int wanted = rounds[round - 1];
    ring.receive(held, held, wanted, nullptr);
    ring.send(-held, 0, wanted - held);
    co_await hierarchy.wires().complete();
  }
  co_return true;
}

Routine<bool> both(Routine<bool> first, Routine<bool> second) {
  const auto advance = [&] {
    const bool first_moved = !first.done() && first.poll();
    const bool second_moved = !second.done() && second.poll();
    return first_moved || second_moved;
  };
  advance();
  while (!first.done() || !second.done()) {
    co_await Until(advance);
    // One that has thrown would leave the other waiting for good.
    if (first.done()) first.result();
    if (second.done()) second.result();
  }
  co_return first.result() && second.result();
}

}  // namespace plait
