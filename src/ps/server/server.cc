// A parameter server's main loop, and the state machine that takes each worker through its current
// request. All state belongs to the one thread that is in Server::run(), so there is no lock.
//
// In sync mode, a training step is complete once all workers have ended it. A "deferred update" is
// the part of its gradients that has not been applied to the rows yet. "Lent" memory is a worker's
// shared memory, which the server uses in place. protocol.h explains the commands and joint
// operations.

#include "ps/server/server.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

#include "ps/shared_batches.h"

namespace plait::ps {
namespace {

// How many chunks may be in flight to or from one worker.
constexpr size_t kChunkWindow = 3;
// An idle server applies deferred updates in portions of this size. A request that arrives
// meanwhile waits for at most one portion.
constexpr size_t kIdlePortionBytes = 512 << 10;

// Takes in the messages that have arrived: releasing the event loop's lock runs one pass, or
// "turn", of the loop.
void turn_once(Loop& loop) { const Loop::Lock access(loop); }

}  // namespace

Server::Server(const JobChannel& channel, const ShardContext& context, Mode mode,
               std::optional<uint64_t> staleness)
    : channel_(channel), mode_(mode), staleness_(staleness), store_(context) {
  workers_.reserve(channel.workers.size());
  for (const MemberIndex member : channel.workers) {
    WorkerState& worker = workers_.emplace_back();
    worker.member = member;
    worker.rank = channel.group().members()[member];
    end_request(worker);
  }
}

bool Server::run(bool until_barrier) {
  barrier_ended_ = false;
  const auto end_waits = [](Server* server) {
    server->workers_wait_.reset();
    server->idle_wait_.reset();
  };
  try {
    const std::unique_ptr<Server, decltype(end_waits)> on_exit(this, end_waits);
    serve(until_barrier);
  } catch (const Error&) {
    // A worker that has failed frees its shared memory, which may have caused this error. So turn
    // the loop once, and throw that worker's failure if it has arrived.
    turn_once(channel_.loop());
    channel_.throw_if_failed();
    channel_.give_up();
    throw;
  } catch (...) {
    channel_.give_up();
    throw;
  }
  return until_barrier && barrier_ended_;
}

void Server::serve(bool until_barrier) {
  const auto any_ready = [&] {
    return std::ranges::any_of(workers_, [&](const auto& worker) { return can_advance(worker); });
  };
  const auto finished = [&] {
    return (until_barrier && barrier_ended_) ||
           std::ranges::all_of(workers_, [](const WorkerState& worker) {
             return worker.phase == Phase::closed && worker.outgoing.empty();
           });
  };
  // This thread turns the event loop for the whole run, so that the loop's own thread does not
  // compete for the core.
  Loop::Waiter waiter(channel_.loop());
  Time next_tick = channel_.loop().now() + kTick;
  while (!finished()) {
    if (!deferred_shards_.empty() && !any_ready()) {
      apply_deferred(kIdlePortionBytes);
      turn_once(channel_.loop());
    }
    if (!deferred_shards_.empty() || channel_.wait(waiter, any_ready, next_tick)) {
      idle_wait_.reset();
      for (WorkerState& worker : workers_) advance(worker);
    }
    if (const Time now = channel_.loop().now(); now >= next_tick) {
      if (caller_state_.load() == CallerState::destroyed) return;
      next_tick = now + kTick;
      if (!report_workers_wait()) report_idle_wait();
      channel_.check_interrupt();
    }
  }
}

bool Server::can_advance(const WorkerState& worker) const {
  if (!worker.outgoing.empty() && worker.outgoing.front().ended()) return true;
  if (worker.phase == Phase::pulling) return worker.outgoing.size() < kChunkWindow;
  if (worker.phase == Phase::pushing_lent) return true;
  if (worker.phase == Phase::closing) return worker.outgoing.empty();
  return !worker.incoming.empty() && worker.incoming.front().transfer.ended();
}

// One worker's turn: at most one request or one chunk.
void Server::advance(WorkerState& worker) {
  while (!worker.outgoing.empty() && worker.outgoing.front().succeeded()) {
    worker.outgoing.pop_front();
  }
  if (worker.phase == Phase::pulling) {
    if (worker.outgoing.size() < kChunkWindow) send_rows(worker);
    return;
  }
  if (worker.phase == Phase::pushing_lent) {
    return on_chunk(worker, worker.chunking.of_push(*worker.lent, worker.chunks_done));
  }
  if (worker.phase == Phase::closing && worker.outgoing.empty()) return close_worker(worker);
  if (worker.incoming.empty() || !worker.incoming.front().transfer.succeeded()) return;
  worker.arguments = std::move(worker.incoming.front().buffer);
  worker.incoming.pop_front();
  if (worker.phase == Phase::awaiting_request) return on_request(worker);
  if (worker.phase == Phase::awaiting_arguments) return execute(worker);
  on_chunk(worker, std::move(worker.arguments));
}

void Server::post_receive(WorkerState& worker, size_t size_bytes, Tag tag) {
  const Buffer buffer = buffers_.take(size_bytes);
  worker.incoming.push_back({buffer, channel_.recv(buffer, worker.member, tag)});
}

// Gets ready for the worker's next request.
void Server::end_request(WorkerState& worker) {
  worker.phase = Phase::awaiting_request;
  worker.arguments = {};
  worker.lent.reset();
  worker.chunks_done = 0;
  worker.refused = 0;
  post_receive(worker, sizeof(Request), kRequestTag);
}

// Replies to `close`. The worker may exit once it has this reply. So this runs only when all
// earlier sends have ended, including the chunks of a prefetch that the worker never collected.
void Server::close_worker(WorkerState& worker) {
  acknowledge_steps(worker, worker.steps);
  reply(worker, ReplyHeader::of(/*value=*/0, worker.unreported));
  worker.phase = Phase::closed;
  worker.gradients.clear();
  worker.rates.clear();
  advance_steps();
}

void Server::reply(WorkerState& worker, const ReplyHeader& header, Tag tag) {
  worker.outgoing.push_back(channel_.send(buffers_.copy(bytes_of(header)), worker.member, tag));
}

void Server::on_request(WorkerState& worker) {
  worker.request = *std::exchange(worker.arguments, {}).as<Request>();
  if (worker.request.argument_bytes == 0) return execute(worker);
  worker.phase = Phase::awaiting_arguments;
  post_receive(worker, worker.request.argument_bytes, kArgumentTag);
}

// Starts a request whose arguments have arrived.
void Server::execute(WorkerState& worker) {
  const Request& request = worker.request;
  const Bytes arguments = worker.arguments.bytes();
  // A request from the leader of a joint operation is progress, so the others' timeout restarts.
  if (&worker == leader_) workers_wait_.reset();
  // Apply deferred updates first: the other commands need current rows. `close` must apply them
  // too, since the deferred gradients may lie in the memory of the worker that leaves.
  if (request.command != Command::pull && request.command != Command::push &&
      request.command != Command::step && request.command != Command::set_lr) {
    apply_all_deferred();
  }
  switch (request.command) {
    case Command::pull:
      return begin_pull(worker);
    case Command::push:
    case Command::assign:
      return begin_push(worker);
    case Command::set_lr:
      if (mode_ == Mode::sync) {
        worker.rates[request.table] = std::bit_cast<double>(request.value);
      } else {
        store_.shard(request.table).set_lr(std::bit_cast<double>(request.value));
      }
      break;
    case Command::step:
      ++worker.steps;
      advance_steps();
      break;
    case Command::close:
      worker.phase = Phase::closing;
      return;
    case Command::begin_joint:
      worker.joint_operation = Reader(arguments).get_text();
      advance_steps();
      break;
    case Command::end_joint:
      Reader::require(&worker == leader_);
      end_joint_operation(Reader(arguments).get<ReplyHeader>());
      break;
    default: {
      const Reply result = store_.execute(request, arguments);
      ReplyHeader header = ReplyHeader::of(result.value, result.failure);
      header.body_bytes = result.body.size();
      reply(worker, header);
      if (result.body.empty()) break;
      const Buffer body = buffers_.copy(result.body);
      worker.outgoing.push_back(channel_.send(body, worker.member, kResultTag));
    }
  }
  end_request(worker);
}

// Here and in begin_push(), a request is dropped if its memory is gone because the worker has died.
// The receive for the next request then fails the job, with an error that names that worker.
void Server::begin_pull(WorkerState& worker) {
  const Request& request = worker.request;
  Reader::require(request.count != 0 &&
                  worker.arguments.size_bytes() == request.count * sizeof(Key));
  worker.shard = &store_.shard(request.table);
  worker.chunking = Chunking(request.count, worker.shard->spec().shape.dim);
  worker.shard->apply_deferred_for({worker.arguments.as<const Key>(), request.count});
  if (request.shared) {
    worker.lent = channel_.map(worker.member, request.shared, worker.chunking.pull_bytes());
    if (!worker.lent) return end_request(worker);
  }
  worker.phase = Phase::pulling;
  send_rows(worker);
}

// Serves the next chunk of a pull.
void Server::send_rows(WorkerState& worker) {
  Shard& shard = *worker.shard;
  const size_t chunk = worker.chunks_done++;
  const std::span keys(worker.arguments.as<const Key>() + worker.chunking.first(chunk),
                       worker.chunking.count(chunk));
  const Buffer rows = worker.lent
                          ? worker.chunking.of_pull(*worker.lent, chunk)
                          : buffers_.take(keys.size() * shard.spec().shape.dim * sizeof(float));
  {
    const TraceSpan span(channel_.trace(), "ps", "serve pull");
    worker.refused += shard.pull(keys, rows.as<float>(), worker.request.create != 0, store_.steps);
  }
  worker.outgoing.push_back(
      channel_.send(worker.lent ? Buffer() : rows, worker.member, kResultTag));
  if (worker.chunks_done < worker.chunking.chunks()) return;
  reply(worker, ReplyHeader::of(/*value=*/0, shard.limit_failure(worker.refused, "stored")));
  end_request(worker);
}

void Server::begin_push(WorkerState& worker) {
  const Request& request = worker.request;
  Shard& shard = *(worker.shard = &store_.shard(request.table));
  const size_t dim = shard.spec().shape.dim;
  if (request.command == Command::push && mode_ == Mode::sync) {
    worker.gradients.try_emplace(request.table, dim, store_.context.kernels, buffers_)
        .first->second.begin_push();
  } else if (request.command == Command::push) {
    worker.update = shard.begin_update(/*gradient_scale=*/1);
  }
  if (request.count == 0) return end_request(worker);
  worker.chunking = Chunking(request.count, dim);
  if (request.shared) {
    worker.phase = Phase::pushing_lent;
    worker.lent =
        borrow_push(channel_, worker.member, request.shared, worker.chunking.push_bytes());
    if (!worker.lent) end_request(worker);
    return;
  }
  worker.phase = Phase::pushing;
  for (size_t chunk = 0; chunk < std::min(kChunkWindow, worker.chunking.chunks()); ++chunk) {
    post_receive(worker, worker.chunking.chunk_bytes(chunk), kArgumentTag);
  }
}

// Handles the next chunk of a push or an assign. In sync mode gradients wait for the step.
void Server::on_chunk(WorkerState& worker, Buffer memory) {
  Shard& shard = *worker.shard;
  const size_t number = worker.chunks_done++;
  {
    const TraceSpan span(channel_.trace(), "ps", "serve push");
    RowChunk chunk(std::move(memory), worker.chunking.count(number));
    if (worker.request.command == Command::assign) {
      worker.refused += shard.assign(chunk.keys, chunk.values, store_.steps);
    } else if (mode_ == Mode::sync) {
      worker.gradients.at(worker.request.table).add(std::move(chunk));
    } else {
      worker.refused += shard.push(chunk.keys, chunk.values, worker.update, store_.steps);
    }
  }
  if (!worker.lent && number + kChunkWindow < worker.chunking.chunks()) {
    post_receive(worker, worker.chunking.chunk_bytes(number + kChunkWindow), kArgumentTag);
  }
  if (worker.chunks_done < worker.chunking.chunks()) return;
  if (worker.request.command == Command::assign) {
    reply(worker, ReplyHeader::of(/*value=*/0, shard.limit_failure(worker.refused, "imported")));
  } else if (!worker.unreported) {
    worker.unreported = shard.limit_failure(worker.refused, "trained");
  }
  end_request(worker);
}

}  // namespace plait::ps
