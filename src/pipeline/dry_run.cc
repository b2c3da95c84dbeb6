// Simulates a pipeline's step without running any action, to find deadlocks and to record the order
// of firings. It uses a scheduler of its own, and so shares no state.

#include "pipeline/dry_run.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "pipeline/wait_graph.h"

namespace plait::pipeline {

DryRun::DryRun(const Plan& plan, int64_t of_microbatches)
    : microbatches(of_microbatches), orders(plan.threads.size()) {
  ActorScheduler scheduler(plan);
  scheduler.reset(/*step=*/0);
  scheduler.schedule(microbatches);
  std::vector<Actor*> firing;
  do {
    for (Actor* actor : firing) {
      actor->firing.leave_loop = true;  // A loop's body cannot deadlock, so it need not run.
      scheduler.finish(*actor);
      scheduler.end_run(actor->node->thread_index);
    }
    firing.clear();
    for (uint32_t thread = 0; thread < plan.threads.size(); ++thread) {
      Actor* const actor = scheduler.start(thread);
      if (actor == nullptr) continue;
      firing.push_back(actor);
      orders[thread].push_back(actor->id);
    }
  } while (!firing.empty());
  if (scheduler.all_finished()) return;
  deadlock = str_format("the buffers must deadlock in a step of {} micro-batches:{}", microbatches,
                        WaitGraph(plan, scheduler).describe_cycle());
}

void check_buffers(const Plan& plan) {
  // A longer step gets its dry run when it begins.
  constexpr int64_t kMaxCheckedMicrobatches = 65536;
  // After this many micro-batches all buffers are empty again.
  int64_t cycle = 1;
  for (const Plan::Node& node : plan.nodes) {
    if (node.period == kWholeStep) continue;
    const int64_t period = std::min(node.period, kMaxCheckedMicrobatches);
    cycle = std::min(std::lcm(cycle, period), kMaxCheckedMicrobatches);
  }
  const DryRun dry_run(plan, cycle);
  if (!dry_run.deadlock.empty()) throw ArgumentError(dry_run.deadlock);
}

void check_fixed_order(const Plan& plan) {
  for (const Plan::Node& node : plan.nodes) {
    if (node.kind != Plan::Kind::loop) continue;
    throw ArgumentError(str_format("fixed_order cannot know when {} repeats", quote(node.name)));
  }
}

std::optional<std::string> why_invalid_count(int64_t microbatches) {
  if (microbatches >= 0 && microbatches <= kMaxMicrobatches) return std::nullopt;
  return str_format("microbatches is {}, but must be 0 to {}", microbatches, kMaxMicrobatches);
}

}  // namespace plait::pipeline
