#pragma once

#include <cstdint>
#include <string>

#include "base/hash.h"
#include "plait/ps.h"

namespace plait::ps {

// In the order of Optimizer's and Initializer's alternatives. Checkpoints hold the first: append.
enum class Rule : uint32_t { sgd, adagrad, rowwise_adagrad, adam, ftrl };
enum class Distribution : uint32_t { normal, uniform, zeros };

inline constexpr size_t kMaxDim = 1 << 20;
inline constexpr size_t kMaxTableNameBytes = 256;
inline constexpr uint32_t kMaxCount = (1U << 30) - 1;

constexpr uint64_t hash_key(Key key) { return hash_mix(0, static_cast<uint64_t>(key)); }

// What fixes the bytes of a table's rows, and where they live.
struct Shape {
  uint32_t dim = 0;
  Rule rule = Rule::sgd;
  uint64_t dense_rows = 0;  // 0 for a sparse table.

  bool operator==(const Shape&) const = default;
  bool valid() const;
  bool dense() const { return dense_rows != 0; }
  size_t state_floats() const;
  size_t row_floats() const { return dim + state_floats(); }
  bool holds(Key key) const { return !dense() || static_cast<uint64_t>(key) < dense_rows; }

  // Each key has a place in [0, 1), and each server an equal interval of that. Checkpoints rely on
  // this never changing.
  size_t server_of(Key key, size_t servers) const {
    return dense() ? static_cast<uint64_t>(key) * servers / dense_rows
                   : (hash_key(key) & UINT32_MAX) * servers >> 32;
  }
  std::string describe() const;
};

// One server's part of every table.
struct Slice {
  size_t server = 0;
  size_t servers = 1;

  bool overlaps(const Slice& other) const {
    return server * other.servers < (other.server + 1) * servers &&
           other.server * servers < (server + 1) * other.servers;
  }
};

// TableOptions, checked and flat, as they travel.
struct Spec {
  Shape shape;
  double lr = 0, lr_decay = 0, initial_accumulator = 0, eps = 0, beta1 = 0, beta2 = 0;
  double l1 = 0, l2 = 0;
  Distribution distribution = Distribution::zeros;
  uint32_t admit_after = 1;
  double init_first = 0, init_second = 0;  // Mean and deviation, or low and high.
  int64_t seed = 0;
  uint64_t max_bytes = 0;  // 0 is no limit.

  // Both throw ArgumentError.
  static Spec from(const std::string& name, const TableOptions& options);
  void check_lr(const std::string& name, double rate) const;

  bool operator==(const Spec&) const = default;
  std::string describe() const;
};

// 'table "items"'.
std::string title_of(const std::string& name);

}  // namespace plait::ps
