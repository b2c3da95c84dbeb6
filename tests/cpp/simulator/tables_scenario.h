#pragma once

#include <string>
#include <vector>

#include "simulator/tables_member.h"

namespace plait::sim::tables {

struct Outcome {
  std::string setting;
  std::vector<std::string> problems;
  Counts counts;
  uint64_t digest = 0;  // Of the trace.
};

// Runs the parameter-server job of one seed, and checks it.
Outcome run_seed(uint64_t seed, bool has_faults);

}  // namespace plait::sim::tables
