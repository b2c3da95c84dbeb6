#pragma once

#include <optional>
#include <string>

#include "pipeline/plan.h"

namespace plait::pipeline {

// The result of simulating one step of a whole pipeline in this process, with the real scheduler,
// no actions, and firings of equal length. Whether a step ends does not depend on timing, so this
// finds every deadlock. Immutable once constructed.
struct DryRun {
  DryRun(const Plan& plan, int64_t of_microbatches);

  int64_t microbatches;
  std::string deadlock;  // Says which node waits for which. Empty if the step ends.
  FiringOrders orders;   // In which each thread's nodes fired.
};

// Throws ArgumentError if the buffers deadlock in a step long enough to fill every amplifier (a
// node that fires once for several messages). At most 65,536 micro-batches are tried. Amplifiers
// that fire once a step can be judged only when the step's length is known.
void check_buffers(const Plan& plan);

// Throws ArgumentError if a dry run cannot tell the order of firings, as when there is a loop.
void check_fixed_order(const Plan& plan);

// Says why no step can have so many micro-batches, if none can.
std::optional<std::string> why_invalid_count(int64_t microbatches);

}  // namespace plait::pipeline
