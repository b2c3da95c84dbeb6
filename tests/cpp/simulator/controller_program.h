#pragma once

#include <cstdint>
#include <memory>

#include "simulator/oracle.h"

namespace plait::sim {

// Rank 0 issues requests, some of several fragments, to random workers. Each must get its own
// requests whole, once and in order, and the controller each answer or error. A worker has no
// deadline, so it must always hear of the controller's end.
class ControllerProgram {
 public:
  ControllerProgram(Oracle& oracle, uint64_t seed, Seconds timeout);

  SimRank::Program run(SimRank& rank) {
    return rank.rank() == ControllerRpc::kController ? control(rank) : serve(rank);
  }
  // The requests that all their workers have answered.
  uint64_t answered() const { return answered_; }

 private:
  bool fails(int64_t request, Rank worker) const;
  std::string argument(int64_t request) const;
  SimRank::Program control(SimRank& rank);
  SimRank::Program serve(SimRank& rank);
  void check(SimRank& rank, const PendingRpc& pending);

  Oracle& oracle_;
  const uint64_t seed_;
  Random random_;
  const Duration timeout_;
  uint64_t answered_ = 0;
};

}  // namespace plait::sim
