// Copies a strided array's elements to and from a contiguous buffer, in row-major order. No state.

#include <cstring>
#include <span>
#include <vector>

#include "kernels/strided.h"

namespace plait {
namespace {

struct Dimension {
  int64_t extent;  // The number of indices.
  int64_t stride_bytes;
};

// An array as runs of adjacent bytes, in as few dimensions as keep the row-major order.
struct Runs {
  size_t run_bytes;
  std::vector<Dimension> dimensions;  // The innermost first. At least one.
};

// `array` must not be contiguous.
Runs find_runs(const Array& array) {
  const std::vector<int64_t> shape = array.shape();
  const std::vector<int64_t> strides = array.strides_bytes();
  // The bytes of an element are the innermost dimension, which grows into the run.
  std::vector<Dimension> dimensions = {{static_cast<int64_t>(size_bytes(array.type())), 1}};
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] == 1) continue;
    Dimension& inner = dimensions.back();
    if (strides[i] == __int128_t{inner.extent} * inner.stride_bytes) {
      inner.extent *= shape[i];
    } else {
      dimensions.push_back({shape[i], strides[i]});
    }
  }
  const auto run_bytes = static_cast<size_t>(dimensions.front().extent);
  dimensions.erase(dimensions.begin());
  return {run_bytes, std::move(dimensions)};
}

// Copies `count` runs. With a constant `run_bytes` each is a single move.
[[gnu::always_inline]] inline void copy_runs(std::byte* to, int64_t to_stride,
                                             const std::byte* from, int64_t from_stride,
                                             int64_t count, size_t run_bytes) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, run_bytes);
  }
}

// copy_runs(), with a specialised loop for each common element size.
void copy_row(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
              int64_t count, size_t run_bytes) {
  if (run_bytes == 1) return copy_runs(to, to_stride, from, from_stride, count, 1);
  if (run_bytes == 2) return copy_runs(to, to_stride, from, from_stride, count, 2);
  if (run_bytes == 4) return copy_runs(to, to_stride, from, from_stride, count, 4);
  if (run_bytes == 8) return copy_runs(to, to_stride, from, from_stride, count, 8);
  if (run_bytes == 16) return copy_runs(to, to_stride, from, from_stride, count, 16);
  copy_runs(to, to_stride, from, from_stride, count, run_bytes);
}

// Calls `visit` with the start of each row of the innermost dimension, in row-major order.
template <typename Visit>
void for_each_row(std::byte* start, std::span<const Dimension> dimensions, const Visit& visit) {
  if (dimensions.size() == 1) return visit(start);
  const Dimension outer = dimensions.back();
  for (int64_t i = 0; i < outer.extent; ++i) {
    for_each_row(start + i * outer.stride_bytes, dimensions.first(dimensions.size() - 1), visit);
  }
}

// Copies from `packed` into the array if Byte is const, and else from the array into `packed`.
template <typename Byte>
void copy_elements(const Array& array, Byte* packed) {
  if (array.count() == 0) return;
  const auto copy = [&packed](std::byte* start, Dimension row, size_t run_bytes) {
    if constexpr (std::is_const_v<Byte>) {
      copy_row(start, row.stride_bytes, packed, run_bytes, row.extent, run_bytes);
    } else {
      copy_row(packed, run_bytes, start, row.stride_bytes, row.extent, run_bytes);
    }
    packed += row.extent * run_bytes;
  };
  auto* const data = static_cast<std::byte*>(array.data());
  if (array.contiguous()) return copy(data, {1, 0}, array.size_bytes());
  const Runs runs = find_runs(array);
  const Dimension row = runs.dimensions.front();
  for_each_row(data, runs.dimensions, [&](std::byte* start) { copy(start, row, runs.run_bytes); });
}

}  // namespace
void pack(const Array& from, void* to) { copy_elements(from, static_cast<std::byte*>(to)); }

void unpack(const void* from, const Array& to) {
  copy_elements(to, static_cast<const std::byte*>(from));
}

}  // namespace plait
