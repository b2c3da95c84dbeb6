#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/isa.h"

namespace plait::ps {

// One feature's bags, with a row of `dim` floats for each id. Ids are numbered from the feature's
// first, and bag i has those from starts[i] - starts[0] up to starts[i + 1] - starts[0].
struct BagRows {
  const uint32_t* starts;
  size_t bags;
  const float* const* rows;
  const float* weights;  // May be null.
  size_t dim;
};

// A row of gradients, and its factor.
struct ScaledRow {
  const float* values;
  float scale;
};

// The vectorised loops that pool rows and spread their gradients, for one instruction set. All sets
// give the same bits. They keep no state, so any thread may call them.
struct BagKernels {
  static const BagKernels& for_isa(Isa isa);

  // Writes each bag's sum, or its mean, to a row of `out`. Those are `stride` floats apart.
  void (*sum)(const BagRows& bags, bool mean, float* out, size_t stride);
  // The same for the maximum. `winners` gets the number of the id that gave each of the bags * dim
  // values.
  void (*max)(const BagRows& bags, float* out, size_t stride, uint32_t* winners);

  // Row i of `out` becomes rows[picks[i]]. Both return whether all that they wrote is finite.
  bool (*gather)(float* out, const ScaledRow* rows, const uint32_t* picks, size_t count,
                 size_t dim);
  bool (*add)(float* to, ScaledRow row, size_t dim);
  float (*dot)(const float* a, const float* b, size_t dim);
};

}  // namespace plait::ps
