#include "ps/shard.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/text.h"

namespace plait::ps {
namespace {

uint32_t read_stamp(uint64_t step) { return static_cast<uint32_t>(2 * step); }
uint32_t write_stamp(uint64_t step) { return read_stamp(step) + 1; }

void touch(Row& row, uint32_t stamp) {
  row.stamp = stamp;
  row.clean = 0;
}

void count_sighting(Row& row, uint32_t stamp) {
  // As one store: a load after a narrower store would wait for it to reach the cache.
  row = {row.key, stamp, std::min<uint32_t>(row.count + 1U, kMaxCount), row.saved, 0};
}

Key first_dense_key(const Shape& shape, size_t server, size_t servers) {
  return static_cast<Key>(divide_up(shape.dense_rows * server, servers));
}

size_t cost_bytes(const RowMap& map) { return map.stride_bytes() + RowMap::kIndexBytes; }

}  // namespace

Shard::Shard(std::string name, const Spec& spec, const Workshop& workshop)
    : rows(spec.shape.row_floats(),
           spec.shape.dense() ? std::optional(first_dense_key(spec.shape, workshop.slice.server,
                                                              workshop.slice.servers))
                              : std::nullopt),
      candidates(0),
      name_(std::move(name)),
      workshop_(workshop) {
  set_spec(spec);
  const auto [server, servers] = workshop.slice;
  const Key first = first_dense_key(spec.shape, server, servers);
  const size_t count = first_dense_key(spec.shape, server + 1, servers) - first;
  if (count > RowMap::kMaxRows) {
    throw ArgumentError(concat(title_of(name_), ": a server holds at most ", RowMap::kMaxRows,
                               " rows of a table, not ", count));
  }
  if (!fits(count * cost_bytes(rows))) throw ArgumentError(describe_limit());
  for (size_t i = 0; i < count; ++i) rows.insert(first + static_cast<Key>(i));
  workshop_.pool.parallel_for(count, grain(), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      initialize(rows.at(i).key, rows.at(i).values());
      reset_state(rows.at(i));
    }
  });
}

void Shard::set_spec(const Spec& spec) {
  spec_ = spec;
  lr_ = spec.lr;
  seed_ = hash_mix(hash_text(name_), static_cast<uint64_t>(spec.seed));
}

size_t Shard::grain() const { return std::clamp<size_t>(8192 / spec_.shape.dim, 1, 512); }

void Shard::initialize(Key key, float* weights) const {
  workshop_.kernels.initialize(spec_, hash_mix(seed_, static_cast<uint64_t>(key)), weights);
}

void Shard::reset_state(Row& row) const {
  std::fill_n(row.values() + spec_.shape.dim, spec_.shape.state_floats(),
              static_cast<float>(spec_.initial_accumulator));
}

bool Shard::fits(size_t more_bytes) const {
  return spec_.max_bytes == 0 ||
         rows.size() * cost_bytes(rows) + candidates.size() * cost_bytes(candidates) + more_bytes <=
             spec_.max_bytes / workshop_.slice.servers;
}

std::string Shard::describe_limit() const {
  const auto [server, servers] = workshop_.slice;
  return concat(title_of(name_), " is full: max_bytes=", spec_.max_bytes, " allows server ", server,
                ' ', spec_.max_bytes / servers, " bytes, and a row takes ", cost_bytes(rows),
                "; evict rows or raise max_bytes");
}

std::optional<Failure> Shard::refusal(size_t refused, const char* verb) const {
  if (refused == 0) return std::nullopt;
  return Failure{Failure::Kind::system,
                 concat(describe_limit(), " (new keys not ", verb, ": ", refused, ')')};
}

Row* Shard::add(RowMap& map, Key key, size_t& refused) {
  if (spec_.shape.dense()) throw Error(concat("key ", key, " is not in ", title_of(name_)));
  if (fits(cost_bytes(map))) return &map.insert(key);
  ++refused;
  return nullptr;
}

// Adds a row, which takes over from the key's candidate if there is one.
Row* Shard::promote(Key key, size_t& refused) {
  Row* const row = add(rows, key, refused);
  if (row == nullptr || candidates.size() == 0) return row;
  if (const Row* const candidate = candidates.find(key)) {
    *row = *candidate;
    candidates.erase(key);
  }
  return row;
}

// Returns the key's new row if this sighting admits it; that is left for the caller to count.
Row* Shard::sight(Key key, uint32_t stamp, size_t& refused) {
  if (spec_.admit_after == 1) return promote(key, refused);
  Row* candidate = candidates.find(key);
  if (candidate == nullptr) candidate = add(candidates, key, refused);
  if (candidate == nullptr) return nullptr;
  if (candidate->count + 1U >= spec_.admit_after) return promote(key, refused);
  count_sighting(*candidate, stamp);
  return nullptr;
}

// Calls `body(i, row or null)` for each key, on the pool. Keys without a row are first offered to
// `admit`, on this thread, which may give them one. Completes places_.
template <typename Admit, typename Body>
void Shard::for_each_row(std::span<const Key> keys, size_t floats, Admit admit, Body body) {
  missing_.assign(keys.size(), 0);
  workshop_.pool.parallel_for(keys.size(), grain(), [&](size_t begin, size_t end) {
    const std::span part = keys.subspan(begin, end - begin);
    rows.guess(part, &places_[begin]);
    rows.visit(part, &places_[begin], sizeof(Row) + floats * sizeof(float),
               [&](size_t i, Row* row) {
                 if (row != nullptr) return body(begin + i, row);
                 missing_[begin + i] = 1;
               });
  });
  newcomers_.clear();
  for (size_t i = 0; i < keys.size(); ++i) {
    if (missing_[i] == 0) continue;
    places_[i] = rows.size();
    newcomers_.emplace_back(i, admit(keys[i]));
  }
  workshop_.pool.parallel_for(newcomers_.size(), grain(), [&](size_t begin, size_t end) {
    for (const auto& [i, row] : std::span(newcomers_).subspan(begin, end - begin)) {
      if (row != nullptr) {
        initialize(row->key, row->values());
        reset_state(*row);
      }
      body(i, row);
    }
  });
}

size_t Shard::pull(std::span<const Key> keys, float* weights, bool create, uint64_t step) {
  const size_t dim = spec_.shape.dim;
  const uint32_t stamp = read_stamp(step);
  size_t refused = 0;
  places_.assign(keys.size(), RowMap::kUnknown);
  for_each_row(
      keys, dim, [&](Key key) { return create ? sight(key, stamp, refused) : nullptr; },
      [=, this](size_t i, Row* row) {
        if (row == nullptr) return initialize(keys[i], weights + i * dim);
        if (create) count_sighting(*row, stamp);
        std::memcpy(weights + i * dim, row->values(), dim * sizeof(float));
      });
  if (create) recent_pulls_.remember(keys, places_);
  return refused;
}

void Shard::find_changed(std::span<const Key> keys, uint64_t step, uint8_t* changed) const {
  std::vector<RowMap::Guess> places(keys.size(), RowMap::kUnknown);
  rows.guess(keys, places.data());
  rows.visit(keys, places.data(), sizeof(Row), [&](size_t i, const Row* row) {
    changed[i] = row != nullptr && static_cast<int32_t>(row->stamp - read_stamp(step)) > 0;
  });
}

Update Shard::begin_update(double gradient_scale) {
  return Update::of(spec_, lr_, ++updates, gradient_scale);
}

template <typename GradientOf>
size_t Shard::apply(std::span<const Key> keys, GradientOf gradient_of, const Update& update,
                    uint64_t step) {
  const size_t dim = spec_.shape.dim;
  const auto update_row = workshop_.kernels.update;
  size_t refused = 0;
  for_each_row(
      keys, spec_.shape.row_floats(),
      [&](Key key) { return spec_.admit_after == 1 ? promote(key, refused) : nullptr; },
      [=](size_t i, Row* row) {
        if (row == nullptr) return;
        touch(*row, write_stamp(step));
        update_row(update, row->values(), gradient_of(i), dim);
      });
  return refused;
}

size_t Shard::push(std::span<const Key> keys, const float* gradients, const Update& update,
                   uint64_t step) {
  places_.resize(keys.size());
  recent_pulls_.recall(keys, places_.data());
  const auto gradient_of = [gradients, dim = spec_.shape.dim](size_t i) {
    return gradients + i * dim;
  };
  return apply(keys, gradient_of, update, step);
}

void Shard::push_later(std::vector<Piece> pieces, const Update& update, uint64_t step) {
  pending_ = {PendingUpdate(std::move(pieces), spec_.shape.dim, recent_pulls_), update, step};
}

void Shard::apply_pending(const PendingUpdate::Rows& taken) {
  places_.assign(taken.places.begin(), taken.places.end());
  apply(taken.keys, [&](size_t i) { return taken.gradients[i]; }, pending_->update, pending_->step);
  if (pending_->rows.empty()) pending_.reset();
}

bool Shard::catch_up(size_t max_rows) {
  if (pending_) apply_pending(pending_->rows.take_any(max_rows));
  return pending_.has_value();
}

void Shard::catch_up_for(std::span<const Key> keys) {
  if (pending_) apply_pending(pending_->rows.take_for(keys));
}

size_t Shard::assign(std::span<const Key> keys, const float* weights, uint64_t step) {
  const size_t dim = spec_.shape.dim;
  size_t refused = 0;
  places_.assign(keys.size(), RowMap::kUnknown);
  for_each_row(
      keys, spec_.shape.row_floats(), [&](Key key) { return promote(key, refused); },
      [&](size_t i, Row* row) {
        if (row == nullptr) return;
        touch(*row, write_stamp(step));
        std::memcpy(row->values(), weights + i * dim, dim * sizeof(float));
        reset_state(*row);
      });
  return refused;
}

size_t Shard::evict(uint64_t max_age, uint64_t min_count, uint64_t step) {
  const size_t before = rows.size();
  for (RowMap* const map : {&rows, &candidates}) {
    // Backwards, so that the row which fills a gap has been judged.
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
