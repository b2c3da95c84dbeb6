#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace plait::sim {

struct ScenarioOptions {
  // Each host's number of ranks. If it is empty, the seed draws up to `max_hosts` hosts.
  std::vector<int> host_sizes = {};
  int max_hosts = 4;
  bool faults = true;
  // Damages some messages. Results may then be wrong, so only a hang or a crash is a problem.
  bool damage = false;
};

struct Outcome {
  std::string setting;                // The ranks and faults that the seed drew.
  std::vector<std::string> problems;  // Empty if every guarantee has held.
  uint64_t digest = 0;                // Of the trace.
  // These are summed over all ranks.
  uint64_t calls = 0;
  uint64_t mismatches = 0;
  uint64_t errors = 0;
  uint64_t subgroups = 0;
  uint64_t shrinks = 0;
  uint64_t syncs = 0;
  uint64_t rpcs = 0;
  uint64_t refusals = 0;  // Of malformed messages.
};

// Draws a job, its calls and its faults from `seed`, and runs it. Ranks that get an error shrink
// the group and go on. In some seeds they also run cluster_sync or a controller meanwhile.
Outcome run_scenario(uint64_t seed, const ScenarioOptions& options = {});

}  // namespace plait::sim
