#pragma once

#include <vector>

#include "base/buffers.h"
#include "ps/protocol.h"
#include "ps/row_kernels.h"

namespace plait::ps {

// A step's gradients for one table, summed by key in the order in which they are added. It holds
// each key once however many pushes there are, and a lone push just as it arrived.
class GradientSum {
 public:
  GradientSum(size_t dim, const RowKernels& kernels, const Buffers& buffers)
      : dim_(dim), kernels_(kernels), buffers_(buffers) {}

  // The pieces between two calls have no key in common.
  void begin_push() { may_repeat_ = !pieces_.empty(); }
  void add(Piece piece);
  void add(GradientSum other);

  std::vector<Piece> take_pieces() && { return std::move(pieces_); }

 private:
  struct Entry {
    Key key;
    float* sum;  // Null in a free entry.
  };

  void index_pieces();
  Entry& entry_of(Key key);
  Piece merge(Piece piece);

  size_t dim_;
  const RowKernels& kernels_;
  const Buffers& buffers_;
  std::vector<Piece> pieces_;
  size_t key_count_ = 0;
  bool may_repeat_ = false;
  std::vector<Entry> index_;  // Of the first `indexed_` pieces. Linear probing.
  size_t indexed_ = 0;
};

}  // namespace plait::ps
