// How a parameter server coordinates its workers: it completes their training steps, and starts and
// ends "joint operations", the calls that all open (not closed) workers must make and one of them,
// the leader, performs. All state belongs to the one thread that is in Server::run(), so there is
// no lock.
//
// Every server sees each worker's steps, joint operations and close in the same order. So all
// servers reach the same decisions without talking to each other.

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/variants.h"
#include "ps/server/server.h"

namespace plait::ps {

// Whether the worker has more unacknowledged steps than its step() may return with.
bool Server::blocked_in_step(const WorkerState& worker) const {
  return staleness_ && worker.steps - worker.acknowledged_steps > *staleness_;
}

// Called whenever a worker steps, closes or enters a joint operation.
void Server::advance_steps() {
  slowest_steps_ = UINT64_MAX;
  uint64_t fastest_steps = 0;
  for (const WorkerState& worker : workers_) {
    if (worker.phase == Phase::closed) continue;
    slowest_steps_ = std::min(slowest_steps_, worker.steps);
    fastest_steps = std::max(fastest_steps, worker.steps);
  }
  if (slowest_steps_ == UINT64_MAX) return;
  // A step is acknowledged once all open workers have made it; in async mode, at once.
  const auto acknowledge = [&] {
    const uint64_t up_to = staleness_ ? slowest_steps_ : UINT64_MAX;
    for (WorkerState& worker : workers_) acknowledge_steps(worker, up_to);
  };
  if ((mode_ == Mode::sync ? slowest_steps_ : fastest_steps) > completed_steps_) {
    // Workers may go on while the step is applied, since their next requests will see all of it.
    // But a table with a memory limit may refuse rows, and the acknowledgement must report that.
    const auto is_limited = [](const auto& entry) { return entry.second->spec().max_bytes != 0; };
    if (std::ranges::none_of(store_.shards, is_limited)) acknowledge();
    if (mode_ == Mode::sync) apply_step();
    ++completed_steps_;
    ++store_.steps;
  }
  acknowledge();
  begin_joint_operation_if_ready();
}

// Replies to those of the worker's first `up_to` steps that it has made and that lack a reply.
void Server::acknowledge_steps(WorkerState& worker, uint64_t up_to) {
  for (; worker.acknowledged_steps < std::min(up_to, worker.steps); ++worker.acknowledged_steps) {
    reply(worker, ReplyHeader::of(/*value=*/0, std::exchange(worker.unreported, {})), kStepTag);
    end_wait(worker);
  }
}

// Sync mode: averages the open workers' gradients, summed in the workers' order. A table without a
// memory limit defers its update, so that the update overlaps the workers' computing.
void Server::apply_step() {
  apply_all_deferred();
  for (WorkerState& worker : std::views::reverse(workers_)) {  // The first worker's rate wins.
    for (const auto& [table, lr] : std::exchange(worker.rates, {})) store_.shard(table).set_lr(lr);
  }
  std::map<uint64_t, GradientSum> totals;
  size_t open = 0;
  for (WorkerState& worker : workers_) {
    if (worker.phase != Phase::closed) ++open;
    totals.merge(worker.gradients);  // Moves only the tables that have no total yet.
    for (auto& [table, sum] : worker.gradients) totals.at(table).add(std::move(sum));
    worker.gradients.clear();
  }
  for (auto& [table, total] : totals) {
    Shard& shard = store_.shard(table);
    const UpdateParams update = shard.begin_update(1.0 / static_cast<double>(open));
    std::vector<RowChunk> chunks = std::move(total).take_chunks();
    if (shard.spec().max_bytes == 0) {
      shard.defer_push(std::move(chunks), update, store_.steps);
      deferred_shards_.push_back(&shard);
      continue;
    }
    const TraceSpan span(channel_.trace(), "ps", "apply step");
    size_t refused = 0;
    for (const RowChunk& chunk : chunks) {
      refused += shard.push(chunk.keys, chunk.values, update, store_.steps);
    }
    if (const std::optional<Failure> failure = shard.limit_failure(refused, "trained")) {
      for (WorkerState& worker : workers_) worker.unreported = failure;
    }
  }
}

// Applies part of one table's deferred update: about `max_bytes` of rows and gradients for each
// thread of the pool. deferred_shards_ must not be empty.
void Server::apply_deferred(size_t max_bytes) {
  const TraceSpan span(channel_.trace(), "ps", "apply step");
  Shard& shard = *deferred_shards_.back();
  const TableShape& shape = shard.spec().shape;
  const size_t rows = divide_up(max_bytes, (shape.row_floats() + shape.dim) * sizeof(float));
  if (!shard.apply_deferred(rows * store_.context.pool.size())) deferred_shards_.pop_back();
}

void Server::apply_all_deferred() {
  constexpr size_t kLargePortionBytes = 4 << 20;
  while (!deferred_shards_.empty()) apply_deferred(kLargePortionBytes);
}

// Decides once every open worker is in a joint operation or blocked in step(). If all made the same
// call, the first becomes the leader. Otherwise those in a joint operation get a MismatchError.
void Server::begin_joint_operation_if_ready() {
  if (leader_ != nullptr) return;
  Variants calls;
  std::vector<WorkerState*> present;
  for (WorkerState& worker : workers_) {
    if (worker.phase == Phase::closed) continue;
    if (!worker.joint_operation && !blocked_in_step(worker)) return;
    calls.add(worker.rank, worker.joint_operation.value_or("step()"));
    if (worker.joint_operation) present.push_back(&worker);
  }
  if (present.empty()) return;

  std::optional<Failure> mismatch;
  if (calls.agree()) {
    leader_ = present.front();
  } else {
    mismatch = {Failure::Kind::mismatch,
                "workers disagree on a call that all must make" + calls.describe("calls")};
  }
  for (WorkerState* const worker : present) {
    reply(*worker, ReplyHeader::of(worker == leader_ ? 1 : 0, mismatch));
    end_wait(*worker);
    if (mismatch) worker->joint_operation.reset();
  }
}

void Server::end_joint_operation(const ReplyHeader& outcome) {
  barrier_ended_ |= leader_->joint_operation == kBarrierOperation;
  const bool loaded = store_.end_task();
  for (WorkerState& worker : workers_) {
    if (loaded) worker.gradients.clear();  // They were computed for the weights before the load.
    if (worker.joint_operation && &worker != leader_) reply(worker, outcome);
    worker.joint_operation.reset();
    end_wait(worker);
  }
  // Reply to the leader last. The others wait without a timeout, and rely on the leader's timeout
  // to detect that this server has stalled.
  reply(*std::exchange(leader_, nullptr), outcome);
}

}  // namespace plait::ps
