#pragma once

#include <cstdint>
#include <memory>

#include "simulator/referee.h"

namespace plait::sim {

// Rank 0 issues orders, some of several fragments, to random workers. Each must get its own orders
// whole, once and in order, and the controller each answer or error. A worker has no deadline, so
// it must always hear of the controller's end.
class ControllerProgram {
 public:
  ControllerProgram(Referee& referee, uint64_t seed, Seconds timeout);

  SimRank::Program run(SimRank& rank) {
    return rank.rank() == Orders::kController ? control(rank) : serve(rank);
  }
  // The orders that all their workers have answered.
  uint64_t answered() const { return answered_; }

 private:
  bool fails(int64_t order, Rank worker) const;
  std::string argument(int64_t order) const;
  SimRank::Program control(SimRank& rank);
  SimRank::Program serve(SimRank& rank);
  void check(SimRank& rank, const Receipt& receipt);

  Referee& referee_;
  const uint64_t seed_;
  Random random_;
  const Duration timeout_;
  uint64_t answered_ = 0;
};

}  // namespace plait::sim
