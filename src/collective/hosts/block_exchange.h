#pragma once

#include <array>
#include <vector>

#include "collective/chunk.h"
#include "collective/hosts/hierarchical_call.h"

// The building blocks of large calls between hosts. Such a call is cut into segments (segments.h),
// and a segment into one block for each host. Here the hosts' leaders (each host's first member)
// exchange blocks. There is no lasting state, and whoever polls these coroutines holds the event
// loop's lock. They borrow their reference arguments, and always return true.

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

// A leader's view of the ring of hosts, on which each round halves or doubles the distance between
// partners (a circulant graph). For any count of hosts an exchange takes ceil(log2(hosts)) rounds,
// in which a leader sends hosts - 1 blocks in all. Hosts and blocks are given as offsets from this
// host.
class HostRing {
 public:
  // In a round of a reduce-scatter, a leader sends the blocks from `kept` up to `held` to the host
  // `kept`. It gets as many from the host `-kept`, for its blocks from 0 on.
  struct Round {
    int held;
    int kept;
  };

  HostRing(const Topology& topology, LeaderStreams& streams)
      : topology_(topology), streams_(streams) {}

  std::vector<Round> rounds() const;
  int host_at(int offset) const {
    return (topology_.own_host() + offset + topology_.host_count()) % topology_.host_count();
  }

  // These two take the blocks from `first` up to, but without, `end`. See LeaderStreams.
  void send(int to, const Blocks& blocks, int first, int end, FragmentFormat format = {}) const;
  void receive(int from, const Blocks& blocks, int first, int end,
               const Partials* partials = nullptr) const;
  Coroutine<bool> complete() const { return streams_.complete(); }

 private:
  std::array<std::span<std::byte>, 2> runs(const Blocks& blocks, int first, int end) const;

  const Topology& topology_;
  LeaderStreams& streams_;
};

// A reduce-scatter: leaves in this host's block the combination of all leaders' versions of it. A
// block is sent in the format `own` while it holds only this host's data, and later in `combined`.
Coroutine<bool> combine_blocks(const HostRing& ring, const Blocks& blocks, const Partials& partials,
                               FragmentFormat own, FragmentFormat combined);
// An all-gather: fills each other host's block with its leader's version.
Coroutine<bool> share_blocks(const HostRing& ring, const Blocks& blocks);

}  // namespace plait
