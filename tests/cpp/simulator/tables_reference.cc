#include "simulator/tables_reference.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "base/text.h"

namespace plait::sim::tables {
namespace {

std::vector<uint32_t> bits_of(const float* values, size_t count) {
  std::vector<uint32_t> bits(count);
  if (count != 0) std::memcpy(bits.data(), values, count * sizeof(float));
  return bits;
}

std::vector<float> values_of(const Record& record) {
  std::vector<float> values(record.bits.size());
  std::memcpy(values.data(), record.bits.data(), values.size() * sizeof(float));
  return values;
}

std::string describe(const std::map<Key, Record>& records, Key key) {
  const auto found = records.find(key);
  if (found == records.end()) return "absent";
  std::string text =
      str_format("stamp {}, count {}, bits", found->second.stamp, found->second.count);
  for (const uint32_t bits : found->second.bits) text += str_format(" {:x}", bits);
  return text;
}

void add_to(std::vector<float>& sum, const std::vector<float>& values) {
  if (sum.empty()) {
    sum = values;
  } else {
    std::ranges::transform(sum, values, sum.begin(), std::plus());
  }
}

}  // namespace

const ps::RowKernels& row_kernels() { return ps::RowKernels::for_isa(Isa::baseline); }

Pool& single_thread() {
  static Pool pool({.threads = 1});
  return pool;
}

Contents Contents::of(const Script& script, const ps::TableSet& store) {
  Contents contents{.tables = {}, .steps = store.steps};
  for (const TablePlan& plan : script.tables) {
    Table& table = contents.tables.emplace_back();
    const auto found = store.shards.find(hash_text(plan.name));
    if (found == store.shards.end()) continue;
    const ps::Shard& shard = *found->second;
    table.updates = shard.updates;
    for (const ps::RowMap* const map : {&shard.rows, &shard.candidates}) {
      const size_t floats = map == &shard.rows ? plan.spec.shape.row_floats() : 0;
      for (size_t i = 0; i < map->size(); ++i) {
        ps::Row& row = map->at(i);
        if (table.records.contains(row.key)) throw Error("a key is both a row and a candidate");
        table.records[row.key] = {row.stamp, row.count, bits_of(row.values(), floats)};
      }
    }
  }
  return contents;
}

Contents Contents::part(const Script& script, size_t partition) const {
  Contents own = *this;
  for (size_t table = 0; table < tables.size(); ++table) {
    const ps::TableShape& shape = script.tables[table].spec.shape;
    std::erase_if(own.tables[table].records, [&](const auto& entry) {
      return shape.partition_of(entry.first, script.server_nodes.size()) != partition;
    });
  }
  return own;
}

std::string Contents::difference(const Contents& wanted) const {
  if (steps != wanted.steps) return str_format("{} steps, not {}", steps, wanted.steps);
  for (size_t table = 0; table < tables.size(); ++table) {
    const Table& own = tables[table];
    const Table& other = wanted.tables[table];
    if (own.updates != other.updates) {
      return str_format("table {} has {} updates, not {}", table, own.updates, other.updates);
    }
    const auto [a, b] = std::ranges::mismatch(own.records, other.records);
    if (a == own.records.end() && b == other.records.end()) continue;
    const Key key = std::min(a == own.records.end() ? INT64_MAX : a->first,
                             b == other.records.end() ? INT64_MAX : b->first);
    return str_format("key {} of table {} is {}; not {}", key, table, describe(own.records, key),
                      describe(other.records, key));
  }
  return "";
}

Reference::Reference(const Script& script)
    : script_(script), workers_(script.workers.size()), last_pushed_(script.tables.size()) {
  contents_.tables.resize(script.tables.size());
  for (size_t table = 0; table < script.tables.size(); ++table) {
    const ps::TableSpec& spec = script.tables[table].spec;
    rates_.push_back(spec.lr);
    for (uint64_t key = 0; key < spec.shape.dense_rows; ++key) admit(table, static_cast<Key>(key));
  }
}

uint64_t Reference::seed_of(size_t table) const {
  const TablePlan& plan = script_.tables[table];
  return hash_mix(hash_text(plan.name), static_cast<uint64_t>(plan.spec.seed));
}

// Whether the key's partition has room for one more row or candidate.
bool Reference::fits(size_t table, Key key, bool as_row) const {
  const ps::TableSpec& spec = script_.tables[table].spec;
  if (spec.max_bytes == 0) return true;
  const size_t servers = script_.server_nodes.size();
  const auto cost = [&](bool is_row) {
    const size_t floats = is_row ? spec.shape.row_floats() : 0;
    return round_up(sizeof(ps::Row) + floats * sizeof(float), 8) + ps::RowMap::kIndexBytes;
  };
  size_t size_bytes = cost(as_row);
  for (const auto& [other, record] : contents_.tables[table].records) {
    if (spec.shape.partition_of(other, servers) != spec.shape.partition_of(key, servers)) continue;
    size_bytes += cost(!record.bits.empty());
  }
  return size_bytes <= spec.max_bytes / servers;
}

bool Reference::admit(size_t table, Key key) {
  if (!fits(table, key, /*as_row=*/true)) return false;
  const ps::TableSpec& spec = script_.tables[table].spec;
  std::vector<float> row(spec.shape.row_floats(), static_cast<float>(spec.initial_accumulator));
  row_kernels().initialize_stored(spec, hash_mix(seed_of(table), key), row.data());
  contents_.tables[table].records[key].bits = bits_of(row.data(), row.size());
  return true;
}

bool Reference::count_pull(const Batch& batch) {
  if (!batch.create) return false;
  const uint32_t admit_after = script_.tables[batch.table].spec.admit_after;
  std::map<Key, Record>& records = contents_.tables[batch.table].records;
  bool refused = false;
  for (const Key key : batch.keys) {
    const bool is_new = !records.contains(key);
    bool has_room = true;
    if (is_new && admit_after > 1) {
      has_room = fits(batch.table, key, /*as_row=*/false);
    } else if (is_new || (records[key].bits.empty() && records[key].count + 1 >= admit_after)) {
      has_room = admit(batch.table, key);
    }
    refused |= !has_room;
    if (!has_room) continue;
    ++records[key].count;
    records[key].stamp = 2 * contents_.steps;
  }
  return refused;
}

std::vector<float> Reference::weights(const Batch& batch) const {
  const ps::TableSpec& spec = script_.tables[batch.table].spec;
  const std::map<Key, Record>& records = contents_.tables[batch.table].records;
  std::vector<float> rows(batch.keys.size() * spec.shape.dim);
  float* row = rows.data();
  for (const Key key : batch.keys) {
    const auto found = records.find(key);
    if (found == records.end() || found->second.bits.empty()) {
      row_kernels().initialize(spec, hash_mix(seed_of(batch.table), key), row);
    } else {
      row_kernels().read_weights(spec.shape, values_of(found->second).data(), row);
    }
    row += spec.shape.dim;
  }
  return rows;
}

void Reference::apply(const Call& call, size_t worker, size_t round) {
  using enum Call::Kind;
  Worker& own = workers_[worker];
  if (call.kind == discard_all) own.gradients.clear();
  for (const Batch& batch : call.batches) {
    if (call.kind == discard) own.gradients.erase(batch.table);
    if (call.kind == set_lr) own.rates[batch.table] = call.number;
    if (call.kind == scale && own.gradients.contains(batch.table)) {
      for (auto& [key, values] : own.gradients[batch.table]) {
        for (float& value : values) value *= static_cast<float>(call.number);
      }
    }
    if (call.kind != push) continue;
    last_pushed_[batch.table] = batch.keys;
    Gradients& sums = own.gradients[batch.table];
    std::vector<float> values(script_.tables[batch.table].spec.shape.dim);
    for (const Key key : batch.keys) {
      script_.gradient(call, batch.table, key, worker, round, values.data());
      add_to(sums[key], values);
    }
  }
}

Reference::Gradients Reference::total(size_t table) const {
  Gradients sums;
  for (const Worker& worker : workers_) {
    if (!worker.gradients.contains(table)) continue;
    for (const auto& [key, values] : worker.gradients.at(table)) add_to(sums[key], values);
  }
  return sums;
}

bool Reference::step(size_t open_workers) {
  for (const Worker& worker : std::views::reverse(workers_)) {
    for (const auto& [table, rate] : worker.rates) rates_[table] = rate;
  }
  bool refused = false;
  for (size_t table = 0; table < rates_.size(); ++table) {
    const auto has_pushed = [&](const Worker& worker) { return worker.gradients.contains(table); };
    if (std::ranges::none_of(workers_, has_pushed)) continue;
    const ps::TableSpec& spec = script_.tables[table].spec;
    auto& [records, updates] = contents_.tables[table];
    const auto update = ps::UpdateParams::of(spec, rates_[table], ++updates,
                                             1.0 / static_cast<double>(open_workers));
    const Gradients sums = total(table);
    if (spec.max_bytes != 0 && spec.admit_after == 1) {
      for (const Key key : last_pushed_[table])
        refused |= !records.contains(key) && !admit(table, key);
    }
    for (const auto& [key, gradient] : sums) {
      if (spec.max_bytes == 0 && spec.admit_after == 1 && !records.contains(key)) admit(table, key);
      if (!records.contains(key) || records[key].bits.empty()) continue;
      std::vector<float> row = values_of(records[key]);
      row_kernels().update_any(update, row.data(), gradient.data(), spec.shape.dim,
                               hash_mix(hash_mix(~seed_of(table), updates), key));
      records[key].bits = bits_of(row.data(), row.size());
      records[key].stamp = 2 * contents_.steps + 1;
    }
  }
  std::ranges::fill(workers_, Worker());
  ++contents_.steps;
  return refused;
}

double Reference::measure(size_t table, size_t open_workers) const {
  double sum = 0;
  for (const auto& [key, values] : total(table)) {
    for (const double value : values) sum += value * value;
  }
  return sum / static_cast<double>(open_workers * open_workers);
}

uint64_t Reference::evict(const Round& round) {
  uint64_t rows = 0;
  std::erase_if(contents_.tables[round.table].records, [&](const auto& entry) {
    const Record& record = entry.second;
    const bool goes =
        contents_.steps - record.stamp / 2 > round.max_age || record.count < round.min_count;
    if (goes && !record.bits.empty()) ++rows;
    return goes;
  });
  return rows;
}

void Reference::load(const Contents& saved) {
  contents_ = saved;
  for (Worker& worker : workers_) worker.gradients.clear();
}

}  // namespace plait::sim::tables
