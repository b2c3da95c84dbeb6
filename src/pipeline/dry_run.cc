#include "pipeline/rehearsal.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "pipeline/actors.h"

namespace plait::pipeline {
namespace {

// Longer steps are rehearsed when they are run.
constexpr int64_t kMaxCheckedMicrobatches = 65536;

// With nothing left to fire, each unfinished node waits for another, so the waits come round.
std::string describe_deadlock(const Plan& plan, const Actors& actors) {
  uint32_t start = 0;
  while (!actors.obstacle(start)) ++start;
  for (size_t i = 0; i < plan.nodes.size(); ++i) start = actors.obstacle(start)->node;
  std::string text;
  uint32_t node = start;
  do {
    const Actors::Obstacle obstacle = *actors.obstacle(node);
    text += concat("\n  ", actors.describe(node, obstacle));
    node = obstacle.node;
  } while (node != start);
  return text;
}

}  // namespace

Rehearsal::Rehearsal(const Plan& plan, int64_t of_microbatches)
    : microbatches(of_microbatches), orders(plan.lanes.size()) {
  Actors actors(plan);
  actors.begin(microbatches);
  std::vector<Actor*> firing;
  do {
    for (Actor* actor : firing) {
      actor->firing.leave_loop = true;  // A body cannot deadlock, so it need not run.
      actors.finish(*actor);
    }
    firing.clear();
    for (uint32_t lane = 0; lane < plan.lanes.size(); ++lane) {
      Actor* const actor = actors.start(lane);
      if (actor == nullptr) continue;
      firing.push_back(actor);
      orders[lane].push_back(actor->id);
    }
  } while (!firing.empty());
  if (actors.over()) return;
  deadlock = concat("the buffers must deadlock in a step of ", microbatches,
                    " micro-batches:", describe_deadlock(plan, actors));
}

void check_buffers(const Plan& plan) {
  // After this many micro-batches all buffers are empty again.
  int64_t cycle = 1;
  for (const Plan::Node& node : plan.nodes) {
    if (node.period == kWholeStep) continue;
    const int64_t period = std::min(node.period, kMaxCheckedMicrobatches);
    cycle = std::min(std::lcm(cycle, period), kMaxCheckedMicrobatches);
  }
  const Rehearsal rehearsal(plan, cycle);
  if (!rehearsal.deadlock.empty()) throw ArgumentError(rehearsal.deadlock);
}

}  // namespace plait::pipeline
