#pragma once

#include <string_view>

#include "simulator/job.h"

namespace plait::sim {

// Decides whether what a scenario's programs observe is allowed. Only it knows the injected faults.
class Oracle {
 public:
  virtual ~Oracle() = default;
  // Fails the seed: one of Plait's guarantees does not hold.
  virtual void report_violation(const SimRank& rank, std::string_view what,
                                std::string_view problem) = 0;
  // Reports a violation unless an injected fault explains the failure.
  virtual void check_error(SimRank& rank, std::string_view what, const Failure& failure) = 0;
};

}  // namespace plait::sim
