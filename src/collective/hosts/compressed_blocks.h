#pragma once

#include "collective/hosts/block_exchange.h"
#include "kernels/compressor.h"

namespace plait {

// One segment of a reduction with Call::compression, on a host's leader. It exchanges the blocks of
// partial results as block_exchange.h does, but compressed. A leader compresses each block exactly
// once, so one residual for each element holds all that it has lost.
//
// It lives in the segment's coroutine, and whoever polls that holds the event loop's lock.
class CompressedBlocks {
 public:
  // Precedes a call's first segment. `count` is the number of the input's elements, and
  // `per_segment` the most in one segment.
  static void prepare(const HierarchicalCall& collective, const Partials& partials, size_t count,
                      size_t per_segment);

  // Borrows `sums`, the segment's partial results. `start` is the number of elements in all earlier
  // segments.
  CompressedBlocks(const HierarchicalCall& collective, const Partials& partials, const Blocks& sums,
                   size_t segment, size_t start);

  // As combine_blocks().
  Coroutine<bool> combine(const HostRing& ring) const;
  // As share_blocks(). This host's block is replaced by what the others get, so that all have the
  // same bits.
  Coroutine<bool> share(const HostRing& ring) const;

 private:
  size_t count_of(int host) const { return sums_.of(host).size() / element_bytes_; }
  void compress(int host) const;
  void note_finite(bool finite) const;

  const Compressor compressor_;
  const size_t element_bytes_;
  const Blocks& sums_;
  Blocks compressed_;
  Residual* const residual_;  // May be null.
  const size_t start_;
};

}  // namespace plait
