#pragma once

#include <cstddef>

#include "kernels/isa.h"
#include "plait/types.h"

namespace plait {

// Elements are compressed in blocks of this many. A shorter last block is padded with zeros.
inline constexpr size_t kCompressedBlockCount = 256;

// One Compression of one type of partial results; see Compressor.
struct CompressionKernels {
  size_t block_bytes;
  bool (*compress)(const void* from, float* residual, void* to, size_t count);
  bool (*decompress)(const void* from, void* to, size_t count);
  bool (*accumulate)(const void* from, void* to, size_t count);
};

// Shrinks float32 or float64 values, with loss; float64 goes by way of float32. Infinities and NaNs
// survive, and finite float32 values stay finite. No result depends on the instruction set.
// docs/formats.md has the layout. Immutable.
class Compressor {
 public:
  // `compression` must not be Compression::none.
  Compressor(Compression compression, DataType type, Isa isa);

  size_t compressed_bytes(size_t count) const;

  // All three take `count` elements at any alignment, and return whether those that they convert
  // are all finite. `residual` is null, or has a float for each element: it is added to the values
  // first, and then replaced by what this compression loses.
  bool compress(const std::byte* values, float* residual, std::byte* compressed,
                size_t count) const;
  bool decompress(const std::byte* compressed, std::byte* values, size_t count) const;
  // Adds the decompressed elements to `values`.
  bool accumulate(const std::byte* compressed, std::byte* values, size_t count) const;

 private:
  const CompressionKernels& kernels_;
};

}  // namespace plait
