#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace plait::sim {

struct ScenarioOptions {
  // The sizes of the sites, or else they are drawn, with up to `max_sites` of them.
  std::vector<int> site_sizes = {};
  int max_sites = 4;
  bool faults = true;
  // Damages some messages. Results may then be wrong, so only a hang or a crash is a problem.
  bool damage = false;
};

struct Outcome {
  std::string setting;                // The ranks and faults that the seed drew.
  std::vector<std::string> problems;  // Empty if every promise was kept.
  uint64_t digest = 0;                // Of the trace.
  // Counted on each rank.
  uint64_t calls = 0;
  uint64_t mismatches = 0;
  uint64_t errors = 0;
  uint64_t subgroups = 0;
  uint64_t shrinks = 0;
  uint64_t syncs = 0;
  uint64_t orders = 0;
  uint64_t refusals = 0;  // Of malformed messages.
};

// Draws a job, its calls and its faults from `seed`, and runs it. Ranks that meet an error shrink
// the group and go on. In some seeds they also run cluster_sync or a controller meanwhile.
Outcome run_scenario(uint64_t seed, const ScenarioOptions& options = {});

}  // namespace plait::sim
