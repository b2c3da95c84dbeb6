// A worker's pulls and pushes. The distinct keys of each table are split by partition, and all
// tables' keys for one partition share a request. Their rows move in parts, or through shared
// memory within a host. The Client belongs to one thread at a time, so there is no lock.
//
// A "position" is an index into the keys as the user gave them, and a "prefetch" is a pull that the
// user finishes in a later call.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/text.h"
#include "ps/client/client.h"
#include "ps/row_chunk.h"

namespace plait::ps {
namespace {

size_t dim_of(const TableBatch& batch) { return batch.table->spec.shape.dim; }

// Calls `body(index in the piece, position, count)` for each run of adjacent positions.
template <typename Body>
void for_each_run(const ShardedBatch& keys, const Piece& piece, Body body) {
  const uint32_t* const positions = keys.positions.data() + piece.first;
  for (size_t begin = 0, end = 1; begin < piece.count; begin = end++) {
    while (end < piece.count && positions[end] == positions[end - 1] + 1) ++end;
    body(begin, positions[begin], end - begin);
  }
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

// Cuts the batches of a Transfer into parts, and gathers each partition's parts into requests.
class Planner {
 public:
  Planner(Transfer& transfer, SharedBatches& memory, const ClientTuning& tuning, bool is_pull)
      : transfer_(transfer), memory_(memory), tuning_(tuning), is_pull_(is_pull) {
    for (const TableBatch& batch : transfer.batches) {
      total_bytes_ += RowChunk::size_bytes(batch.keys->distinct.size(), dim_of(batch));
    }
  }

  // A push has a part even for a table without keys here, so that all partitions count the table's
  // updates alike. A push that travels as messages has short requests, so that the server works on
  // one while the next is on its way.
  void add_partition(size_t partition) {
    partition_ = partition;
    shares_push_ = !is_pull_ && memory_.shares_push(partition, total_bytes_);
    const size_t limit = is_pull_ || shares_push_ ? tuning_.request_bytes : tuning_.part_bytes;
    for (size_t index = 0; index < transfer_.batches.size(); ++index) {
      const TableBatch& batch = transfer_.batches[index];
      const size_t dim = dim_of(batch);
      const size_t max_rows = divide_up(tuning_.part_bytes, RowChunk::size_bytes(1, dim));
      const size_t begin = batch.keys->starts[partition];
      const size_t end = batch.keys->starts[partition + 1];
      if (is_pull_ && begin == end) continue;
      size_t first = begin;
      do {
        const Part part{batch.table->id, static_cast<uint32_t>(std::min(max_rows, end - first)),
                        first == begin, batch.create};
        const size_t size_bytes = is_pull_ ? part.weights_bytes(dim) : part.chunk_bytes(dim);
        // The slack keeps a full request within its size class in the buffer pool.
        if (offsets_.back() + size_bytes + limit / 64 > limit) end_request();
        transfer_.pieces.push_back(
            {index, first, part.count, transfer_.exchanges.size(), parts_.size()});
        parts_.push_back(part);
        offsets_.push_back(offsets_.back() + size_bytes);
        first += part.count;
      } while (first < end);
    }
    end_request();
  }

 private:
  std::span<Piece> open_pieces() const { return std::span(transfer_.pieces).last(parts_.size()); }
  const Key* keys_of(const Piece& piece) const {
    return transfer_.batches[piece.batch].keys->distinct.data() + piece.first;
  }

  void end_request() {
    if (parts_.empty()) return;
    const Request request{is_pull_ ? Command::pull : Command::push, 0, 0, parts_.size()};
    const auto exchange = std::make_shared<Exchange>(
        Exchange{{.partition = static_cast<uint32_t>(partition_), .request = request}});
    is_pull_ ? write_pull(*exchange) : write_push(*exchange);
    std::ranges::copy(parts_, exchange->body.rows.as<Part>());
    transfer_.exchanges.push_back(exchange);
    parts_.clear();
    offsets_.assign(1, 0);
  }

  void write_pull(Exchange& exchange) {
    size_t key_count = 0;
    for (size_t i = 0, message_start = 0; i < parts_.size(); ++i) {
      key_count += parts_[i].count;
      const bool is_last = i + 1 == parts_.size();
      if (!is_last && offsets_[i + 2] - message_start <= tuning_.part_bytes) continue;
      parts_[i].ends_message = 1;
      message_start = offsets_[i + 1];
    }
    const size_t list_bytes = Part::list_bytes(parts_.size());
    exchange.body = memory_.for_push(list_bytes + key_count * sizeof(Key), /*share=*/false);
    Key* keys = exchange.body.rows.slice(list_bytes, 0).as<Key>();
    for (const Piece& piece : open_pieces()) keys = std::copy_n(keys_of(piece), piece.count, keys);
    exchange.destination = memory_.for_pull(partition_, offsets_.back());
    exchange.offsets = offsets_;
    exchange.rows.reserve(parts_.size());
  }

  void write_push(Exchange& exchange) {
    const size_t list_bytes = Part::list_bytes(parts_.size());
    exchange.body = memory_.for_push(list_bytes + offsets_.back(), shares_push_);
    for (Piece& piece : open_pieces()) {
      const RowChunk chunk(exchange.body.rows.slice(list_bytes + offsets_[piece.part], 0),
                           piece.count);
      std::copy_n(keys_of(piece), piece.count, chunk.keys.begin());
      piece.values = chunk.values;
    }
  }

  Transfer& transfer_;
  SharedBatches& memory_;
  const ClientTuning& tuning_;
  const bool is_pull_;
  size_t total_bytes_ = 0;
  size_t partition_ = 0;
  bool shares_push_ = false;
  std::vector<Part> parts_;  // Of the request that is being made.
  std::vector<size_t> offsets_ = {0};
};

size_t body_bytes(const Transfer& transfer) {
  size_t size_bytes = 0;
  for (const auto& exchange : transfer.exchanges) size_bytes += exchange->body.rows.size_bytes();
  return size_bytes;
}

std::string describe(const Transfer& transfer) {
  size_t keys = 0;
  for (const TableBatch& batch : transfer.batches) keys += batch.keys->keys.size();
  if (transfer.batches.size() != 1) {
    return str_format("{} tables: {} keys", transfer.batches.size(), keys);
  }
  return str_format("{}: {} keys", transfer.batches[0].table->name, keys);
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
  return table.last_batch = std::make_shared<const ShardedBatch>(keys, shape, partitions());
}

// Allocates all before anything is sent, since running out of memory halfway would fail the job.
Transfer Client::plan(std::vector<TableBatch> batches, Command command) {
  Transfer transfer{.batches = std::move(batches), .step = steps(), .epoch = epoch_};
  Planner planner(transfer, requests_.batches(), tuning_, command == Command::pull);
  for (size_t partition = 0; partition < partitions(); ++partition) {
    planner.add_partition(partition);
  }
  if (partitions() > 1) std::ranges::stable_sort(transfer.pieces, {}, &Piece::batch);
  return transfer;
}

Coroutine<Transfer> Client::begin_pull(std::vector<TableBatch> batches) {
  Transfer pull = plan(std::move(batches), Command::pull);
  co_await make_room(body_bytes(pull));
  for (const std::shared_ptr<Exchange>& exchange : pull.exchanges) requests_.submit(exchange);
  co_return pull;
}

Task Client::collect(Transfer& pull, std::function<void(const Piece&)> take) {
  for (Piece& piece : pull.pieces) {
    const Exchange* const exchange = pull.exchanges[piece.exchange].get();
    const auto arrived = [exchange, part = piece.part] {
      return part < exchange->rows.size() || exchange->answered;
    };
    if (!arrived()) co_await wait(exchange->header.partition, Timeout::usual, arrived);
    Reader::require(piece.part < exchange->rows.size());
    piece.values = exchange->rows[piece.part].as<float>();
    if (take) take(piece);
  }
  co_await await_replies(pull.exchanges);
  co_return {};
}

// For each batch, a byte for each distinct key: whether its row may have changed since the pull.
Coroutine<std::vector<std::vector<std::byte>>> Client::find_changed(const Transfer& pull) {
  std::vector<std::vector<std::byte>> changed;
  changed.reserve(pull.batches.size());
  for (const TableBatch& batch : pull.batches) {
    changed.emplace_back(batch.keys->distinct.size(), std::byte{1});
  }
  if (pull.epoch != epoch_) co_return changed;  // A load, import or eviction has come in between.
  Exchanges sent;
  for (const std::shared_ptr<Exchange>& exchange : pull.exchanges) {
    const Request request{Command::find_changed, 0, 0, exchange->header.request.count, pull.step};
    sent.push_back(submit(exchange->header.partition, request, exchange->body.rows));
  }
  const std::vector<Reply> replies = co_await await_replies(std::move(sent));
  std::vector<size_t> read(replies.size());
  for (const Piece& piece : pull.pieces) {
    const std::vector<std::byte>& flags = replies[piece.exchange].body;
    const size_t start = std::exchange(read[piece.exchange], read[piece.exchange] + piece.count);
    Reader::require(start + piece.count <= flags.size());
    std::copy_n(flags.data() + start, piece.count, changed[piece.batch].data() + piece.first);
  }
  co_return changed;
}

// Pulls again those of a prefetch's rows that have changed since it began, over the old ones.
Task Client::refresh(Transfer& pull) {
  const std::vector<std::vector<std::byte>> changed = co_await find_changed(pull);
  std::vector<std::vector<Key>> keys(pull.batches.size());
  std::vector<std::vector<float*>> targets(pull.batches.size());
  for (const Piece& piece : pull.pieces) {
    const TableBatch& batch = pull.batches[piece.batch];
    for (size_t i = 0; i < piece.count; ++i) {
      if (changed[piece.batch][piece.first + i] == std::byte{0}) continue;
      keys[piece.batch].push_back(batch.keys->distinct[piece.first + i]);
      targets[piece.batch].push_back(piece.values + i * dim_of(batch));
    }
  }
  std::vector<TableBatch> batches;
  for (size_t i = 0; i < keys.size(); ++i) {
    const std::shared_ptr<TableState>& table = pull.batches[i].table;
    batches.push_back(
        {table, std::make_shared<const ShardedBatch>(keys[i], table->spec.shape, partitions())});
  }
  Transfer again = co_await begin_pull(std::move(batches));
  const auto overwrite = [&](const Piece& piece) {
    const TableBatch& batch = again.batches[piece.batch];
    for (size_t i = 0; i < piece.count; ++i) {
      std::copy_n(piece.values + i * dim_of(batch), dim_of(batch),
                  targets[piece.batch][batch.keys->positions[piece.first + i]]);
    }
  };
  co_await collect(again, std::ref(overwrite));
  co_return {};
}

Task Client::finish_pull(Transfer& pull, std::function<void(const Piece&)> take) {
  TraceSpan span(trace_, "ps", "pull");
  if (span) span.set_detail(describe(pull));
  if (std::exchange(pull.used, true)) throw ArgumentError("a prefetch gives its rows only once");
  const bool is_sync = requests_.peers().policy().mode == Mode::sync;
  if (pull.epoch == epoch_ && (!is_sync || pull.step == steps())) {
    co_return co_await collect(pull, std::move(take));
  }
  co_await collect(pull, nullptr);
  co_await refresh(pull);
  for (const Piece& piece : pull.pieces) take(piece);
  co_return {};
}

Coroutine<Buffer> Client::finish_pull(Transfer& pull) {
  const ShardedBatch& keys = *pull.batches[0].keys;
  const size_t dim = dim_of(pull.batches[0]);
  Buffer result = buffers_.take(keys.keys.size() * dim * sizeof(float));
  float* const rows = result.as<float>();
  const auto take = [&](const Piece& piece) {
    for_each_run(keys, piece, [&](size_t index, size_t position, size_t count) {
      std::memcpy(rows + position * dim, piece.values + index * dim, count * dim * sizeof(float));
    });
  };
  co_await finish_pull(pull, std::ref(take));
  for (const auto [position, index] : keys.repeats) {
    std::copy_n(rows + keys.positions[index] * dim, dim, rows + position * dim);
  }
  pull.exchanges.clear();
  co_return result;
}

Transfer Client::prepare_push(std::vector<TableBatch> batches) {
  return plan(std::move(batches), Command::push);
}

Transfer Client::prepare_push(const std::shared_ptr<TableState>& table, std::span<const Key> keys,
                              const float* values) {
  Transfer push = prepare_push({{table, split_batch(*table, keys)}});
  const ShardedBatch& batch = *push.batches[0].keys;
  const size_t dim = table->spec.shape.dim;
  // Where the row of each distinct key was written. Needed only if keys repeat.
  std::vector<float*> sums(batch.repeats.empty() ? 0 : batch.distinct.size());
  bool finite = true;
  for (const Piece& piece : push.pieces) {
    for_each_run(batch, piece, [&](size_t index, size_t position, size_t count) {
      finite &= kernels_.copy(piece.values + index * dim, values + position * dim, count * dim);
    });
    for (size_t i = 0; i < piece.count && !sums.empty(); ++i) {
      sums[piece.first + i] = piece.values + i * dim;
    }
  }
  for (const auto [position, index] : batch.repeats) {
    finite &= kernels_.add(sums[index], values + position * dim, dim);
  }
  if (!finite) throw_not_finite(*table, batch, values);
  return push;
}

Task Client::send(Transfer& push, bool held, float scale) {
  TraceSpan span(trace_, "ps", "push");
  if (span) span.set_detail(describe(push));
  if (std::exchange(push.used, true)) throw ArgumentError("gradients are sent only once");
  for (size_t i = 0; i < push.pieces.size() && scale != 1; ++i) {
    const TableBatch& batch = push.batches[push.pieces[i].batch];
    const std::span values(push.pieces[i].values, push.pieces[i].count * dim_of(batch));
    for (float& value : values) value *= scale;
    if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) continue;
    throw ArgumentError(
        str_format("push to {}: a gradient times {} is not finite; nothing was sent",
                   title_of(batch.table->name), scale));
  }
  co_await make_room(body_bytes(push));
  for (const std::shared_ptr<Exchange>& exchange : std::exchange(push.exchanges, {})) {
    exchange->header.request.held = held ? 1 : 0;
    requests_.submit(exchange);
  }
  co_return {};
}

Task Client::assign(std::shared_ptr<TableState> table, std::span<const Key> keys,
                    const float* weights) {
  Transfer push = prepare_push(table, keys, weights);
  for (const std::shared_ptr<Exchange>& exchange : push.exchanges) {
    exchange->header.request.command = Command::assign;
    exchange->header.joint = joint_;
    requests_.submit(exchange);
  }
  co_await await_replies(std::move(push.exchanges));
  co_return {};
}

}  // namespace plait::ps
