#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/isa.h"
#include "ps/table_spec.h"

namespace plait::ps {

// The constants of one optimiser step on one table. A plain value.
struct UpdateParams {
  // `number` counts the table's updates from 1. Gradients are multiplied by `gradient_scale`.
  static UpdateParams of(const TableSpec& spec, double lr, uint64_t number, double gradient_scale);

  OptimizerKind optimizer = OptimizerKind::sgd;
  float scale = 1;  // Of the gradients.
  float rate = 0;   // The learning rate after decay and bias correction. FTRL: its inverse.
  float eps = 0;    // FTRL: beta.
  float first = 0, second = 0;  // Adam: 1 - beta1 and 1 - beta2. FTRL: l1 and l2.
};

// The vectorised loops over one row of a table, for one instruction set. All sets give the same
// bits. They keep no state, so any thread may call them. Arguments must not overlap.
struct RowKernels {
  static const RowKernels& for_isa(Isa isa);

  // Applies one gradient. `row` is `dim` weights, then the optimiser's state.
  void (*update)(const UpdateParams& update, float* row, const float* gradient, size_t dim);
  // Writes a new row's weights, which depend only on `spec` and `row_seed`.
  void (*initialize)(const TableSpec& spec, uint64_t row_seed, float* weights);
  // Both return whether all values that they wrote are finite.
  bool (*copy)(float* to, const float* from, size_t dim);
  bool (*add)(float* to, const float* from, size_t dim);
};

}  // namespace plait::ps
