#pragma once

#include "kernels/reduce.h"

namespace plait {

// Convert values to partial results, and back. Both take `count` elements at any alignment. `to`
// may equal `from`, unless the elements of `to` are wider. `factor` weighs the values for
// premul_sum, and `divisor` divides the total for avg; otherwise each is 1.
using PrepareKernel = void (*)(const void* from, void* to, size_t count, double factor);
using FinishKernel = void (*)(const void* from, void* to, size_t count, int divisor);

// A reduction that is done in stages, as between hosts. prepare() turns each rank's values into
// partial results. Those may be combined any number of times without rounding to a narrow type or
// overflowing an average. finish() turns the total back into values. Immutable.
class Partials {
 public:
  // The reduction must be defined for `type`. `ranks` is how many take part.
  Partials(DataType type, Reduction reduction, int ranks, Isa isa);
  // For two ranks, whose values are combined just once and so need no wider form. The bits are
  // those that the constructor's stages give.
  static Partials of_pair(DataType type, Reduction reduction, Isa isa);

  // Partial results are arrays of this type, and are combined by this operation.
  DataType type() const { return type_; }
  ReduceOp op() const { return op_; }
  // The size of one element, as a partial result and as a value.
  size_t partial_bytes() const { return partial_bytes_; }
  size_t value_bytes() const { return value_bytes_; }
  // Whether prepare() only copies, so that values can serve as partial results.
  bool prepares_in_place() const { return prepare_ == nullptr; }
  // Whether finish() only copies, so that the combined partial results are the values.
  bool finishes_in_place() const { return finish_ == nullptr; }

  // `count` is in elements. combine() takes the size in bytes of each input instead.
  void prepare(const std::byte* values, std::byte* partials, size_t count) const;
  void combine(std::span<const void* const> inputs, void* output, size_t size_bytes) const;
  void finish(const std::byte* partials, std::byte* values, size_t count) const;

 private:
  Partials(DataType type, ReduceOp op);

  DataType type_;
  ReduceOp op_;
  size_t value_bytes_;
  size_t partial_bytes_;
  double factor_ = 1;
  int divisor_ = 1;
  PrepareKernel prepare_ = nullptr;
  FinishKernel finish_ = nullptr;
  ReduceKernel combine_ = nullptr;
};

}  // namespace plait
