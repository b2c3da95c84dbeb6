// Describes and checks the JobOptions of ps.init(). Pure functions: no shared state.

#include "ps/job_options.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace plait::ps {
namespace {

constexpr int kMaxStaleness = 1000;
// Back-pressure in async mode: how many of a worker's steps may be unacknowledged.
constexpr uint32_t kAsyncWindow = 64;

// How many of a worker's steps may be unacknowledged.
uint32_t window_of(const JobOptions& options) {
  if (options.mode != Mode::stale) {
    if (options.staleness) throw ArgumentError("ps.init: staleness is for the stale mode only");
    return options.mode == Mode::sync ? 0 : kAsyncWindow;
  }
  const int staleness = options.staleness.value_or(1);
  if (staleness >= 0 && staleness <= kMaxStaleness) return staleness;
  throw ArgumentError(
      str_format("ps.init: staleness is {}, but must be from 0 to {}", staleness, kMaxStaleness));
}

}  // namespace

std::string describe_options(const JobOptions& options) {
  constexpr std::array kLayouts = {"block", "interleaved", "colocated"};
  constexpr std::array kModes = {"sync", "stale", "async"};
  const auto given = [](const char* name, std::optional<int> value) {
    return value ? str_format(", {}={}", name, *value) : "";
  };
  const auto replicas = options.replicas != 1 ? std::optional(options.replicas) : std::nullopt;
  return str_format("layout={}, mode={}{}{}{}{}{}",
                    kLayouts.at(static_cast<size_t>(options.layout)),
                    kModes.at(static_cast<size_t>(options.mode)), given("servers", options.servers),
                    given("workers", options.workers), given("staleness", options.staleness),
                    given("replicas", replicas), given("min_workers", options.min_workers));
}

Policy policy_of(const JobOptions& options, const Roles& roles) {
  const auto servers = static_cast<int>(roles.servers.size());
  if (options.replicas < 1 || options.replicas > std::min(servers, kMaxReplicas)) {
    throw ArgumentError(str_format(
        "ps.init: replicas is {}, but must be from 1 to {}, and at most the servers, which are {}",
        options.replicas, kMaxReplicas, servers));
  }
  const auto workers = static_cast<int>(roles.workers.size());
  const int min_workers = options.min_workers.value_or(workers);
  if (min_workers < 1 || min_workers > workers) {
    throw ArgumentError(
        str_format("ps.init: min_workers is {}, but must be from 1 to the workers, which are {}",
                   min_workers, workers));
  }
  return {options.mode, window_of(options), static_cast<uint32_t>(options.replicas),
          static_cast<uint32_t>(min_workers)};
}

}  // namespace plait::ps
