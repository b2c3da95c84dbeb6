// A worker's pulls and pushes. A batch's distinct keys are split by server, and their rows move in
// chunks, or through shared memory within a host. All of it runs on the user's thread. Callers hold
// the job's call lock (in JobCore), which guards the Client. A "position" is an index into the keys
// as the user gave them, and a "prefetch" is a pull that the user finishes in a later call.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/text.h"
#include "ps/client/client.h"
#include "ps/row_chunk.h"

namespace plait::ps {
namespace {

Chunking chunking_of(const TableState& table, const ShardedBatch& batch, size_t server) {
  return {batch.count(server), table.spec.shape.dim};
}

// The distinct keys that belong to `server`.
std::span<const Key> keys_of(const ShardedBatch& batch, size_t server) {
  return std::span(batch.distinct).subspan(batch.starts[server], batch.count(server));
}

[[noreturn]] void throw_not_finite(const TableState& table, const ShardedBatch& batch,
                                   const float* values) {
  const size_t dim = table.spec.shape.dim;
  const std::span all(values, batch.keys.size() * dim);
  const auto bad = std::ranges::find_if(all, [](float value) { return !std::isfinite(value); });
  std::string cause = "the gradients of a repeated key add up to infinity";
  if (bad != all.end()) {
    const size_t row = (bad - all.begin()) / dim;
    cause = str_format("the gradient of key {} (row {} of the batch) is {}", batch.keys[row], row,
                       std::isnan(*bad) ? "NaN" : "infinite");
  }
  throw ArgumentError(str_format("push to {}: {}; nothing was sent", title_of(table.name), cause));
}

}  // namespace

std::shared_ptr<const ShardedBatch> Client::split_batch(TableState& table,
                                                        std::span<const Key> keys) const {
  if (table.last_batch && std::ranges::equal(keys, table.last_batch->keys)) return table.last_batch;
  if (keys.size() > ShardedBatch::kMaxKeys) {
    throw ArgumentError(str_format("{}: a batch has at most {} keys, not {}", title_of(table.name),
                                   ShardedBatch::kMaxKeys, keys.size()));
  }
  const TableShape& shape = table.spec.shape;
  if (shape.dense()) {
    const auto stray = std::ranges::find_if(keys, [&](Key key) { return !shape.holds(key); });
    if (stray != keys.end()) {
      throw ArgumentError(str_format("{} has the keys from 0 to {}, not {}", title_of(table.name),
                                     shape.dense_rows - 1, *stray));
    }
  }
  return table.last_batch = std::make_shared<const ShardedBatch>(keys, shape, servers());
}

Pull Client::begin_pull(const std::shared_ptr<TableState>& table, std::span<const Key> keys,
                        bool create) {
  Pull pull{table, split_batch(*table, keys), steps(), epoch_};
  const ShardedBatch& batch = *pull.batch;
  // Allocate before sending, since running out of memory halfway through would fail the job.
  std::vector<BatchBuffer> memory(servers());
  for (size_t server = 0; server < servers(); ++server) {
    memory[server] =
        shared_batches_.for_pull(server, chunking_of(*table, batch, server).pull_bytes());
  }
  const Loop::Waiter waiter(channel_.loop());
  make_room(batch.distinct.size() * sizeof(Key));
  for (size_t server = 0; server < servers(); ++server) {
    if (batch.count(server) == 0) continue;
    const SharedBuffer& shared = memory[server].shared;
    const Request request{Command::pull, create, table->id, batch.count(server), 0, 0, shared};
    send_request(server, request, std::as_bytes(keys_of(batch, server)));
    pull.replies.push_back(expect_reply(server));
  }
  for (size_t server = 0; server < servers(); ++server) {
    const Chunking chunking = chunking_of(*table, batch, server);
    for (size_t chunk = 0; chunk < chunking.chunks(); ++chunk) {
      const Buffer rows = chunking.of_pull(memory[server].rows, chunk);
      // Rows in shared memory are announced by an empty message.
      const Buffer message = memory[server].shared ? rows.slice(0, 0) : rows;
      pull.chunks.push_back({server, batch.starts[server] + chunking.first(chunk),
                             chunking.count(chunk), rows,
                             channel_.recv(message, channel_.servers[server], kResultTag)});
    }
  }
  return pull;
}

// Waits for a pull's rows, and returns a buffer with a row for each position in the batch. Only the
// first position of each key is filled in.
Buffer Client::collect(Pull& pull) {
  const ShardedBatch& batch = *pull.batch;
  const size_t row_bytes = pull.table->spec.shape.dim * sizeof(float);
  Buffer result = buffers_.take(batch.keys.size() * row_bytes);
  for (const Pull::PendingChunk& chunk : std::exchange(pull.chunks, {})) {
    await(chunk.transfer, chunk.server);
    const uint32_t* const positions = &batch.positions[chunk.first];
    // One copy for each run of adjacent positions.
    for (size_t begin = 0, end = 1; begin < chunk.count; begin = end++) {
      while (end < chunk.count && positions[end] == positions[end - 1] + 1) ++end;
      std::memcpy(result.as<std::byte>() + positions[begin] * row_bytes,
                  chunk.rows.as<std::byte>() + begin * row_bytes, (end - begin) * row_bytes);
    }
  }
  await_replies(std::exchange(pull.replies, {}));
  return result;
}

// Pulls again those of a prefetch's `rows` that steps have changed since the prefetch began.
void Client::refresh(const Pull& pull, float* rows) {
  const ShardedBatch& batch = *pull.batch;
  const Request request{Command::find_changed, /*create=*/0, pull.table->id, /*count=*/0,
                        pull.step};
  make_room(/*size_bytes=*/0);
  std::vector<PendingReply> pending;
  for (size_t server = 0; server < servers(); ++server) {
    if (batch.count(server) == 0) continue;
    pending.push_back(begin_request(server, request, std::as_bytes(keys_of(batch, server))));
  }
  std::vector<Key> keys;
  std::vector<uint32_t> positions;
  size_t index = 0;
  for (const Reply& reply : await_replies(pending)) {
    for (const std::byte changed : reply.body) {
      if (changed != std::byte{0}) {
        keys.push_back(batch.distinct.at(index));
        positions.push_back(batch.positions[index]);
      }
      ++index;
    }
  }
  Pull again = begin_pull(pull.table, keys, /*create=*/false);
  const Buffer fresh = collect(again);
  const size_t dim = pull.table->spec.shape.dim;
  for (size_t i = 0; i < keys.size(); ++i) {
    std::copy_n(fresh.as<float>() + i * dim, dim, rows + positions[i] * dim);
  }
  pull.table->last_batch = pull.batch;  // The next push will have these keys, not the changed ones.
}

Buffer Client::finish_pull(Pull& pull) {
  TraceSpan span(channel_.trace(), "ps", "pull");
  if (span) span.set_detail(str_format("{}: {} keys", pull.table->name, pull.batch->keys.size()));
  if (std::exchange(pull.taken, true)) throw ArgumentError("a prefetch gives its rows only once");
  const Loop::Waiter waiter(channel_.loop());
  Buffer result = collect(pull);
  const ShardedBatch& batch = *pull.batch;
  if (pull.epoch != epoch_) {  // A load, import or eviction has come in between.
    Pull again = begin_pull(pull.table, batch.keys, /*create=*/false);
    result = collect(again);
  } else if (mode_ == Mode::sync && pull.step != steps()) {
    refresh(pull, result.as<float>());
  }
  const size_t dim = pull.table->spec.shape.dim;
  float* const rows = result.as<float>();
  for (const auto [position, index] : batch.repeats) {
    std::copy_n(rows + batch.positions[index] * dim, dim, rows + position * dim);
  }
  // Frees the buffers of earlier sends, which the servers have received by now.
  make_room(/*size_bytes=*/0);
  return result;
}

// Copies `values` into a buffer of RowChunks for each server. The rows of a repeated key are summed
// in the batch's order. Throws unless all results are finite.
std::vector<BatchBuffer> Client::pack(const TableState& table, const ShardedBatch& batch,
                                      const float* values) {
  const size_t dim = table.spec.shape.dim;
  std::vector<BatchBuffer> memory(servers());
  // Where the row of each distinct key was written. Needed only if keys repeat.
  std::vector<float*> sums(batch.repeats.empty() ? 0 : batch.distinct.size());
  bool finite = true;
  const auto fill = [&](const RowChunk& chunk, size_t first) {
    const size_t count = chunk.keys.size();
    std::copy_n(&batch.distinct[first], count, chunk.keys.begin());
    const uint32_t* const positions = &batch.positions[first];
    // One copy for each run of adjacent positions.
    for (size_t begin = 0, end = 1; begin < count; begin = end++) {
      while (end < count && positions[end] == positions[end - 1] + 1) ++end;
      finite &= kernels_.copy(chunk.values + begin * dim, values + positions[begin] * dim,
                              (end - begin) * dim);
    }
    for (size_t i = 0; i < count && !sums.empty(); ++i) sums[first + i] = chunk.values + i * dim;
  };
  for (size_t server = 0; server < servers(); ++server) {
    const Chunking chunking = chunking_of(table, batch, server);
    memory[server] = shared_batches_.for_push(server, chunking.push_bytes());
    for (size_t chunk = 0; chunk < chunking.chunks(); ++chunk) {
      fill({chunking.of_push(memory[server].rows, chunk), chunking.count(chunk)},
           batch.starts[server] + chunking.first(chunk));
    }
  }
  for (const auto [position, index] : batch.repeats) {
    finite &= kernels_.add(sums[index], values + position * dim, dim);
  }
  if (!finite) throw_not_finite(table, batch, values);
  return memory;
}

// Every server gets a request, even with no keys, so that all count the table's updates alike.
void Client::send_rows(Command command, const TableState& table, const ShardedBatch& batch,
                       const float* values) {
  const std::vector<BatchBuffer> memory = pack(table, batch, values);
  const Loop::Waiter waiter(channel_.loop());
  for (size_t server = 0; server < servers(); ++server) {
    const BatchBuffer& target = memory[server];
    if (target.shared) shared_batches_.lend(target);
    send_request(server, {command, /*create=*/0, table.id, batch.count(server), /*value=*/0,
                          /*argument_bytes=*/0, target.shared});
    if (target.shared) continue;
    const Chunking chunking = chunking_of(table, batch, server);
    for (size_t chunk = 0; chunk < chunking.chunks(); ++chunk) {
      send(server, chunking.of_push(target.rows, chunk), kArgumentTag);
    }
  }
}

void Client::push(TableState& table, std::span<const Key> keys, const float* gradients) {
  TraceSpan span(channel_.trace(), "ps", "push");
  if (span) span.set_detail(str_format("{}: {} keys", table.name, keys.size()));
  const std::shared_ptr<const ShardedBatch> batch = split_batch(table, keys);
  make_room(RowChunk::size_bytes(batch->distinct.size(), table.spec.shape.dim));
  send_rows(Command::push, table, *batch, gradients);
}

void Client::assign(TableState& table, std::span<const Key> keys, const float* weights) {
  const std::shared_ptr<const ShardedBatch> batch = split_batch(table, keys);
  make_room(/*size_bytes=*/0);
  send_rows(Command::assign, table, *batch, weights);
  std::vector<PendingReply> replies;
  replies.reserve(servers());
  for (size_t server = 0; server < servers(); ++server) {
    if (batch->count(server) != 0) replies.push_back(expect_reply(server));
  }
  await_replies(replies);
}

}  // namespace plait::ps
