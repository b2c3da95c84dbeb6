#pragma once

#include <cstdint>
#include <vector>

#include "simulator/oracle.h"

namespace plait::sim {

// Rounds of cluster_sync on all ranks. Some report failed instructions, and some withdraw and come
// back. No rank may pass a round before all have arrived, and each must learn of the failures.
class SyncProgram {
 public:
  SyncProgram(Oracle& oracle, uint64_t seed, int size, Seconds timeout);

  SimRank::Program run(SimRank& rank);
  // The rounds passed, summed over all ranks.
  uint64_t passed() const { return passed_; }

 private:
  enum class Presence : uint8_t { absent, arrived, withdrew };

  bool fails(int round, Rank rank) const;
  // Returns whether the sync has ended within `timeout`. If not, this rank has withdrawn from it.
  Coroutine<bool> try_sync(SimRank& rank, int round, Duration timeout);
  void check(const SimRank& rank, int round, const SyncReport& report) const;

  Oracle& oracle_;
  const uint64_t seed_;
  Random random_;
  const Duration timeout_;
  std::vector<std::vector<Presence>> rounds_;  // By round and rank.
  uint64_t passed_ = 0;
};

}  // namespace plait::sim
