// A worker's program: it makes the script's calls as Job and Table do, and notes their results.

#include <algorithm>
#include <bit>

#include "base/text.h"
#include "ps/checkpoint/checkpoint.h"
#include "simulator/tables_member.h"

namespace plait::sim::tables {
namespace {

using namespace std::chrono_literals;
using ps::Command;
using ps::Reply;
using ps::Task;

bool mentions(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

class Worker {
 public:
  Worker(Environment& environment, Member& member, ps::Client& client, Mount& files, size_t index)
      : environment_(environment), member_(member), client_(client), files_(files), index_(index) {}

  Task run();

 private:
  struct Prefetch {
    Call* call;
    ps::Transfer transfer;
  };

  std::string error_of(const Error& error) const;
  void expect_refusal(const std::string& error);
  void acknowledge(size_t round);
  std::vector<ps::TableBatch> batches_of(const Call& call);
  Task compute(Duration duration);
  Task make(Call& call);
  Task finish(Prefetch prefetch);
  Task step(Round& round);
  Task join(Round& round);
  Coroutine<Reply> lead(const Round& round);
  Coroutine<Reply> measure(size_t table);
  void note_checkpoint(const Round& round, const Result& result);

  Environment& environment_;
  Member& member_;
  ps::Client& client_;
  Mount& files_;
  const size_t index_;
  Script& script_ = environment_.script;
  WorkerPlan& own_ = script_.workers[index_];
  std::vector<std::shared_ptr<ps::TableState>> tables_;
  std::deque<Prefetch> prefetches_;
  std::deque<size_t> open_steps_;  // Their rounds.
  std::optional<size_t> acknowledged_save_;
  bool has_base_ = false;  // Whether a delta is sure to find the checkpoint that it adds to.
};

// For a catch block. Throws again if the job has failed.
std::string Worker::error_of(const Error& error) const {
  if (member_.node()->failure() != nullptr || !member_.is_alive()) throw;
  return error.what();
}

void Worker::expect_refusal(const std::string& error) {
  if (mentions(error, "is full")) {
    ++environment_.counts["refusals by max_bytes"];
  } else {
    environment_.problems.push_back(
        str_format("worker {} in round {}: {}", index_, own_.round, error));
  }
}

// Until the side that loses a split has noticed it, its servers may acknowledge what the job drops.
void Worker::acknowledge(size_t round) {
  if (!script_.split_in) own_.acknowledged = std::max(own_.acknowledged, round + 1);
}

std::vector<ps::TableBatch> Worker::batches_of(const Call& call) {
  std::vector<ps::TableBatch> batches;
  for (const Batch& batch : call.batches) {
    const std::shared_ptr<ps::TableState>& table = tables_[batch.table];
    batches.push_back({table, client_.split_batch(*table, batch.keys), batch.create});
  }
  return batches;
}

Task Worker::compute(Duration duration) {
  member_.is_computing = true;
  co_await member_.rank().sleep(duration);
  member_.is_computing = false;
  co_return {};
}

Task Worker::finish(Prefetch prefetch) {
  Call& call = *prefetch.call;
  for (Batch& batch : call.batches) {
    batch.seen.resize(batch.keys.size() * tables_[batch.table]->spec.shape.dim);
  }
  const auto take = [&](const ps::Piece& piece) {
    const ps::TableBatch& batch = prefetch.transfer.batches[piece.batch];
    const size_t dim = batch.table->spec.shape.dim;
    for (size_t i = 0; i < piece.count; ++i) {
      std::copy_n(piece.values + i * dim, dim,
                  &call.batches[piece.batch].seen[batch.keys->positions[piece.first + i] * dim]);
    }
  };
  try {
    co_await client_.finish_pull(prefetch.transfer, std::ref(take));
  } catch (const Error& error) {
    expect_refusal(error_of(error));
    call.was_refused = true;
  }
  call.finished_in = own_.round;
  co_return {};
}

Task Worker::make(Call& call) {
  using enum Call::Kind;
  ps::TableState* const table =
      call.batches.empty() ? nullptr : tables_[call.batches[0].table].get();
  if (call.kind == pull || call.kind == prefetch) {
    std::ranges::transform(script_.workers, call.acknowledged.begin(), &WorkerPlan::acknowledged);
    ps::Transfer transfer = co_await client_.begin_pull(batches_of(call));
    Prefetch begun{&call, std::move(transfer)};
    if (call.kind == pull) co_return co_await finish(std::move(begun));
    prefetches_.push_back(std::move(begun));
  } else if (call.kind == finish_prefetch) {
    co_await finish(std::move(prefetches_.front()));
    prefetches_.pop_front();
  } else if (call.kind == push) {
    ps::Transfer transfer = client_.prepare_push(batches_of(call));
    for (const ps::Piece& piece : transfer.pieces) {
      const ps::TableBatch& batch = transfer.batches[piece.batch];
      for (size_t i = 0; i < piece.count; ++i) {
        script_.gradient(call, call.batches[piece.batch].table,
                         batch.keys->distinct[piece.first + i], index_, own_.round,
                         piece.values + i * batch.table->spec.shape.dim);
      }
    }
    co_await client_.send(transfer, call.held);
  } else if (call.kind == set_lr) {
    co_await client_.set_lr(*table, call.number);
  } else if (call.kind == Call::Kind::compute) {
    co_await this->compute(std::chrono::microseconds(static_cast<int>(call.number)));
  } else {
    co_await client_.tell_all({.command = call.kind == scale ? Command::scale : Command::discard,
                               .table = table != nullptr ? table->id : 0,
                               .count = call.kind == discard_all ? 1U : 0U,
                               .value = std::bit_cast<uint64_t>(call.number)});
  }
  co_return {};
}

// A step that reports a refusal may leave earlier ones unacknowledged.
Task Worker::step(Round& round) {
  Result result;
  open_steps_.push_back(own_.round);
  try {
    co_await client_.step();
  } catch (const Error& error) {
    expect_refusal(result.error = error_of(error));
  }
  while (open_steps_.size() > script_.policy.window &&
         (result.error.empty() || script_.is_sync())) {
    acknowledge(open_steps_.front());
    open_steps_.pop_front();
  }
  round.results[index_] = result;
  co_return {};
}

// The reply's value has the bits of the squared norm.
Coroutine<Reply> Worker::measure(size_t table) {
  Writer arguments;
  arguments.put_list(std::vector{tables_[table]->id});
  const std::vector<Reply> replies =
      co_await client_.request_all({Command::measure}, arguments.bytes());
  double square = 0;
  for (const Reply& reply : replies) square += Reader(reply.body).get<double>();
  co_return Reply{std::bit_cast<uint64_t>(square)};
}

// A load's reply has the steps, and in its lowest byte the round of the save.
Coroutine<Reply> Worker::lead(const Round& round) {
  if (round.end == Round::End::measure) co_return co_await measure(round.table);
  if (round.end == Round::End::evict) {
    const uint64_t rows = co_await client_.request_sum(
        {Command::evict, 0, tables_[round.table]->id, round.min_count, round.max_age});
    co_return Reply{rows};
  }
  environment_.on_moment(Moment::checkpoint, member_);
  const uint64_t failovers = client_.requests().failovers();
  if (round.end == Round::End::load) {
    const ps::Progress progress;
    const Reply steps = co_await ps::load_checkpoint(client_, files_, kFolder, progress);
    if (client_.requests().failovers() != failovers) ++environment_.counts["failovers in a load"];
    const Reply list = co_await client_.request_one(/*partition=*/0, {Command::list});
    co_return Reply{steps.value << 8 | (list.value & UINT8_MAX)};
  }
  files_.tag = own_.round;
  const ps::SaveOptions options{.delta = round.end == Round::End::delta};
  int attempts = 0;
  const ps::Client::Lead save = [&] {
    if (++attempts == 2) ++environment_.counts["saves retried"];
    return ps::save_checkpoint(client_, files_, kFolder, options);
  };
  co_return co_await client_.repeat_after_failover(save);
}

// A save or a load may fail only if the disk does, or for lack of a checkpoint to build on.
void Worker::note_checkpoint(const Round& round, const Result& result) {
  const bool loads = round.end == Round::End::load;
  if (result.error.empty()) {
    ++environment_.counts[loads ? "loads" : round.end == Round::End::delta ? "deltas" : "saves"];
    if (loads && result.value < acknowledged_save_)
      environment_.problems.emplace_back("an old save is loaded");
    has_base_ = true;
    if (loads) return;
    acknowledged_save_ = own_.round;
    environment_.acknowledged_save = std::max(environment_.acknowledged_save, acknowledged_save_);
    return;
  }
  ++environment_.counts[loads ? "failed loads" : "failed saves"];
  const bool lacks_base =
      loads ? !acknowledged_save_ : mentions(result.error, "a delta adds to") && !has_base_;
  if (!loads) has_base_ = false;
  if (lacks_base || mentions(result.error, "simulated")) return;
  environment_.problems.push_back(str_format("round {} fails: {}", own_.round, result.error));
}

// Calls again if the leader has died. A load that is half done must then not fail.
Task Worker::join(Round& round) {
  using enum Round::End;
  const std::string description = round.end == barrier ? std::string(ps::kBarrierOperation)
                                                       : str_format("round {}", own_.round);
  ps::Client::Lead leads;
  if (round.end != barrier) leads = [&] { return lead(round); };
  if (round.end == evict || round.end == load) client_.invalidate_prefetches();
  const uint64_t failed_calls = environment_.disk.failed_calls;
  Result result;
  for (bool again = true; again;) {
    result = {};
    try {
      const Reply reply = co_await client_.run_jointly(description, leads);
      result.value = round.end == load ? reply.value & UINT8_MAX : reply.value;
      if (round.end == Round::End::measure) result.square = std::bit_cast<double>(reply.value);
      if (round.end == load) client_.set_steps(reply.value >> 8);
    } catch (const Error& error) {
      result.error = error_of(error);
    }
    again = mentions(result.error, "call that again");
    if (again) ++environment_.counts["leaders lost"];
    if (again) environment_.disk.mend();
    if (again && round.saves()) has_base_ = false;
  }
  // The manifest may be newer than the servers' checkpoint: a save that is repeated may have failed
  // after its commit, or the other side of a split may have saved.
  if (round.saves() && (environment_.disk.failed_calls != failed_calls || script_.split_in))
    has_base_ = false;
  acknowledge(own_.round);
  round.results[index_] = result;
  if (round.saves() || round.end == load) {
    note_checkpoint(round, result);
  } else if (!result.error.empty()) {
    environment_.problems.push_back(str_format("round {} fails: {}", own_.round, result.error));
  }
  co_return {};
}

Task Worker::run() {
  for (const TablePlan& plan : script_.tables) {
    std::shared_ptr<ps::TableState> table = co_await client_.declare(plan.name, plan.spec);
    tables_.push_back(table);
  }
  for (; own_.round < script_.rounds.size(); ++own_.round) {
    Round& round = script_.rounds[own_.round];
    for (Call& call : round.calls[index_]) {
      environment_.on_moment(Moment::call, member_);
      co_await make(call);
    }
    environment_.on_moment(Moment::call, member_);
    if (own_.round == own_.closes_in) break;
    if (own_.round + 1 == script_.rounds.size() && script_.awaits_fills) {
      for (Duration pause = 200us; environment_.awaits_replacement(); pause *= 2)
        co_await compute(pause);
    }
    if (round.end == Round::End::step) {
      co_await step(round);
    } else {
      co_await join(round);
    }
  }
  environment_.on_moment(Moment::call, member_);
  if (own_.round == own_.closes_in && environment_.random.one_in(2)) {
    member_.rank().process().stall(5ms);  // From its next wait on, with requests still queued.
  }
  try {
    co_await client_.close();
  } catch (const Error& error) {
    expect_refusal(error_of(error));
  }
  acknowledge(own_.round);
  own_.has_closed = true;
  co_return {};
}

}  // namespace

Task run_script(Environment& environment, Member& member, ps::Client& client, Mount& files,
                size_t worker) {
  Worker program(environment, member, client, files, worker);
  co_return co_await program.run();
}

}  // namespace plait::sim::tables
