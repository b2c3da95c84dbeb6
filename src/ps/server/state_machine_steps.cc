// How a partition coordinates the workers: it completes their training steps, and starts and ends
// their joint operations (see protocol.h). All state belongs to the Server's thread, so there is no
// lock.
//
// Every partition sees each worker's steps and close in the same order. So all reach the same
// decisions without talking to each other, except about the last step of a worker that dies.

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "base/variants.h"
#include "ps/server/state_machine.h"

namespace plait::ps {

// Whether the worker has more unacknowledged steps than its step() may return with.
bool StateMachine::blocked_in_step(const Worker& worker) const {
  return policy_.mode != Mode::async && worker.open_steps.size() > policy_.window;
}

void StateMachine::end_step(Worker& worker, uint64_t id) {
  ++worker.steps;
  worker.open_steps.push_back(id);
  if (policy_.mode != Mode::sync) {
    for (auto& [table, sum] : std::exchange(worker.gradients, {})) {
      apply_sum(table, std::move(sum), /*scale=*/1, {&worker, 1});
    }
  }
  advance_steps();
}

// Called whenever a worker steps, closes or is left out.
void StateMachine::advance_steps() {
  uint64_t slowest_steps = UINT64_MAX;
  uint64_t fastest_steps = 0;
  for (const Worker& worker : workers_) {
    if (worker.state != WorkerState::open) continue;
    slowest_steps = std::min(slowest_steps, worker.steps);
    fastest_steps = std::max(fastest_steps, worker.steps);
  }
  if (slowest_steps == UINT64_MAX) return;
  // A step is acknowledged once all open workers have made it; in async mode, at once.
  const auto acknowledge = [&] {
    const uint64_t up_to = policy_.mode == Mode::async ? UINT64_MAX : slowest_steps;
    for (Worker& worker : workers_) acknowledge_steps(worker, up_to);
  };
  if ((policy_.mode == Mode::sync ? slowest_steps : fastest_steps) > completed_steps_) {
    // Workers may go on while the step is applied, since their next requests will see all of it.
    // But a table with a memory limit may refuse rows, and the acknowledgement must report that.
    const auto is_limited = [](const auto& entry) { return entry.second->spec().max_bytes != 0; };
    if (std::ranges::none_of(store_.shards, is_limited)) acknowledge();
    if (policy_.mode == Mode::sync) apply_step();
    ++completed_steps_;
    ++store_.steps;
  }
  acknowledge();
  begin_joint_operation_if_ready();
}

// Replies to those of the worker's first `up_to` steps that it has made and that lack a reply.
void StateMachine::acknowledge_steps(Worker& worker, uint64_t up_to) {
  while (!worker.open_steps.empty() && worker.steps - worker.open_steps.size() < up_to) {
    reply(worker, worker.open_steps.front(), {.failure = std::exchange(worker.unreported, {})});
    worker.open_steps.pop_front();
  }
}

// Sync mode: averages the open workers' gradients, summed in the workers' order.
void StateMachine::apply_step() {
  apply_all_deferred();
  for (Worker& worker : std::views::reverse(workers_)) {  // The first worker's rate wins.
    for (const auto& [table, lr] : std::exchange(worker.rates, {})) store_.shard(table).set_lr(lr);
  }
  std::map<uint64_t, GradientSum> totals;
  for (Worker& worker : workers_) {
    totals.merge(worker.gradients);  // Moves only the tables that have no total yet.
    for (auto& [table, sum] : worker.gradients) totals.at(table).add(std::move(sum));
    worker.gradients.clear();
  }
  const auto open = std::ranges::count(workers_, WorkerState::open, &Worker::state);
  for (auto& [table, total] : totals) {
    apply_sum(table, std::move(total), 1.0 / static_cast<double>(open), workers_);
  }
}

// Makes one update of a table. In sync mode a table without a memory limit defers it. `owners` get
// the failure if the limit refuses rows.
void StateMachine::apply_sum(uint64_t table, GradientSum sum, double scale,
                             std::span<Worker> owners) {
  Shard& shard = store_.shard(table);
  const UpdateParams update = shard.begin_update(scale);
  std::vector<RowChunk> chunks = std::move(sum).take_chunks();
  if (policy_.mode == Mode::sync && shard.spec().max_bytes == 0) {
    shard.defer_push(std::move(chunks), update, store_.steps);
    deferred_shards_.push_back(&shard);
    return;
  }
  const TraceSpan span(trace_, "ps", "apply step");
  size_t refused = 0;
  for (const RowChunk& chunk : chunks) {
    refused += shard.push(chunk.keys, chunk.values, update, store_.steps);
  }
  if (const std::optional<Failure> failure = shard.limit_failure(refused, "trained")) {
    for (Worker& worker : owners) worker.unreported = failure;
  }
}

// Applies part of one table's deferred update: about `max_bytes` of rows and gradients for each
// thread of the pool. has_deferred() must be true.
void StateMachine::apply_deferred(size_t max_bytes) {
  const TraceSpan span(trace_, "ps", "apply step");
  Shard& shard = *deferred_shards_.back();
  const TableShape& shape = shard.spec().shape;
  const size_t rows = divide_up(max_bytes, (shape.row_floats() + shape.dim) * sizeof(float));
  if (!shard.apply_deferred(rows * store_.context.pool.size())) deferred_shards_.pop_back();
}

void StateMachine::apply_all_deferred() {
  constexpr size_t kLargePortionBytes = 4 << 20;
  while (has_deferred()) apply_deferred(kLargePortionBytes);
}

// In sync mode an update is the mean over the open workers, and else the asker's own.
Reply StateMachine::measure(const Worker& asker, Bytes tables) {
  const std::span<const Worker> summed =
      policy_.mode == Mode::sync ? std::span<const Worker>(workers_) : std::span(&asker, 1);
  const auto open = std::ranges::count(summed, WorkerState::open, &Worker::state);
  Writer squares;
  for (const uint64_t table : Reader(tables).get_list<uint64_t>()) {
    const size_t dim = store_.shard(table).spec().shape.dim;
    GradientSum total(dim, store_.context.kernels, buffers_);
    for (const Worker& worker : summed) {
      if (worker.gradients.contains(table)) total.add(worker.gradients.at(table).view());
    }
    double sum = 0;
    for (const RowChunk& chunk : total.chunks()) {
      const float* const end = chunk.values + chunk.keys.size() * dim;
      const auto square = [](double value) { return value * value; };
      sum += std::transform_reduce(static_cast<const float*>(chunk.values), end, 0.0, std::plus(),
                                   square);
    }
    squares.put(sum / static_cast<double>(open * open));
  }
  return {.body = {squares.bytes().begin(), squares.bytes().end()}};
}

// The deferred gradients may lie in the memory of the worker that leaves, so they are applied now.
void StateMachine::remove(Worker& worker, WorkerState state) {
  worker.state = state;
  worker.gradients.clear();
  worker.rates.clear();
  worker.open_steps.clear();
  worker.joint_call.reset();
  apply_all_deferred();
  advance_steps();
}

void StateMachine::leave_out(size_t index, Bytes cause) {
  Reader::require(index < workers_.size());
  Worker& worker = workers_[index];
  if (worker.state != WorkerState::open) return;
  if (led_by_ == index) end_leading();
  if (leader_ == index) {
    Reader reader(cause);
    Failure failure = Failure::read(reader);
    failure.text = str_format(
        "parameter server: {} while it led {}, which may be half done; "
        "call that again",
        failure.text, worker.joint_call.value_or(JointCall{}).description);
    release_followers({.failure = failure});
  }
  remove(worker, WorkerState::left_out);
}

// Decides once every open worker is in a joint operation or blocked in step(). If all made the same
// call, the first becomes the leader. Otherwise those in a joint operation get a MismatchError.
void StateMachine::begin_joint_operation_if_ready() {
  const auto is_joint = [](const Worker& worker) { return worker.joint_call.has_value(); };
  if (leader_ || std::ranges::none_of(workers_, is_joint)) return;
  Variants calls;
  std::vector<uint32_t> left_out;
  for (const Worker& worker : workers_) {
    if (worker.state == WorkerState::left_out) left_out.push_back(index_of(worker));
    if (worker.state != WorkerState::open) continue;
    if (!worker.joint_call && !blocked_in_step(worker)) return;
    calls.add(worker_ranks_[index_of(worker)],
              worker.joint_call ? worker.joint_call->description : "step()");
  }
  if (!calls.agree()) {
    const std::string text = "workers disagree on a call that all must make";
    return release_followers(
        {.failure = {{Failure::Kind::mismatch, text + calls.describe("calls")}}});
  }
  ++joint_progress_;
  for (Worker& worker : workers_) {
    if (!worker.joint_call) continue;
    const uint64_t id = worker.joint_call->id;
    if (!leader_) {
      leader_ = index_of(worker);
      Writer body;
      body.put_list(left_out);
      reply(worker, id, {++joint_, {body.bytes().begin(), body.bytes().end()}, {}, /*leads=*/true});
    } else if (output_.is_tail()) {
      output_.send_to_worker(header_for(worker, MessageType::started, id), {});
    }
  }
}

// Drops the checkpoint task, finished or not.
void StateMachine::end_leading() {
  led_by_.reset();
  if (!store_.end_task()) return;
  for (Worker& worker : workers_) worker.gradients.clear();  // They were for the old weights.
}

// The leader gets its reply after this. The others wait without a timeout, and rely on the leader's
// timeout to detect that this server has stalled.
void StateMachine::release_followers(const Reply& outcome) {
  for (Worker& worker : workers_) {
    if (worker.joint_call && leader_ != index_of(worker)) {
      reply(worker, worker.joint_call->id, outcome);
    }
    worker.joint_call.reset();
  }
  leader_.reset();
  ++joint_progress_;
}

// Workers that wait for others are released together, so only the first is reported.
std::optional<StateMachine::Wait> StateMachine::wait() const {
  const auto waiter = std::ranges::find_if(workers_, [&](const Worker& worker) {
    return leader_ != index_of(worker) && (worker.joint_call || blocked_in_step(worker));
  });
  if (waiter == workers_.end()) return std::nullopt;
  Wait wait{
      index_of(*waiter),
      waiter->joint_call ? waiter->joint_call->description : str_format("step {}", waiter->steps),
      {},
      joint_progress_ + waiter->steps};
  for (const Worker& other : workers_) {
    const bool missing = leader_              ? leader_ == index_of(other)
                         : waiter->joint_call ? !other.joint_call
                                              : other.steps + policy_.window < waiter->steps;
    if (other.state == WorkerState::open && missing) wait.late.push_back(index_of(other));
  }
  return wait;
}

}  // namespace plait::ps
