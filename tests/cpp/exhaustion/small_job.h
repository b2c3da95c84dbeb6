#pragma once

#include <array>
#include <atomic>

#include "base/wait.h"
#include "exhaustion/shortage.h"
#include "plait/types.h"

namespace plait {

// What the two ranks of a job and the test share. All zeros at first.
struct JobState {
  struct OfRank {
    std::atomic<bool> ended;
    std::atomic<bool> had_error;
  };

  std::array<OfRank, 2> ranks;
  std::atomic<bool> was_short;  // A request was refused.
  std::array<char, 1024> bootstrap_info;
  std::atomic<size_t> bootstrap_info_bytes;
  EventCount changed;
};

enum class Scenario : uint8_t {
  calls,  // The start, each kind of call, callbacks, instructions, syncs and the close.
  // The shortage begins after the start in these.
  slow_paths,  // A late peer, a mismatch, large arrays and a shrink, with the trace on.
  controller,
  pipeline,
  tables,
};

// Runs one of two ranks, in a process of its own. A call may end in any error but a timeout.
// Returns false, having said why on standard error, after a timeout, a wrong value, or a callback
// or an instruction that was lost or repeated.
bool run_small_job(Scenario scenario, Rank rank, const Shortage* shortage, JobState& state);

}  // namespace plait
