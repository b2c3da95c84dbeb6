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
  float decay = 0;              // This times the weights is added to the scaled gradient.
  float shrink = 1;             // The weights are multiplied by it first: decoupled weight decay.
  // Whether the weights are float32 and do not decay, so that RowKernels::update applies.
  bool plain = true;
  WeightType weight_type = WeightType::float32;
  uint64_t number = 0;
};

// The vectorised loops over one row of a table, for one instruction set. All sets give the same
// bits. They keep no state, so any thread may call them. Arguments must not overlap.
struct RowKernels {
  static const RowKernels& for_isa(Isa isa);

  // Applies one gradient, if `update.plain`. `row` is `dim` weights, then the optimiser's state.
  void (*update)(const UpdateParams& update, float* row, const float* gradient, size_t dim);
  // The same for any update of a stored row (see TableShape). bfloat16 weights are rounded up or
  // down without bias, by random numbers that depend only on `rounding_seed` and the column.
  void (*update_any)(const UpdateParams& update, float* row, const float* gradient, size_t dim,
                     uint64_t rounding_seed);
  // Writes a new row's weights as a pull gives them: `dim` float32s, already rounded to the table's
  // weight type. They depend only on `spec` and `row_seed`.
  void (*initialize)(const TableSpec& spec, uint64_t row_seed, float* weights);
  // Writes the same weights into a stored row.
  void (*initialize_stored)(const TableSpec& spec, uint64_t row_seed, float* row);
  // Convert between a stored row's weights and `dim` float32s. write_weights() rounds to nearest.
  void (*read_weights)(const TableShape& shape, const float* row, float* weights);
  void (*write_weights)(const TableShape& shape, const float* weights, float* row);
  // Both return whether all values that they wrote are finite.
  bool (*copy)(float* to, const float* from, size_t dim);
  bool (*add)(float* to, const float* from, size_t dim);
};

}  // namespace plait::ps
