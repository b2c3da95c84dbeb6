#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "base/hash.h"
#include "plait/ps.h"

// What defines a table, and which partition has each key. Plain values with no shared state, which
// are copied as bytes into messages and checkpoints.

namespace plait::ps {

// In the order of the alternatives of Optimizer and Initializer. Checkpoints store an
// OptimizerKind, so add new ones only at the end.
enum class OptimizerKind : uint32_t { sgd, adagrad, rowwise_adagrad, adam, ftrl };
enum class Distribution : uint32_t { normal, uniform, zeros };

inline constexpr size_t kMaxDim = 1 << 20;
inline constexpr size_t kMaxTableNameBytes = 256;
inline constexpr uint32_t kMaxCount = (1U << 30) - 1;  // Where a key's count of pulls saturates.

constexpr uint64_t hash_key(Key key) { return hash_mix(0, static_cast<uint64_t>(key)); }

// The properties that fix the layout of a table's rows and their assignment to partitions. A row is
// `dim` weights and then the optimiser's state. A dense table has exactly the keys below
// `dense_rows`.
struct TableShape {
  uint32_t dim = 0;
  OptimizerKind optimizer = OptimizerKind::sgd;
  uint64_t dense_rows = 0;  // 0 for a sparse table.
  WeightType weight_type = WeightType::float32;
  std::array<uint8_t, 7> unused = {};

  bool operator==(const TableShape&) const = default;
  bool valid() const;
  bool dense() const { return dense_rows != 0; }
  std::optional<int64_t> rows() const {
    return dense() ? std::optional<int64_t>(dense_rows) : std::nullopt;
  }
  size_t state_floats() const;
  // The room that a row's weights take, in floats. An odd number of bfloat16s is followed by a
  // zero.
  size_t weight_floats() const { return weight_type == WeightType::float32 ? dim : (dim + 1) / 2; }
  size_t row_floats() const { return weight_floats() + state_floats(); }
  bool holds(Key key) const { return !dense() || static_cast<uint64_t>(key) < dense_rows; }

  // Maps each key to a point in [0, 1), of which each partition has an equal interval, and returns
  // that partition's index. holds(key) must be true. Checkpoints depend on this function, so it
  // must never change.
  size_t partition_of(Key key, size_t partitions) const {
    return dense() ? static_cast<uint64_t>(key) * partitions / dense_rows
                   : (hash_key(key) & UINT32_MAX) * partitions >> 32;
  }
  std::string describe() const;
};

// One of a job's `count` shares of the keys: an interval of TableShape::partition_of(). A job has
// one for each server, so error messages call partition i "server i".
struct Partition {
  size_t index = 0;
  size_t count = 1;

  // Whether the two intervals meet. `other` may be from a job with another number of partitions.
  bool overlaps(const Partition& other) const {
    return index * other.count < (other.index + 1) * count &&
           other.index * count < (index + 1) * other.count;
  }
};

// TableOptions after validation, in a flat form that can be sent and compared.
struct TableSpec {
  TableShape shape;
  double lr = 0, lr_decay = 0, initial_accumulator = 0, eps = 0, beta1 = 0, beta2 = 0;
  double l1 = 0, l2 = 0;  // FTRL's. Its beta is in `beta1`.
  double weight_decay = 0;
  Distribution distribution = Distribution::zeros;
  uint32_t admit_after = 1;                // A key gets a row at this many pulls.
  double init_first = 0, init_second = 0;  // Mean and deviation, or low and high.
  int64_t seed = 0;
  uint64_t max_bytes = 0;  // 0 is no limit.
  bool decoupled_weight_decay = false;
  // Only `shape` is known: the table is from a checkpoint of format version 1, and undeclared.
  bool shape_only = false;
  std::array<uint8_t, 6> unused = {};

  // Both throw ArgumentError.
  static TableSpec from(const std::string& name, const TableOptions& options);
  void check_lr(const std::string& name, double rate) const;

  // What the initial rows of the table with this name are drawn from. Checkpoints depend on it.
  uint64_t seed_of(const std::string& name) const {
    return hash_mix(hash_text(name), static_cast<uint64_t>(seed));
  }

  bool operator==(const TableSpec&) const = default;
  std::string describe() const;
};

// How messages name a table: 'table "items"'.
std::string title_of(const std::string& name);

}  // namespace plait::ps
