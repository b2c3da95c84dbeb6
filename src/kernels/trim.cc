// Drops the lowest byte of float32 values, and restores them. A block has four rows of elements.
// The three high bytes of the last row take the place of the other rows' lowest bytes, so the loops
// need no shuffles and the compiler vectorises them. No state.

#include "kernels/trim.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace plait {
namespace {

constexpr size_t kColumns = 64;
using Row = std::array<uint32_t, kColumns>;
using Rows = std::array<Row, 4>;
constexpr size_t kKeptBytes = 3 * sizeof(Row);
// A column's index, and the lowest bytes of its four elements.
constexpr size_t kExceptionBytes = 1 + sizeof(uint32_t);

// Leaves the lowest bytes of all four rows in the last. Doing it again undoes it.
void swap_low_bytes(Rows& rows) {
  for (size_t column = 0; column < kColumns; ++column) {
    const uint32_t last = rows[3][column];
    uint32_t lows = last & 0xff;
    for (size_t row = 0; row < 3; ++row) {
      const size_t shift = 8 * (row + 1);
      lows |= (rows[row][column] & 0xff) << shift;
      rows[row][column] = (rows[row][column] & ~0xffU) | (last >> shift & 0xff);
    }
    rows[3][column] = lows;
  }
}

}  // namespace

size_t trim_floats(std::span<const std::byte> floats, std::span<std::byte> trimmed) {
  size_t size = 0;
  for (Rows rows; floats.size() >= sizeof(rows); floats = floats.subspan(sizeof(rows))) {
    if (trimmed.size() - size < kKeptBytes + 1 + kColumns * kExceptionBytes) return 0;
    std::memcpy(rows.data(), floats.data(), sizeof(rows));
    swap_low_bytes(rows);
    std::memcpy(&trimmed[size], rows.data(), kKeptBytes);
    std::byte* const exceptions = &trimmed[size + kKeptBytes + 1];
    size_t count = 0;
    // Writing every column, and counting only the exceptions, avoids a branch that is hard to
    // predict.
    for (size_t column = 0; column < kColumns; ++column) {
      exceptions[count * kExceptionBytes] = static_cast<std::byte>(column);
      std::memcpy(exceptions + count * kExceptionBytes + 1, &rows[3][column], sizeof(uint32_t));
      count += rows[3][column] != 0 ? 1 : 0;
    }
    trimmed[size + kKeptBytes] = static_cast<std::byte>(count);
    size += kKeptBytes + 1 + count * kExceptionBytes;
  }
  if (trimmed.size() - size < floats.size()) return 0;
  std::ranges::copy(floats, trimmed.subspan(size).begin());
  return size + floats.size();
}

bool restore_floats(std::span<const std::byte> trimmed, std::span<std::byte> floats) {
  for (Rows rows; floats.size() >= sizeof(rows); floats = floats.subspan(sizeof(rows))) {
    if (trimmed.size() <= kKeptBytes) return false;
    std::memcpy(rows.data(), trimmed.data(), kKeptBytes);
    rows[3] = {};
    const auto count = static_cast<size_t>(trimmed[kKeptBytes]);
    trimmed = trimmed.subspan(kKeptBytes + 1);
    for (size_t i = 0; i < count; ++i, trimmed = trimmed.subspan(kExceptionBytes)) {
      if (trimmed.size() < kExceptionBytes || static_cast<size_t>(trimmed[0]) >= kColumns) {
        return false;
      }
      std::memcpy(&rows[3][static_cast<size_t>(trimmed[0])], &trimmed[1], sizeof(uint32_t));
    }
    swap_low_bytes(rows);
    std::memcpy(floats.data(), rows.data(), sizeof(rows));
  }
  if (trimmed.size() != floats.size()) return false;
  std::ranges::copy(trimmed, floats.begin());
  return true;
}

}  // namespace plait
