#include "simulator/tables_script.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"

namespace plait::sim::tables {

using namespace std::chrono_literals;

const Result* Round::result() const {
  for (const std::optional<Result>& each : results) {
    if (each) return &*each;
  }
  return nullptr;
}

Script::Script(uint64_t seed) {
  Random random(hash_mix(seed, 1));
  job.seed = seed;
  draw_layout(random);
  draw_tuning(random);
  rounds.resize(3 + random.below(9));
  joint_odds_ = random.pick({1, 1, 2, 3});
  limit_odds_ = random.pick({1, 4});
  const ps::TableOptions ledger{.dim = std::ssize(rounds) * std::ssize(workers),
                                .optimizer = ps::SGD{.lr = 1},
                                .init = ps::Zeros{}};
  tables.push_back({"ledger", ps::TableSpec::from("ledger", ledger), 8});
  for (int more = 1 + random.below(2); more > 0; --more) draw_table(random);

  bool has_saved = false;
  for (Round& round : rounds) {
    draw_end(random, round, has_saved);
    has_saved |= round.saves();
  }
  rounds.back().end = Round::End::barrier;
  const size_t stays = random.below(workers.size());
  for (size_t worker = 0; worker < workers.size(); ++worker) {
    const bool is_early = worker != stays && random.one_in(4);
    workers[worker].closes_in = is_early ? random.below(rounds.size()) : rounds.size();
    draw_calls(random, worker);
  }
}

void Script::draw_layout(Random& random) {
  const int servers = random.pick({1, 2, 2, 2, 3, 3, 3, 4});
  const bool is_colocated = random.one_in(4);
  const int worker_count = is_colocated ? std::min<int>(servers, kMaxWorkers)
                                        : 1 + random.below<int>(kMaxWorkers);
  nodes = is_colocated ? servers : servers + worker_count;
  std::vector<ps::NodeId> order(nodes);
  std::iota(order.begin(), order.end(), ps::NodeId());
  random.shuffle(order);
  server_nodes.assign(order.begin(), order.begin() + servers);
  worker_nodes.assign(order.end() - worker_count, order.end());
  std::sort(server_nodes.begin(), server_nodes.end());
  std::sort(worker_nodes.begin(), worker_nodes.end());
  workers.resize(worker_count);

  policy.mode = random.pick({ps::Mode::sync, ps::Mode::sync, ps::Mode::stale, ps::Mode::async});
  policy.window = is_sync() ? 0 : random.pick({0, 1, 2, 64});
  policy.replicas = std::min(servers, random.pick({1, 2, 2, 2, 2, 3, 3, 3, 4}));
  policy.min_workers = random.one_in(3) ? 1 + random.below(worker_count) : worker_count;

  const int hosts = random.pick({1, 1, 2, 3, 4});
  job.hosts.resize(nodes + (policy.replicas > 1 ? random.below(4) : 0));
  for (uint64_t& host : job.hosts) host = random.below(hosts);
  awaits_fills = !random.one_in(3);
}

void Script::draw_tuning(Random& random) {
  job.network.wake_delay = random.pick<Duration>({2us, 10us, 50us});
  job.network.jitter = random.pick<Duration>({5us, 40us, 300us});
  job.network.room_bytes = random.pick<size_t>({512, 4096, 256 << 10});
  client_tuning = {.max_private_bytes = random.pick<size_t>({0, 0, 200, 32 << 10}),
                   .part_bytes = random.pick<size_t>({64, 300, 4096, 4096}),
                   .request_bytes = random.pick<size_t>({200, 1024, 1 << 20}),
                   .max_sent_bytes = random.pick<size_t>({500, 1 << 20, 1 << 20}),
                   .max_sent_requests = random.pick<size_t>({4, 1024, 1024})};
  turns = random.pick({1, 1, 4, 16});
  server_tuning.portion_bytes = random.pick<size_t>({1, 1, 100, 4096});
  link.window_bytes = random.pick<size_t>({512, 2048, 4 << 20});
  link.congested_bytes = random.pick<size_t>({0, 300, 1 << 20});
  link.fragmentation.max_bytes = std::min<size_t>(link.window_bytes / 4, 64 << 10);
  link.fragmentation.burst = random.pick({1, 4});
}

void Script::draw_table(Random& random) {
  ps::TableOptions options{.dim = 1 + random.below(5), .seed = random.below(100)};
  options.optimizer = random.pick<ps::Optimizer>(
      {ps::SGD{0.1}, ps::SGD{0.1, 0.01}, ps::Adagrad{0.1, 0.01, 0.5}, ps::RowwiseAdagrad{0.1},
       ps::Adam{0.1}, ps::Ftrl{}});
  const bool is_ftrl = std::holds_alternative<ps::Ftrl>(options.optimizer);
  if (!is_ftrl && random.one_in(4) && false) options.weight_type = ps::WeightType::bfloat16;
  const Key keys = random.pick({3, 12, 40});
  if (random.one_in(5)) {
    options.rows = keys;
  } else {
    options.admit_after = random.pick({1, 1, 2, 3});
    if (random.one_in(limit_odds_)) options.max_bytes = std::ssize(server_nodes) * (100 + random.below(300));
  }
  const std::string name = str_format("table{}", tables.size());
  tables.push_back({name, ps::TableSpec::from(name, options), keys});
}

void Script::draw_end(Random& random, Round& round, bool has_saved) const {
  using enum Round::End;
  if (random.one_in(4) || !random.one_in(joint_odds_)) return;
  round.end = has_saved ? random.pick({barrier, measure, evict, evict, save, delta, delta, load, load})
                        : random.pick({barrier, measure, evict, save, save, save});
  if (random.one_in(50)) round.end = random.pick({delta, load});
  round.table = 1 + random.below(tables.size() - 1);
  round.max_age = random.pick<uint64_t>({0, 1, 2, INT64_MAX});
  round.min_count = random.below(3);
  if (round.end == evict && tables[round.table].spec.shape.dense()) round.end = barrier;
}

Batch Script::draw_batch(Random& random, size_t table) const {
  Batch batch{.table = table, .create = !random.one_in(5)};
  for (int draws = random.below(9); draws > 0; --draws) {
    const Key key = random.below(tables[table].keys);
    if (std::ranges::count(batch.keys, key) == 0) batch.keys.push_back(key);
  }
  return batch;
}

// Which keys a memory limit refuses depends on their order. So in sync mode, where the reference
// must know, only worker 0 adds rows to such a table, and with one push a step.
void Script::draw_calls(Random& random, size_t worker) {
  using enum Call::Kind;
  size_t prefetches = 0;
  std::vector<bool> was_pushed(tables.size());
  for (Round& round : rounds) {
    const bool steps = round.end == Round::End::step;
    for (int count = random.below(steps ? 6 : 3); count > 0; --count) {
      Call call{.kind = random.pick({pull, pull, prefetch, push, push, push, push, compute}),
                .seed = random.next(),
                .held = random.one_in(3)};
      if (random.one_in(8)) call.kind = random.pick({discard, discard_all, scale, scale, set_lr});
      if (prefetches > 0 && random.one_in(3)) call.kind = finish_prefetch;
      if (call.kind == prefetch) ++prefetches;
      if (call.kind == finish_prefetch) --prefetches;
      call.number = call.kind == compute  ? random.below(500)
                    : call.kind == set_lr ? 0.01 * (1 + random.below(9))
                                          : 2 + random.below(2);
      if (call.kind == discard || call.kind == scale || call.kind == set_lr) {
        const size_t first = call.kind == set_lr ? kLedger + 1 : 0;
        call.batches.push_back({first + random.below(tables.size() - first)});
      }
      const bool has_keys = call.kind == pull || call.kind == prefetch || call.kind == push;
      for (size_t table = 0; table < tables.size() && has_keys; ++table) {
        if (random.one_in(3)) continue;
        const bool is_ordered = is_sync() && tables[table].spec.max_bytes != 0;
        if (call.kind == push) {
          if (table == kLedger ? !steps : is_ordered && (worker != 0 || was_pushed[table])) continue;
          was_pushed[table] = true;
        }
        call.batches.push_back(draw_batch(random, table));
        if (is_ordered && worker != 0) call.batches.back().create = false;
      }
      round.calls[worker].push_back(std::move(call));
    }
    if (steps) was_pushed.assign(tables.size(), false);
  }
}

// A multiple of 6, so that a mean over up to 3 workers is whole.
float Script::ledger_amount(const Call& push, Key key) {
  return static_cast<float>(6 * (1 + hash_mix(push.seed, key) % 100));
}

void Script::gradient(const Call& push, size_t table, Key key, size_t worker, size_t round,
                      float* values) const {
  const size_t dim = tables[table].spec.shape.dim;
  if (table == kLedger) {
    std::fill_n(values, dim, 0.0F);
    values[ledger_column(worker, round)] = -ledger_amount(push, key);
    return;
  }
  Random random(hash_mix(push.seed + table, key));
  for (float& value : std::span(values, dim)) value = static_cast<float>(random.below(2001)) / 999 - 1;
}

std::string Script::describe() const {
  constexpr std::array kModes = {"sync", "stale", "async"};
  constexpr std::array kEnds = {"step", "barrier", "measure", "evict", "save", "delta", "load"};
  std::string text = str_format("{}, replicas={}, min_workers={}; servers",
                                kModes[static_cast<size_t>(policy.mode)], policy.replicas,
                                policy.min_workers);
  for (const Rank node : server_nodes) text += str_format(" {}", node);
  text += "; workers";
  for (size_t i = 0; i < workers.size(); ++i) {
    text += str_format(" {} (closes in round {})", Rank{worker_nodes[i]}, workers[i].closes_in);
  }
  text += "; hosts";
  for (const uint64_t host : job.hosts) text += str_format(" {}", host);
  text += "; rounds";
  for (const Round& round : rounds) text += str_format(" {}", kEnds[static_cast<size_t>(round.end)]);
  return text;
}

}  // namespace plait::sim::tables
