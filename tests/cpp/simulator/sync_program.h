#pragma once

#include <cstdint>
#include <vector>

#include "simulator/referee.h"

namespace plait::sim {

// Rounds of cluster_sync on all ranks. Some report failed instructions, and some withdraw and come
// back. No rank may pass a round before all have arrived, and each must hear of the failures.
class SyncProgram {
 public:
  SyncProgram(Referee& referee, uint64_t seed, int size, Seconds timeout);

  SimRank::Program run(SimRank& rank);
  // Counted on each rank.
  uint64_t passed() const { return passed_; }

 private:
  enum class Attendance : uint8_t { absent, arrived, withdrew };

  bool fails(int round, Rank rank) const;
  // Returns whether the sync has ended, having withdrawn otherwise.
  Routine<bool> attend(SimRank& rank, int round, Duration patience);
  void check(const SimRank& rank, int round, const SyncReport& report) const;

  Referee& referee_;
  const uint64_t seed_;
  Random random_;
  const Duration timeout_;
  std::vector<std::vector<Attendance>> rounds_;  // By round and rank.
  uint64_t passed_ = 0;
};

}  // namespace plait::sim
