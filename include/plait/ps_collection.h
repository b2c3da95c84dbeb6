#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plait/ps.h"

// Pooled lookups of many features at once, as a recommender makes them.

namespace plait::ps {

enum class Pooling : uint8_t { sum, mean, max };

struct Feature {
  Table table;  // Features may share one.
  Pooling pooling = Pooling::sum;
};

// A batch: for each feature and each sample a "bag" of ids, which may be empty.
struct Bags {
  // The first feature's ids, then the second's, and so on.
  std::span<const Key> ids;
  // Where each bag starts: all of the first feature's, then the second's. A bag ends where the next
  // starts.
  std::span<const int64_t> offsets;
  // If empty, offsets count within all of `ids`. Else this has each feature's number of ids, and
  // offsets count within their own feature.
  std::span<const int64_t> id_counts = {};
  // Empty, or a factor for each id. It must be 1 for the ids of features that are not summed.
  std::span<const float> weights = {};
};

class LookupState;
struct FeatureState;

// One batch's rows, from their request until their gradients. Copies share it. One thread may use
// it at a time.
class PLAIT_API Lookup {
 public:
  // Whether it was started with equal bags.
  bool matches(const Bags& bags) const;
  // The pooled rows as float32, of shape [samples, sum of the features' dims], once. An empty bag
  // gives zeros. In sync mode they are those of the last step completed before this call.
  // `keep_rows` is needed for weight_gradients().
  Array wait(bool keep_rows = false) const;

  // These take the gradient of wait()'s result. `trained` has a flag for each feature, or is empty
  // for all. Throws ArgumentError if a trained row's gradient is not finite.
  Gradients gradients(std::span<const float> gradient, const std::vector<bool>& trained = {}) const;
  // A float32 for each of the bags' weights.
  Array weight_gradients(std::span<const float> gradient) const;

 private:
  friend class Collection;
  Lookup(std::shared_ptr<JobCore> core, std::shared_ptr<LookupState> state);

  std::shared_ptr<JobCore> core_;
  std::shared_ptr<LookupState> state_;
};

// Features whose rows travel together: one request each way for each server, with each key once.
// Immutable, and safe to use from any thread.
class PLAIT_API Collection {
 public:
  // There must be at least one, and all tables must be of one job.
  explicit Collection(const std::vector<Feature>& features);

  size_t features() const;
  // Checks and copies the bags, and sends the requests without waiting for the rows. `create` has a
  // flag for each feature, as for Table::pull(), or is empty for all.
  Lookup start(const Bags& bags, const std::vector<bool>& create = {}) const;

 private:
  std::shared_ptr<JobCore> core_;
  std::shared_ptr<const std::vector<FeatureState>> features_;
};

}  // namespace plait::ps
