#include "simulator/plans.h"

#include <algorithm>
#include <deque>
#include <map>

namespace plait::sim {
namespace {

size_t draw_count(Random& random) { return random.below(random.pick({2, 10, 70, 70, 400, 1200})); }

DataType draw_type(Random& random) {
  return random.pick({DataType::uint8, DataType::int32, DataType::int64, DataType::bfloat16,
                      DataType::float32, DataType::float32, DataType::float64});
}

void draw_mistake(CallPlan& plan, Random& random, int size) {
  using enum CallPlan::Mistake;
  const bool has_array = plan.operation != Operation::barrier;
  plan.mistaken_member = random.below(size);
  plan.mistake = random.pick({refusal, operation, type, count, root, reduce_op});
  if (size == 1 || plan.finds_source || (plan.mistake > operation && !has_array) ||
      (plan.mistake == root && !is_rooted(plan.operation)) ||
      (plan.mistake == reduce_op && !is_reduction(plan.operation))) {
    plan.mistake = refusal;
  }
}

CallPlan draw_collective(Random random, int size) {
  using enum ReduceOp;
  using Sharing = CallPlan::Sharing;
  CallPlan plan;
  plan.operation = random.one_in(5)
                       ? Operation::all_reduce
                       : static_cast<Operation>(random.below(static_cast<int>(Operation::split)));
  plan.count = draw_count(random);
  if (has_parts(plan.operation)) plan.count = std::min<size_t>(plan.count, 2000 / size);
  plan.type = draw_type(random);
  const ReduceOp special = plan.type < DataType::float16 ? bxor : premul_sum;
  plan.op = random.pick({sum, sum, sum, avg, product, min, max, special});
  plan.inexact = plan.type == DataType::float32 && plan.op == sum && random.one_in(2);
  plan.root = random.below(size);
  plan.salt = random.next();
  plan.uneven = random.one_in(2);
  plan.in_place = random.one_in(3) && (plan.operation == Operation::all_gather ||
                                       plan.operation == Operation::reduce_scatter);
  plan.sharing = random.pick({Sharing::none, Sharing::none, Sharing::all, Sharing::some});
  return plan;
}

// Most calls with one key are alike, and so hit the key's cache entry. The others replace it.
CallPlan draw_keyed(Random& random, int size) {
  const int key = random.below(5);
  const uint64_t version = random.one_in(4) ? random.next() : key + 5 * size;
  CallPlan plan = draw_collective(Random(version), size);
  if (key == 0) {
    plan.operation = Operation::broadcast;
    plan.in_place = false;
    plan.finds_source = true;
  }
  if (!plan.uneven) plan.salt = random.next();
  plan.key = str_format("k{}", key);
  return plan;
}

CallPlan draw_send(Random& random, int size, int64_t unique_tag) {
  using enum CallPlan::Mistake;
  CallPlan plan;
  plan.operation = Operation::send;
  plan.type = draw_type(random);
  // Now and then too large to travel with its offer, or in one fragment.
  plan.count =
      random.one_in(12) ? random.below(random.pick({5'000, 5'000, 20'000})) : draw_count(random);
  plan.root = random.below(size);
  plan.receiver = random.below(size);
  plan.salt = random.next();
  const bool to_self = plan.root == plan.receiver;
  plan.any_source = !to_self && random.one_in(4);
  plan.tag = plan.any_source ? unique_tag : random.below(2);
  if (!to_self && random.one_in(10)) {
    plan.mistake = random.pick({refusal, type, count});
    plan.mistaken_member = random.pick({plan.root, plan.receiver});
  }
  return plan;
}

}  // namespace

std::vector<CallPlan> draw_calls(Random& random, int size) {
  std::vector<CallPlan> calls(1 + random.below(4));
  for (CallPlan& plan : calls) {
    if (random.one_in(5)) {
      plan = draw_send(random, size, 2 + random.below(int64_t{1} << 60));
      continue;
    }
    plan =
        random.one_in(3) ? draw_keyed(random, size) : draw_collective(Random(random.next()), size);
    if (random.one_in(8)) draw_mistake(plan, random, size);
  }
  return calls;
}

void reorder(std::vector<CallPlan>& calls, Random& random) {
  const auto queue_of = [](const CallPlan& plan) {
    return plan.operation == Operation::send ? str_format("tag {}", plan.tag) : plan.key;
  };
  std::map<std::string, std::deque<CallPlan>> queues;
  for (const CallPlan& plan : calls) queues[queue_of(plan)].push_back(plan);
  random.shuffle(calls);
  for (CallPlan& plan : calls) {
    std::deque<CallPlan>& queue = queues[queue_of(plan)];
    plan = queue.front();
    queue.pop_front();
  }
}

}  // namespace plait::sim
