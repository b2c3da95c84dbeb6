#include "simulator/tables_checks.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>

#include "base/text.h"
#include "ps/checkpoint/checkpoint.h"
#include "ps/checkpoint/manifest.h"
#include "ps/server/server.h"

namespace plait::sim::tables {
namespace {

// The rounds from `first` on, and before `end`.
std::bitset<32> span_of_rounds(size_t first, size_t end) {
  return (uint64_t{1} << end) - (uint64_t{1} << first);
}

// One role of a job of one process.
class Loopback final : public ps::Network, public ps::SharedMemory {
 public:
  ps::NodeId self() const override { return 0; }
  std::optional<ps::Event> receive() override {
    if (inbox_.empty()) return std::nullopt;
    ps::Message message = std::move(inbox_.front());
    inbox_.pop_front();
    return message;
  }
  void send(ps::NodeId /*to*/, const ps::Header& header, const Buffer& body) override {
    other->inbox_.push_back({0, header, body});
  }
  void send_now(ps::NodeId /*to*/, const ps::Header& /*header*/, Bytes /*body*/) override {}
  bool has_room(ps::NodeId /*to*/) const override { return true; }
  void release(const ps::Message& /*message*/) override {}
  void forget(const ps::Loss& /*loss*/) override {}
  Failure blame(ps::NodeId /*node*/, std::string_view /*what*/) const override { return {}; }
  void fail(const Failure& /*failure*/) override {}
  void fail_here(const Failure& /*failure*/) override {}

  // A load shares no memory.
  std::shared_ptr<void> allocate(size_t /*size_bytes*/) override { throw std::bad_alloc(); }
  SharedBuffer locate(Bytes /*memory*/) override { return {}; }
  std::optional<Buffer> map(ps::NodeId /*owner*/, const SharedBuffer& /*shared*/,
                            size_t /*size_bytes*/) override {
    return std::nullopt;
  }

  Loopback* other = nullptr;

 private:
  std::deque<ps::Message> inbox_;
};

// Returns the tables and the checkpoint's id.
std::pair<Contents, uint64_t> load_on_one_server(const Script& script, ps::FileSystem& files) {
  Loopback workers_side;
  Loopback servers_side;
  workers_side.other = &servers_side;
  servers_side.other = &workers_side;
  const auto map = std::make_shared<const ps::ShardMap>(ps::ShardMap({}, {0}, {0}, {0}, {0}));
  ps::Client client(workers_side, workers_side, map, row_kernels());
  ps::Server server(servers_side, servers_side, map, {single_thread(), row_kernels(), {}, files},
                    {});
  const ps::Progress progress;
  Coroutine<ps::Reply> load = ps::load_checkpoint(client, files, kFolder, progress);
  while (!load.done()) {
    client.poll();
    if (!load.poll() && !server.poll()) throw Error("the load hangs");
  }
  load.result();
  const ps::Store& store = server.state_of(0)->store();
  return {Contents::of(script, store), store.checkpoint_id};
}

}  // namespace

Checks::Checks(const Script& script, std::vector<std::string>& problems)
    : script_(script), problems_(problems), reference_(script) {
  exact_rounds_ = script.is_sync() ? script.rounds.size() : 0;
  for (const WorkerPlan& worker : script.workers) {
    if (!worker.has_closed && script.policy.min_workers < script.workers.size()) {
      exact_rounds_ = std::min(exact_rounds_, worker.round);
    }
  }
  exact_rounds_ = std::min(exact_rounds_, script.split_in.value_or(SIZE_MAX));
  cells_.resize(script.tables[kLedger].keys);
  for (Key key = 0; key < std::ssize(cells_); ++key) {
    for (size_t round = 0; round < script.rounds.size(); ++round) {
      for (size_t worker = 0; worker < script.workers.size(); ++worker) {
        cells_[key].push_back(cell(worker, round, key));
      }
    }
  }
  follow_loads();
  replay();
  check_ledger_pulls();
}

void Checks::follow_loads() {
  undone_.assign(1, {});
  for (size_t round = 0; round < script_.rounds.size(); ++round) {
    const Result* const result = script_.rounds[round].result();
    const bool loads =
        script_.rounds[round].end == Round::End::load && result != nullptr && result->error.empty();
    undone_.push_back(loads ? undone_.at(result->value) | span_of_rounds(result->value, round)
                            : undone_.back());
  }
}

void Checks::replay() {
  std::vector<std::vector<std::pair<const Call*, bool>>> prefetches(script_.workers.size());
  for (size_t round = 0; round < exact_rounds_; ++round) {
    size_t open_workers = 0;
    for (size_t worker = 0; worker < script_.workers.size(); ++worker) {
      const size_t closes_in = script_.workers[worker].closes_in;
      if (round <= closes_in) replay_calls(round, worker, prefetches[worker]);
      if (round == closes_in) reference_.close(worker);
      if (round < closes_in) ++open_workers;
    }
    replay_end(round, open_workers);
  }
}

// `pending` has the worker's prefetches, and whether each is refused.
void Checks::replay_calls(size_t round, size_t worker,
                          std::vector<std::pair<const Call*, bool>>& pending) {
  const auto check = [&](const Call& pull, bool is_refused) {
    if (!pull.finished_in) return;
    const std::string where = str_format("worker {}'s pull in round {}", worker, round);
    if (pull.was_refused != is_refused) {
      return problems_.push_back(where + (is_refused ? " was not refused" : " was refused"));
    }
    for (const Batch& batch : pull.batches) {
      if (is_refused || batch.keys.empty()) continue;
      const std::vector<float> wanted = reference_.weights(batch);
      if (std::memcmp(wanted.data(), batch.seen.data(), wanted.size() * sizeof(float)) == 0)
        continue;
      problems_.push_back(str_format("{} has wrong rows of table {}", where, batch.table));
    }
  };
  for (const Call& call : script_.rounds[round].calls[worker]) {
    if (call.kind == Call::Kind::finish_prefetch) {
      check(*pending.front().first, pending.front().second);
      pending.erase(pending.begin());
    } else if (call.kind == Call::Kind::pull || call.kind == Call::Kind::prefetch) {
      bool is_refused = false;
      for (const Batch& batch : call.batches) is_refused |= reference_.count_pull(batch);
      if (call.kind == Call::Kind::pull) check(call, is_refused);
      if (call.kind == Call::Kind::prefetch) pending.emplace_back(&call, is_refused);
    } else {
      reference_.apply(call, worker, round);
    }
  }
}

void Checks::replay_end(size_t round, size_t open_workers) {
  using enum Round::End;
  const Round& own = script_.rounds[round];
  const Result* const any = own.result();
  const bool is_refused = own.end == step && reference_.step(open_workers);
  const uint64_t evicted = own.end == evict ? reference_.evict(own) : 0;
  const double square = own.end == measure ? reference_.measure(own.table, open_workers) : 0;
  if (own.saves()) saves_[round] = reference_.contents();
  if (own.end == load && any != nullptr && any->error.empty())
    reference_.load(saves_.at(any->value));
  for (const std::optional<Result>& result : own.results) {
    if (!result) continue;
    if (own.end == step && result->error.empty() == is_refused) {
      problems_.push_back(
          str_format("the step of round {} has the error '{}'", round, result->error));
    }
    if (own.end == evict && result->value != evicted) {
      problems_.push_back(
          str_format("round {} evicts {} rows, not {}", round, result->value, evicted));
    }
    if (!(std::abs(result->square - square) <= 1e-12 * square)) {
      problems_.push_back(
          str_format("round {} measures {}, not {}", round, result->square, square));
    }
  }
}

// In sync mode the sum is divided by the workers that have made the step. One that was lost in it
// may count on some partitions only.
Checks::Cell Checks::cell(size_t worker, size_t round, Key key) const {
  using enum Call::Kind;
  Cell cell;
  const WorkerPlan& own = script_.workers[worker];
  float waiting = 0;
  for (const Call& call : script_.rounds[round].calls[worker]) {
    if (round > own.round || round > own.closes_in) break;
    if (call.kind == discard_all) waiting = 0;
    if (call.batches.empty() || call.batches[0].table != kLedger) continue;
    if (call.kind == discard) waiting = 0;
    if (call.kind == scale) waiting *= static_cast<float>(call.number);
    if (call.kind != push || std::ranges::count(call.batches[0].keys, key) == 0) continue;
    if (script_.is_sync() || call.held) {
      waiting += Script::ledger_amount(call, key);
    } else {
      cell.on_the_way.push_back(cell.on_the_way.back() + Script::ledger_amount(call, key));
    }
  }
  if (round == own.closes_in) waiting = 0;
  int fewest = 0;
  int most = 0;
  for (const WorkerPlan& other : script_.workers) {
    if (round < other.closes_in && round < other.acknowledged) ++fewest;
    if (round < other.closes_in && round <= other.round) ++most;
  }
  if (!script_.is_sync() || waiting == 0) fewest = most = 1;
  for (int divisor = std::max(fewest, 1); divisor <= most; ++divisor) {
    cell.at_last.push_back(cell.on_the_way.back() + waiting / static_cast<float>(divisor));
  }
  return cell;
}

void Checks::check_ledger_row(Key key, const float* row, Rounds undone,
                              const RoundCounts& acknowledged, const std::string& where) {
  for (size_t round = 0; round < script_.rounds.size(); ++round) {
    for (size_t worker = 0; worker < script_.workers.size(); ++worker) {
      const size_t column = script_.ledger_column(worker, round);
      const Cell& cell = cells_[key][column];
      const auto is_in = [&](const std::vector<float>& values) {
        return std::ranges::count(values, row[column]) != 0;
      };
      const bool is_due = round < acknowledged[worker];
      if (undone[round] ? row[column] == 0
                        : is_in(cell.at_last) || (!is_due && is_in(cell.on_the_way))) {
        continue;
      }
      return problems_.push_back(str_format(
          "{}: worker {}'s pushes of key {} in round {} add up to {}, not {}", where, worker, key,
          round, row[column], undone[round] || cell.at_last.empty() ? 0 : cell.at_last.front()));
    }
  }
}

void Checks::check_ledger_pulls() {
  const size_t dim = script_.tables[kLedger].spec.shape.dim;
  for (const Round& round : script_.rounds) {
    for (const std::vector<Call>& calls : round.calls) {
      for (const Call& call : calls) {
        if (!call.finished_in || call.was_refused || call.batches.empty()) continue;
        const Batch& batch = call.batches[0];
        const std::string where = str_format("a pull in round {}", *call.finished_in);
        for (size_t i = 0; i < batch.keys.size() && batch.table == kLedger; ++i) {
          check_ledger_row(batch.keys[i], &batch.seen[i * dim], undone_[*call.finished_in],
                           call.acknowledged, where);
        }
      }
    }
  }
}

void Checks::check_ledger(const Contents& contents, std::optional<size_t> partition, Rounds undone,
                          const std::string& where) {
  RoundCounts acknowledged = {};
  std::ranges::transform(script_.workers, acknowledged.begin(), &WorkerPlan::acknowledged);
  const ps::TableShape& shape = script_.tables[kLedger].spec.shape;
  const std::map<Key, Record>& records = contents.tables[kLedger].records;
  for (Key key = 0; key < std::ssize(cells_); ++key) {
    if (partition && shape.partition_of(key, script_.server_nodes.size()) != partition) continue;
    std::vector<float> row(shape.dim);
    if (records.contains(key)) {
      std::memcpy(row.data(), records.at(key).bits.data(), shape.dim * sizeof(float));
    }
    check_ledger_row(key, row.data(), undone, acknowledged, where);
  }
}

void Checks::check_final(const Contents& replica, size_t partition, const std::string& who) {
  check_ledger(replica, partition, undone_.back(), who);
  if (!is_exact()) return;
  const std::string difference = replica.difference(reference_.contents().part(script_, partition));
  if (!difference.empty()) problems_.push_back(who + ": " + difference);
}

bool Checks::check_folder(Disk& disk, std::optional<size_t> acknowledged) try {
  Mount files(disk, [] { return true; });
  if (!acknowledged && !files.exists(ps::Path(kFolder) / ps::kManifestName)) return false;
  const auto [contents, id] = load_on_one_server(script_, files);
  const size_t round = id & UINT8_MAX;
  const std::string where = str_format("after a power loss, the save of round {}", round);
  if (round < acknowledged) problems_.push_back(where + " is back, though a later one returned");
  check_ledger(contents, std::nullopt, undone_.at(round) | span_of_rounds(round, 32), where);
  const std::string difference = saves_.contains(round) ? contents.difference(saves_[round]) : "";
  if (!difference.empty()) problems_.push_back(where + ": " + difference);
  return true;
} catch (const Error& error) {
  problems_.push_back(str_format("after a power loss the load fails: {}", error.what()));
  return false;
}

}  // namespace plait::sim::tables
