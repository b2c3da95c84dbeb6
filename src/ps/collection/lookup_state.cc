// The forward and backward pass of a pooled lookup, on the worker. Rows are pooled where they
// arrive, and gradients are summed where they leave. It is guarded like the Client.
//
// A "position" is an index into the keys of a TableBatch, which has repeats.

#include "ps/collection/lookup_state.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/text.h"

namespace plait::ps {
namespace {

std::string title_of_feature(const std::vector<FeatureState>& features, size_t index) {
  return str_format("feature {} ({})", index, title_of(features[index].table->name));
}

// Where each bag starts within all ids, and then their number. Throws ArgumentError.
std::vector<uint32_t> read_starts(const std::vector<FeatureState>& features, const Bags& bags) {
  const auto ids = static_cast<int64_t>(bags.ids.size());
  if (bags.ids.size() > ShardedBatch::kMaxKeys) {
    throw ArgumentError(
        str_format("a batch has at most {} ids, not {}", ShardedBatch::kMaxKeys, ids));
  }
  const size_t samples = bags.offsets.size() / features.size();
  if (bags.offsets.size() != samples * features.size() || (samples == 0 && ids != 0)) {
    throw ArgumentError(str_format("{} offsets of {} ids cannot be equally many for {} features",
                                   bags.offsets.size(), ids, features.size()));
  }
  const bool counts_within = !bags.id_counts.empty();
  const auto is_count = [&](int64_t count) { return count >= 0 && count <= ids; };
  if (counts_within &&
      (bags.id_counts.size() != features.size() || !std::ranges::all_of(bags.id_counts, is_count) ||
       std::reduce(bags.id_counts.begin(), bags.id_counts.end()) != ids)) {
    throw ArgumentError(
        str_format("id_counts must divide the {} ids among the {} features", ids, features.size()));
  }
  std::vector<uint32_t> starts(bags.offsets.size() + 1, ids);
  int64_t base = 0;
  int64_t previous = 0;
  for (size_t feature = 0; feature < features.size(); ++feature) {
    const int64_t limit = counts_within ? bags.id_counts[feature] : ids;
    for (size_t bag = 0; bag < samples; ++bag) {
      const int64_t offset = bags.offsets[feature * samples + bag];
      const bool is_first = bag == 0 && (counts_within || feature == 0);
      if (is_first ? offset != 0 : offset < previous || offset > limit) {
        throw ArgumentError(str_format(
            "{}: the offset of bag {} is {}, but must be {}", title_of_feature(features, feature),
            bag, offset, is_first ? "0" : str_format("from {} to {}", previous, limit)));
      }
      starts[feature * samples + bag] = base + (previous = offset);
    }
    if (counts_within) base += limit;
  }
  return starts;
}

// The pieces of one batch, which are adjacent.
std::span<const Piece> pieces_of(const Transfer& transfer, size_t batch) {
  const auto found = std::ranges::equal_range(transfer.pieces, batch, {}, &Piece::batch);
  return {found.begin(), found.end()};
}

// The row of each position, in the pieces' memory.
template <typename Float>
std::vector<Float*> rows_by_position(const ShardedBatch& keys, std::span<const Piece> pieces,
                                     size_t dim) {
  std::vector<Float*> rows(keys.keys.size());
  for (const Piece& piece : pieces) {
    for (size_t i = 0; i < piece.count; ++i) {
      rows[keys.positions[piece.first + i]] = piece.values + i * dim;
    }
  }
  for (const auto [position, index] : keys.repeats) rows[position] = rows[keys.positions[index]];
  return rows;
}

bool is_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

bool flag_of(const std::vector<bool>& flags, size_t feature) {
  return flags.empty() || flags[feature];
}

void require_flags(const char* name, const std::vector<bool>& flags, size_t features) {
  if (flags.empty() || flags.size() == features) return;
  throw ArgumentError(str_format("{} has {} flags for {} features", name, flags.size(), features));
}

}  // namespace

LookupState::LookupState(Features features, const Bags& bags, const BagKernels& kernels)
    : features_(std::move(features)),
      kernels_(kernels),
      samples_(bags.offsets.size() / features_->size()),
      starts_(read_starts(*features_, bags)),
      weights_(bags.weights.begin(), bags.weights.end()) {
  if (weights_.empty()) return;
  if (weights_.size() != bags.ids.size()) {
    throw ArgumentError(str_format("{} ids have {} weights", bags.ids.size(), weights_.size()));
  }
  for (size_t feature = 0; feature < features_->size(); ++feature) {
    const std::span own = std::span(weights_).subspan(first_id(feature), ids_of(feature));
    if ((*features_)[feature].pooling == Pooling::sum ||
        std::ranges::all_of(own, [](float weight) { return weight == 1; })) {
      continue;
    }
    throw ArgumentError(title_of_feature(*features_, feature) + ": only a sum takes weights");
  }
}

std::span<const Key> LookupState::keys_of(size_t feature) const {
  const auto [batch, position] = places_[feature];
  return std::span(pull_.batches[batch].keys->keys).subspan(position, ids_of(feature));
}

bool LookupState::matches(const Bags& bags) const {
  if (bags.ids.size() != id_count() || !std::ranges::equal(bags.weights, weights_)) return false;
  for (size_t feature = 0; feature < features_->size(); ++feature) {
    const std::span<const Key> ids = bags.ids.subspan(first_id(feature), ids_of(feature));
    if (!std::ranges::equal(ids, keys_of(feature))) return false;
  }
  return read_starts(*features_, bags) == starts_;
}

Task LookupState::start(Client& client, const Bags& bags, const std::vector<bool>& create) {
  require_flags("create", create, features_->size());
  std::vector<TableBatch> batches;
  for (size_t feature = 0; feature < features_->size(); ++feature) {
    const TableBatch own{(*features_)[feature].table, nullptr, flag_of(create, feature)};
    const auto is_alike = [&](const TableBatch& other) {
      return other.table->id == own.table->id && other.create == own.create;
    };
    const size_t batch = std::ranges::find_if(batches, is_alike) - batches.begin();
    if (batch == batches.size()) {
      batches.push_back(own);
      batch_features_.emplace_back();
    }
    const FeatureIndices& before = batch_features_[batch];
    places_.emplace_back(
        batch, before.empty() ? 0 : places_[before.back()].second + ids_of(before.back()));
    batch_features_[batch].push_back(feature);
  }
  const auto ids = [&](size_t feature) {
    return bags.ids.subspan(first_id(feature), ids_of(feature));
  };
  for (size_t batch = 0; batch < batches.size(); ++batch) {
    batches[batch].keys = split_keys(client, batch_features_[batch], ids);
  }
  pull_ = co_await client.begin_pull(std::move(batches));
  co_return {};
}

// Deduplicates the ids of features that share a table.
std::shared_ptr<const ShardedBatch> LookupState::split_keys(
    const Client& client, const FeatureIndices& indices,
    const std::function<std::span<const Key>(size_t)>& ids) const {
  TableState& table = *(*features_)[indices[0]].table;
  if (indices.size() == 1) return client.split_batch(table, ids(indices[0]));
  std::vector<Key> keys;
  for (const size_t feature : indices) {
    const std::span<const Key> own = ids(feature);
    keys.insert(keys.end(), own.begin(), own.end());
  }
  return client.split_batch(table, keys);
}

void LookupState::pool(size_t batch, float* out) {
  const TableBatch& pulled = pull_.batches[batch];
  const size_t dim = pulled.table->spec.shape.dim;
  rows_[batch] = rows_by_position<const float>(*pulled.keys, pieces_of(pull_, batch), dim);
  for (const size_t index : batch_features_[batch]) {
    const FeatureState& feature = (*features_)[index];
    const BagRows bags{&starts_[index * samples_], samples_,
                       rows_[batch].data() + places_[index].second,
                       weights_.empty() ? nullptr : weights_.data() + first_id(index), dim};
    if (feature.pooling == Pooling::max) {
      winners_[index].resize(samples_ * dim);
      kernels_.max(bags, out + feature.column, width(), winners_[index].data());
    } else {
      kernels_.sum(bags, feature.pooling == Pooling::mean, out + feature.column, width());
    }
  }
}

// A table is pooled as soon as its rows are there, while the servers work on the next.
Coroutine<Buffer> LookupState::finish(Client& client, bool keep_rows) {
  if (pull_.used) throw ArgumentError("a lookup gives its rows only once");
  Buffer result = client.buffers().take(samples_ * width() * sizeof(float));
  rows_.resize(batch_features_.size());
  winners_.resize(features_->size());
  size_t pooled = 0;
  const auto pool_up_to = [&](size_t end) {
    for (; pooled < end && samples_ != 0; ++pooled) {
      pool(pooled, result.as<float>());
      if (!keep_rows) rows_[pooled] = std::vector<const float*>();
    }
  };
  const auto take = [&](const Piece& piece) {
    if (&piece == &pieces_of(pull_, piece.batch).back()) pool_up_to(piece.batch + 1);
  };
  co_await client.finish_pull(pull_, std::ref(take));
  pool_up_to(batch_features_.size());
  if (!keep_rows) pull_.exchanges.clear();
  is_pooled_ = true;
  has_rows_ = keep_rows;
  co_return result;
}

void LookupState::require_gradient(std::span<const float> gradient) const {
  if (!is_pooled_) throw ArgumentError("a lookup has gradients only after wait()");
  if (gradient.size() == samples_ * width()) return;
  throw ArgumentError(str_format("the gradient of {} samples of width {} has {} values, not {}",
                                 samples_, width(), samples_ * width(), gradient.size()));
}

Transfer LookupState::gradients(Client& client, std::span<const float> gradient,
                                const std::vector<bool>& trained) const {
  require_gradient(gradient);
  require_flags("trained", trained, features_->size());
  std::vector<TableBatch> batches;
  std::vector<FeatureIndices> pushed_features;
  for (size_t batch = 0; batch < batch_features_.size(); ++batch) {
    FeatureIndices indices = batch_features_[batch];
    const bool is_whole =
        std::erase_if(indices, [&](size_t feature) { return !flag_of(trained, feature); }) == 0;
    if (indices.empty()) continue;
    // A key of frozen features alone must get no gradient: some optimisers act on one of zeros.
    const auto ids = [this](size_t feature) { return keys_of(feature); };
    batches.push_back({pull_.batches[batch].table,
                       is_whole ? pull_.batches[batch].keys : split_keys(client, indices, ids)});
    pushed_features.push_back(std::move(indices));
  }
  Transfer push = client.prepare_push(std::move(batches));
  for (size_t batch = 0; batch < pushed_features.size(); ++batch) {
    const FeatureIndices& indices = pushed_features[batch];
    const ShardedBatch& keys = *push.batches[batch].keys;
    if (!sum_gradients(indices, keys, pieces_of(push, batch), gradient.data())) {
      throw_not_finite(indices, gradient.data());
    }
  }
  return push;
}

// Writes each distinct key's gradient to its piece, summed in the order of the ids and then of the
// maxima. Returns whether all are finite.
bool LookupState::sum_gradients(const FeatureIndices& indices, const ShardedBatch& keys,
                                std::span<const Piece> pieces, const float* gradient) const {
  const size_t dim = (*features_)[indices[0]].dim();
  const auto is_max = [&](size_t index) { return (*features_)[index].pooling == Pooling::max; };
  const bool has_max = std::ranges::any_of(indices, is_max);
  const std::vector<float> zeros(has_max ? dim : 0);
  std::vector<ScaledRow> sources(keys.keys.size(), {zeros.data(), 1});
  ScaledRow* source = sources.data();
  for (const size_t index : indices) {
    const FeatureState& feature = (*features_)[index];
    const uint32_t* const starts = &starts_[index * samples_];
    for (size_t bag = 0; bag < samples_ && !is_max(index); ++bag) {
      const auto count = static_cast<float>(starts[bag + 1] - starts[bag]);
      const float share = feature.pooling == Pooling::mean ? 1 / count : 1;
      for (size_t id = starts[bag]; id < starts[bag + 1]; ++id) {
        source[id - starts[0]] = {gradient + bag * width() + feature.column,
                                  weights_.empty() ? share : share * weights_[id]};
      }
    }
    source += ids_of(index);
  }

  bool finite = true;
  for (const Piece& piece : pieces) {
    finite &= kernels_.gather(piece.values, sources.data(), keys.positions.data() + piece.first,
                              piece.count, dim);
  }
  if (keys.repeats.empty() && !has_max) return finite;
  const std::vector<float*> sums = rows_by_position<float>(keys, pieces, dim);
  for (const ShardedBatch::Repeat& repeat : keys.repeats) {
    finite &= kernels_.add(sums[repeat.position], sources[repeat.position], dim);
  }
  for (size_t position = 0; const size_t index : indices) {
    if (is_max(index)) finite &= add_maxima(index, sums.data() + position, gradient);
    position += ids_of(index);
  }
  return finite;
}

// `sums` has the row of each of the feature's ids.
bool LookupState::add_maxima(size_t index, float* const* sums, const float* gradient) const {
  const FeatureState& feature = (*features_)[index];
  const uint32_t* const starts = &starts_[index * samples_];
  const size_t dim = feature.dim();
  bool finite = true;
  for (size_t bag = 0; bag < samples_; ++bag) {
    const float* const row = gradient + bag * width() + feature.column;
    for (size_t i = 0; i < dim && starts[bag] != starts[bag + 1]; ++i) {
      finite &= std::isfinite(sums[winners_[index][bag * dim + i]][i] += row[i]);
    }
  }
  return finite;
}

void LookupState::throw_not_finite(const FeatureIndices& indices, const float* gradient) const {
  for (const size_t index : indices) {
    const FeatureState& feature = (*features_)[index];
    for (size_t bag = 0; bag < samples_; ++bag) {
      if (is_finite({gradient + bag * width() + feature.column, feature.dim()})) continue;
      throw ArgumentError(
          str_format("{}: the gradient of bag {} is NaN or infinite; nothing was sent",
                     title_of_feature(*features_, index), bag));
    }
  }
  throw ArgumentError(
      str_format("{}: a key's gradients, times their weights, do not add up to a finite number; "
                 "nothing was sent",
                 title_of_feature(*features_, indices[0])));
}

Buffer LookupState::weight_gradients(const Client& client, std::span<const float> gradient) const {
  require_gradient(gradient);
  if (!has_rows_) throw ArgumentError("the gradients of weights need wait() to keep the rows");
  Buffer result = client.buffers().take(id_count() * sizeof(float));
  for (size_t index = 0; index < features_->size() && samples_ != 0; ++index) {
    const FeatureState& feature = (*features_)[index];
    const uint32_t* const starts = &starts_[index * samples_];
    const float* const* const rows = rows_[places_[index].first].data() + places_[index].second;
    for (size_t bag = 0; bag < samples_; ++bag) {
      const float* const row = gradient.data() + bag * width() + feature.column;
      for (size_t id = starts[bag]; id < starts[bag + 1]; ++id) {
        result.as<float>()[id] = feature.pooling == Pooling::sum
                                     ? kernels_.dot(rows[id - starts[0]], row, feature.dim())
                                     : 0;
      }
    }
  }
  return result;
}

}  // namespace plait::ps
