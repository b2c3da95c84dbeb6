#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cluster/process.h"
#include "cluster/topology.h"
#include "transport/transport.h"

namespace plait {

inline bool has_rank(std::span<const Rank> ranks, ProcessId rank) {
  return std::ranges::find(ranks, rank) != ranks.end();
}

// Why a rank can no longer take part.
struct Departure {
  enum class Kind : uint8_t { died, left_job, left_group, unreachable };

  Kind kind;
  std::string detail = {};

  // Whether the rank left on purpose.
  bool intended() const { return kind == Kind::left_job || kind == Kind::left_group; }
};

// The processes of the job, the record of which of them have departed, and the words that errors
// use for both. It only keeps the record: FailureDetector decides that a rank has departed.
//
// Callers hold the event loop's lock, which guards it. The processes, their PeerIds and the
// topology are set once, while the job starts, so any thread may read those afterwards without the
// lock. A `rank` argument must be in [0, size()).
class Roster {
 public:
  // `self` is this process's rank.
  explicit Roster(ProcessId self) : self_(self) {}

  // `processes` are in rank order. Throws Error, and changes nothing, if an address is malformed.
  void set(std::vector<Process> processes, Transport& transport);

  // True until set().
  bool empty() const { return processes_.empty(); }
  int size() const { return static_cast<int>(processes_.size()); }
  const Process& operator[](ProcessId rank) const { return processes_[rank]; }
  const Process& self() const { return processes_[self_]; }
  const std::vector<Process>& processes() const { return processes_; }
  // 0, 1, 2 and so on.
  std::vector<Rank> ranks() const;
  const Topology& topology() const { return topology_; }
  // Whether `rank` is on this process's host.
  bool is_local(ProcessId rank) const { return topology_.host_of(rank) == topology_.own_host(); }

  // Convert between ranks and the transport's ids. A peer that is not on the roster has no rank.
  PeerId peer(ProcessId rank) const { return peers_[rank]; }
  std::optional<ProcessId> rank_of(PeerId peer) const;
  // For decoders: throws Error unless all are ranks of the job.
  void require_ranks(const std::vector<Rank>& ranks) const;

  // Only a process's first departure counts. The process is named by its PeerId, since a connection
  // may end before set(). Then set() keeps only the departures of the peers that turn out to be on
  // the roster.
  void record_departure(PeerId peer, const Departure& how) { departures_.try_emplace(peer, how); }
  // Empties the record, and returns what it held.
  std::unordered_map<PeerId, Departure> take_departures() { return std::exchange(departures_, {}); }
  // `rank` has announced that it will exit. Its departure follows when its connection ends.
  void record_goodbye(ProcessId rank) { said_goodbye_[rank] = true; }

  // Null while the process can take part.
  const Departure* departure(ProcessId rank) const;
  bool has_departed(ProcessId rank) const { return departure(rank) != nullptr; }
  bool said_goodbye(ProcessId rank) const { return said_goodbye_[rank]; }
  bool is_leaving_or_gone(ProcessId rank) const { return said_goodbye(rank) || has_departed(rank); }
  // Whether `rank` has died or is unreachable.
  bool is_lost(ProcessId rank) const { return has_departed(rank) && !departure(rank)->intended(); }
  bool is_unreachable(ProcessId rank) const;
  // Whether any rank is lost.
  bool has_losses() const;

  // "rank 3 (host b, pid 912) died".
  std::string describe(ProcessId rank, const Departure& departure) const;
  // Lists those ranks: the first few with their hosts and pids, and any others by number only.
  std::string describe(std::span<const Rank> ranks) const;

 private:
  const ProcessId self_;
  std::vector<Process> processes_;
  Topology topology_;
  std::vector<PeerId> peers_;                    // By rank.
  std::vector<std::optional<ProcessId>> ranks_;  // By PeerId.
  std::unordered_map<PeerId, Departure> departures_;
  std::vector<bool> said_goodbye_;  // By rank.
};

}  // namespace plait
