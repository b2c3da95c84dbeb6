#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "plait/ps_collection.h"
#include "ps/client/client.h"
#include "ps/collection/bag_kernels.h"

namespace plait::ps {

// A Collection's feature. Immutable.
struct FeatureState {
  std::shared_ptr<TableState> table;
  Pooling pooling;
  size_t column;  // Where it starts in a row of the result.

  size_t dim() const { return table->spec.shape.dim; }
};

// One batch of a Collection: its bags, its pull, and what the backward pass needs. It is guarded
// like the Client that its methods take.
//
// The features that share a table make one TableBatch, whose keys are their ids one after another.
class LookupState {
 public:
  using Features = std::shared_ptr<const std::vector<FeatureState>>;

  // Copies the bags, or throws ArgumentError. Borrows `kernels`.
  LookupState(Features features, const Bags& bags, const BagKernels& kernels);

  size_t samples() const { return samples_; }
  size_t width() const { return features_->back().column + features_->back().dim(); }
  size_t id_count() const { return starts_.back(); }
  bool matches(const Bags& bags) const;

  // `bags` are those of the constructor.
  Task start(Client& client, const Bags& bags, const std::vector<bool>& create);
  Coroutine<Buffer> finish(Client& client, bool keep_rows);
  Transfer gradients(Client& client, std::span<const float> gradient,
                     const std::vector<bool>& trained) const;
  Buffer weight_gradients(const Client& client, std::span<const float> gradient) const;

 private:
  // The features of one TableBatch, in ascending order.
  using FeatureIndices = std::vector<size_t>;

  size_t first_id(size_t feature) const { return starts_[feature * samples_]; }
  size_t ids_of(size_t feature) const { return first_id(feature + 1) - first_id(feature); }
  std::span<const Key> keys_of(size_t feature) const;
  void require_gradient(std::span<const float> gradient) const;
  std::shared_ptr<const ShardedBatch> split_keys(
      const Client& client, const FeatureIndices& indices,
      const std::function<std::span<const Key>(size_t feature)>& ids) const;
  void pool(size_t batch, float* out);
  bool sum_gradients(const FeatureIndices& indices, const ShardedBatch& keys,
                     std::span<const Piece> pieces, const float* gradient) const;
  bool add_maxima(size_t index, float* const* sums, const float* gradient) const;
  [[noreturn]] void throw_not_finite(const FeatureIndices& indices, const float* gradient) const;

  const Features features_;
  const BagKernels& kernels_;
  size_t samples_ = 0;
  std::vector<uint32_t> starts_;  // Of each bag within all ids, and then their number.
  std::vector<float> weights_;
  Transfer pull_{};
  std::vector<FeatureIndices> batch_features_;  // By batch of the pull.
  // By feature: its batch, and where its ids start among that batch's keys.
  std::vector<std::pair<size_t, size_t>> places_;
  bool is_pooled_ = false;
  bool has_rows_ = false;
  std::vector<std::vector<uint32_t>> winners_;  // By feature; see BagKernels::max.
  // By batch, the row of each key. They point into the pull's exchanges, while those are kept.
  std::vector<std::vector<const float*>> rows_;
};

}  // namespace plait::ps
