// Chooses the kernels of a lossy compression, and runs them in the standard floating-point mode. A
// Compressor is immutable.

#include "kernels/compressor.h"

#include "base/arithmetic.h"
#include "kernels/simd/table.h"
#include "kernels/standard_float_mode.h"

namespace plait {

Compressor::Compressor(Compression compression, DataType type, Isa isa)
    : kernels_(kernels_for(isa)[static_cast<size_t>(type)]
                   .compressions[static_cast<size_t>(compression)]) {}

size_t Compressor::compressed_bytes(size_t count) const {
  return divide_up(count, kCompressedBlockCount) * kernels_.block_bytes;
}

bool Compressor::compress(const std::byte* values, float* residual, std::byte* compressed,
                          size_t count) const {
  const StandardFloatMode mode;
  return kernels_.compress(values, residual, compressed, count);
}

bool Compressor::decompress(const std::byte* compressed, std::byte* values, size_t count) const {
  const StandardFloatMode mode;
  return kernels_.decompress(compressed, values, count);
}

bool Compressor::accumulate(const std::byte* compressed, std::byte* values, size_t count) const {
  const StandardFloatMode mode;
  return kernels_.accumulate(compressed, values, count);
}

}  // namespace plait
