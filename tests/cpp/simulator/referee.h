#pragma once

#include <string_view>

#include "simulator/job.h"

namespace plait::sim {

// Judges what the programs of a scenario meet, since only it knows the faults.
class Referee {
 public:
  virtual ~Referee() = default;
  // A promise is broken.
  virtual void complain(const SimRank& rank, std::string_view what, std::string_view problem) = 0;
  // Complains unless a fault explains the failure.
  virtual void judge_error(SimRank& rank, std::string_view what, const Failure& failure) = 0;
};

}  // namespace plait::sim
