// One partition's rows of one table: pulls, optimiser updates, admission of new keys and eviction.
// A "candidate" is a key whose pulls are counted until it is admitted and gets a row.
//
// Only the server's thread calls a Shard, so there is no lock. The pool's threads work on different
// rows, and never insert or erase.

#include "ps/store/shard.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/memory_limit.h"
#include "base/text.h"

namespace plait::ps {
namespace {

// The values of Row::stamp, a row's time of last use, for a pull and for an update in `step`.
uint32_t read_stamp(uint64_t step) { return static_cast<uint32_t>(2 * step); }
uint32_t write_stamp(uint64_t step) { return read_stamp(step) + 1; }

void mark_written(Row& row, uint64_t step) {
  row.stamp = write_stamp(step);
  row.clean = 0;
}

void count_pull(Row& row, uint32_t stamp) {
  // Write the header as one store. After a narrower store, a load would stall until that reaches
  // the cache.
  row = {row.key, stamp, std::min<uint32_t>(row.count + 1U, kMaxCount), row.saved, 0};
}

// The partition's first key in a dense table. Nothing for a sparse one.
std::optional<Key> first_dense_key(const TableShape& shape, const Partition& partition) {
  if (!shape.dense()) return std::nullopt;
  return divide_up(shape.dense_rows * partition.index, partition.count);
}

// What one entry counts against the memory limit.
size_t cost_bytes(const RowMap& map) { return map.stride_bytes() + RowMap::kIndexBytes; }

// Memory is charged only when touched, so a dense shard that is too large would end in the OOM
// killer. All shards of a dense table have the same size, to within a row.
void require_memory(const std::string& name, size_t size_bytes, const ShardContext& context) {
  if (size_bytes < (1 << 20)) return;  // Not worth reading the limits.
  const MemoryLimit limit = tightest_memory_limit(context.neighbours);
  if (size_bytes <= limit.share_bytes()) return;
  throw ArgumentError(str_format(
      "{} needs {} bytes {}, which has {} bytes of memory; use fewer rows or more hosts",
      title_of(name), size_bytes * limit.shares,
      limit.cgroup.empty() ? str_format("on the host of server {}", context.partition.index)
                           : str_format("in the cgroup {} of server {}", quote(limit.cgroup),
                                        context.partition.index),
      limit.size_bytes));
}

}  // namespace

Shard::Shard(std::string name, const TableSpec& spec, const ShardContext& context)
    : rows(spec.shape.row_floats(), first_dense_key(spec.shape, context.partition)),

      name_(std::move(name)),
      context_(context) {
  set_spec(spec);
  if (!spec.shape.dense()) return;
  const Partition own = context.partition;
  const Key first = *first_dense_key(spec.shape, own);
  const size_t count = *first_dense_key(spec.shape, {own.index + 1, own.count}) - first;
  if (count > RowMap::kMaxRows) {
    throw ArgumentError(str_format("{}: a server holds at most {} rows of a table, not {}",
                                   title_of(name_), RowMap::kMaxRows, count));
  }
  if (!fits(count * cost_bytes(rows))) throw ArgumentError(describe_limit());
  require_memory(name_, count * rows.stride_bytes(), context);
  for (size_t i = 0; i < count; ++i) rows.insert(first + static_cast<Key>(i));
  context_.pool.parallel_for(count, rows_per_task(), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) initialize(rows.at(i));
  });
}

void Shard::set_spec(const TableSpec& spec) {
  spec_ = spec;
  lr_ = spec.lr;
  seed_ = spec.seed_of(name_);
}

size_t Shard::rows_per_task() const { return std::clamp<size_t>(8192 / spec_.shape.dim, 1, 512); }

void Shard::initial_weights(Key key, float* weights) const {
  context_.kernels.initialize(spec_, hash_mix(seed_, static_cast<uint64_t>(key)), weights);
}

void Shard::initialize(Row& row) const {
  const uint64_t row_seed = hash_mix(seed_, static_cast<uint64_t>(row.key));
  context_.kernels.initialize_stored(spec_, row_seed, row.values());
  reset_state(row);
}

void Shard::read_weights(Row& row, float* weights) const {
  context_.kernels.read_weights(spec_.shape, row.values(), weights);
}

void Shard::reset_state(Row& row) const {
  std::fill_n(row.values() + spec_.shape.weight_floats(), spec_.shape.state_floats(),
              static_cast<float>(spec_.initial_accumulator));
}

bool Shard::fits(size_t more_bytes) const {
  return spec_.max_bytes == 0 || ignores_limit ||
         rows.size() * cost_bytes(rows) + candidates.size() * cost_bytes(candidates) + more_bytes <=
             spec_.max_bytes / context_.partition.count;
}

std::string Shard::describe_limit() const {
  const auto [index, count] = context_.partition;
  return str_format(
      "{} is full: max_bytes={} allows server {} {} bytes, and a row takes {}; evict rows or raise "
      "max_bytes",
      title_of(name_), spec_.max_bytes, index, spec_.max_bytes / count, cost_bytes(rows));
}

std::optional<Failure> Shard::limit_failure(size_t refused, const char* verb) const {
  if (refused == 0) return std::nullopt;
  return Failure{Failure::Kind::system,
                 str_format("{} (new keys not {}: {})", describe_limit(), verb, refused)};
}

// Inserts a key into `map`. If there is no room, counts it in `refused` and returns null.
Row* Shard::add(RowMap& map, Key key, size_t& refused) {
  if (spec_.shape.dense()) throw Error(str_format("key {} is not in {}", key, title_of(name_)));
  if (fits(cost_bytes(map))) return &map.insert(key);
  ++refused;
  if (refused_keys) refused_keys->push_back(key);
  return nullptr;
}

// Adds a row. If the key was a candidate, the row inherits its count. Returns null if there is no
// room.
Row* Shard::promote(Key key, size_t& refused) {
  Row* const row = add(rows, key, refused);
  if (row == nullptr || candidates.size() == 0) return row;
  if (const Row* const candidate = candidates.find(key)) {
    *row = *candidate;
    candidates.erase(key);
  }
  return row;
}

// Counts a pull of a key that has no row. Returns null, unless this pull admits the key: then it
// returns the new row, and the caller counts the pull there.
Row* Shard::count_missing_key(Key key, uint32_t stamp, size_t& refused) {
  if (spec_.admit_after == 1) return promote(key, refused);
  Row* candidate = candidates.find(key);
  if (candidate == nullptr) candidate = add(candidates, key, refused);
  if (candidate == nullptr) return nullptr;
  if (candidate->count + 1U >= spec_.admit_after) return promote(key, refused);
  count_pull(*candidate, stamp);
  return nullptr;
}

// Calls `body(i, row or null)` for each key, on the pool, having prefetched the row's first
// `floats` floats. Keys without a row are passed to `admit`, which may return a new row. `admit`
// runs on this thread, between two parallel passes, since inserting is not thread-safe. hints_ must
// have each key's likely row number or kNoHint; this fills in the missing ones.
template <typename Admit, typename Body>
void Shard::for_each_row(std::span<const Key> keys, size_t floats, Admit admit, Body body) {
  missing_.assign(keys.size(), 0);
  context_.pool.parallel_for(keys.size(), rows_per_task(), [&](size_t begin, size_t end) {
    const std::span part = keys.subspan(begin, end - begin);
    rows.fill_hints(part, &hints_[begin]);
    rows.visit(part, &hints_[begin], sizeof(Row) + floats * sizeof(float), [&](size_t i, Row* row) {
      if (row != nullptr) return body(begin + i, row);
      missing_[begin + i] = 1;
    });
  });
  new_rows_.clear();
  for (size_t i = 0; i < keys.size(); ++i) {
    if (missing_[i] == 0) continue;
    hints_[i] = rows.size();
    new_rows_.emplace_back(i, admit(keys[i]));
  }
  context_.pool.parallel_for(new_rows_.size(), rows_per_task(), [&](size_t begin, size_t end) {
    for (const auto& [i, row] : std::span(new_rows_).subspan(begin, end - begin)) {
      if (row != nullptr) initialize(*row);
      body(i, row);
    }
  });
}

size_t Shard::pull(std::span<const Key> keys, float* weights, bool create, uint64_t step) {
  const size_t dim = spec_.shape.dim;
  const bool is_float32 = spec_.shape.weight_type == WeightType::float32;
  const uint32_t stamp = read_stamp(step);
  size_t refused = 0;
  hints_.assign(keys.size(), RowMap::kNoHint);
  for_each_row(
      keys, spec_.shape.weight_floats(),
      [&](Key key) { return create ? count_missing_key(key, stamp, refused) : nullptr; },
      [=, this](size_t i, Row* row) {
        if (row == nullptr) return initial_weights(keys[i], weights + i * dim);
        if (create) count_pull(*row, stamp);
        if (!is_float32) return read_weights(*row, weights + i * dim);
        std::memcpy(weights + i * dim, row->values(), dim * sizeof(float));  // Saves a call.
      });
  if (create) recent_pulls_.remember(keys, hints_);
  return refused;
}

size_t Shard::count_pulls(std::span<const Key> keys, uint64_t step) {
  const uint32_t stamp = read_stamp(step);
  size_t refused = 0;
  hints_.assign(keys.size(), RowMap::kNoHint);
  for_each_row(
      keys, /*floats=*/0, [&](Key key) { return count_missing_key(key, stamp, refused); },
      [=](size_t /*i*/, Row* row) {
        if (row != nullptr) count_pull(*row, stamp);
      });
  recent_pulls_.remember(keys, hints_);
  return refused;
}

std::vector<std::byte> Shard::find_changed(std::span<const Key> keys, uint64_t step) const {
  std::vector<std::byte> changed(keys.size());
  std::vector<RowMap::Hint> hints(keys.size(), RowMap::kNoHint);
  rows.fill_hints(keys, hints.data());
  rows.visit(keys, hints.data(), sizeof(Row), [&](size_t i, const Row* row) {
    // Stamps wrap, so look at the sign of their difference.
    changed[i] =
        std::byte{row != nullptr && static_cast<int32_t>(row->stamp - read_stamp(step)) > 0};
  });
  return changed;
}

UpdateParams Shard::begin_update(double gradient_scale) {
  return UpdateParams::of(spec_, lr_, ++updates, gradient_scale);
}

template <typename GradientOf>
size_t Shard::apply(std::span<const Key> keys, GradientOf gradient_of, const UpdateParams& update,
                    uint64_t step) {
  const size_t dim = spec_.shape.dim;
  size_t refused = 0;
  // The kernel is chosen outside the loop, where a branch would cost plain updates 3%.
  const auto update_rows = [&](auto update_row) {
    for_each_row(
        keys, spec_.shape.row_floats(),
        [&](Key key) { return spec_.admit_after == 1 ? promote(key, refused) : nullptr; },
        [=](size_t i, Row* row) {
          if (row == nullptr) return;
          mark_written(*row, step);
          update_row(*row, gradient_of(i));
        });
  };
  if (update.plain) {
    update_rows([=, kernel = context_.kernels.update](Row& row, const float* gradient) {
      kernel(update, row.values(), gradient, dim);
    });
  } else {
    // Inverting the seed keeps these random numbers apart from those of initial weights.
    const uint64_t seed = hash_mix(~seed_, update.number);
    update_rows([=, kernel = context_.kernels.update_any](Row& row, const float* gradient) {
      kernel(update, row.values(), gradient, dim, hash_mix(seed, static_cast<uint64_t>(row.key)));
    });
  }
  return refused;
}

size_t Shard::push(std::span<const Key> keys, const float* gradients, const UpdateParams& update,
                   uint64_t step) {
  hints_.resize(keys.size());
  recent_pulls_.recall(keys, hints_.data());
  const size_t dim = spec_.shape.dim;
  return apply(keys, [=](size_t i) { return gradients + i * dim; }, update, step);
}

void Shard::defer_push(std::vector<RowChunk> chunks, const UpdateParams& update, uint64_t step) {
  deferred_.emplace(std::move(chunks), spec_.shape.dim, recent_pulls_, update, step);
}

void Shard::apply_deferred_rows(const DeferredUpdate::Rows& taken) {
  hints_.assign(taken.hints.begin(), taken.hints.end());
  const auto gradient_of = [&](size_t i) { return taken.gradients[i]; };
  apply(taken.keys, gradient_of, deferred_->update, deferred_->step);
  if (deferred_->empty()) deferred_.reset();
}

bool Shard::apply_deferred(size_t max_rows) {
  if (deferred_) apply_deferred_rows(deferred_->take_any(max_rows));
  return deferred_.has_value();
}

void Shard::apply_deferred_for(std::span<const Key> keys) {
  if (deferred_) apply_deferred_rows(deferred_->take_for(keys));
}

size_t Shard::assign(std::span<const Key> keys, const float* weights, uint64_t step) {
  const size_t dim = spec_.shape.dim;
  size_t refused = 0;
  hints_.assign(keys.size(), RowMap::kNoHint);
  for_each_row(
      keys, spec_.shape.row_floats(), [&](Key key) { return promote(key, refused); },
      [&](size_t i, Row* row) {
        if (row == nullptr) return;
        mark_written(*row, step);
        context_.kernels.write_weights(spec_.shape, weights + i * dim, row->values());
        reset_state(*row);
      });
  return refused;
}

size_t Shard::evict(uint64_t max_age, uint64_t min_count, uint64_t step) {
  const size_t before = rows.size();
  for (RowMap* const map : {&rows, &candidates}) {
    // Go backwards: erase() moves the last row into the gap, and that row has been checked already.
    for (size_t i = map->size(); i-- > 0;) {
      const Row& row = map->at(i);
      const uint32_t age = (write_stamp(step) - row.stamp) / 2;
      if (age <= max_age && row.count >= min_count) continue;
      if (row.saved != 0) deleted.push_back(row.key);
      map->erase(row.key);
    }
    map->shrink();
  }
  return before - rows.size();
}

void Shard::mark_saved() {
  for (const RowMap* const map : {&rows, &candidates}) {
    for (size_t i = 0; i < map->size(); ++i) {
      if (Row& row = map->at(i); row.clean == 0) row.saved = row.clean = 1;
    }
  }
  deleted = std::vector<Key>();
}

}  // namespace plait::ps
