// The public Runner: checks the graph, makes sure that all ranks have the same one, and starts a
// Driver on a new group. It has no state but the Driver, which has its own lock.

#include <optional>

#include "base/hash.h"
#include "base/text.h"
#include "base/wire.h"
#include "pipeline/driver.h"
#include "pipeline/dry_run.h"
#include "plait/pipeline.h"

namespace plait::pipeline {
namespace {

// A hash of all that the ranks must agree on. It leaves out the actions.
uint64_t fingerprint(const Plan& plan, const RunnerOptions& options) {
  Writer writer;
  writer.put(options.fixed_order);
  for (const Plan::Node& node : plan.nodes) {
    writer.put_text(node.name).put(node.kind).put(node.every).put(node.placement);
  }
  for (const Plan::Edge& edge : plan.edges) writer.put(edge.from).put(edge.to).put(edge.buffer);
  return hash_text({reinterpret_cast<const char*>(writer.bytes().data()), writer.bytes().size()});
}

void check_for_group(const Plan& plan, const Group& group, const RunnerOptions& options) {
  for (const Plan::Node& node : plan.nodes) {
    const Rank rank = node.placement.rank;
    if (rank >= group.size()) {
      throw ArgumentError(
          str_format("node {} is placed on rank {}, but the group has ranks 0 to {}",
                     quote(node.name), rank, group.size() - 1));
    }
    if (rank == group.rank() && !node.action) {
      throw ArgumentError(
          str_format("node {} is on this rank, but has no action", quote(node.name)));
    }
  }
  if (options.fixed_order) check_fixed_order(plan);
  check_buffers(plan);
}

// Compares the ranks' graphs. A rank that finds its own graph invalid still takes part, so that the
// others get an error instead of waiting for it.
Plan agree_on_plan(const Graph& graph, const Group& group, const RunnerOptions& options) {
  std::optional<Plan> plan;
  constexpr std::string_view kSubject = "a pipeline's nodes, edges or options";
  try {
    check_for_group(plan.emplace(graph), group, options);
  } catch (const ArgumentError&) {
    try {
      detail::require_agreement(group, kSubject, "refused its graph");
    } catch (const MismatchError&) {  // NOLINT(bugprone-empty-catch): this rank has the cause.
    }
    throw;
  }
  detail::require_agreement(group, kSubject,
                            str_format("graph {:016x}", fingerprint(*plan, options)));
  return std::move(*plan);
}

}  // namespace

Runner::Runner(const Graph& graph, const Group& group, const RunnerOptions& options) {
  Plan plan = agree_on_plan(graph, group, options);
  const Group own = *group.split(/*color=*/0, /*order=*/0, {.name = "pipeline"});
  // A forked child leaks the driver: it lacks the driver's threads, and must not take its locks.
  driver_.reset(new Driver(std::move(plan), own, options), [](const Driver* driver) {
    if (!driver->in_forked_child()) delete driver;
  });
  own.barrier();  // No rank may send a packet before all have their drivers.
}

void Runner::step(std::optional<int64_t> microbatches, std::optional<Seconds> timeout) const {
  driver_->step(microbatches, timeout);
}

void Runner::close() const { driver_->close(); }

}  // namespace plait::pipeline
