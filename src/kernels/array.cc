// Builds an Array, a typed view of memory, from a shape and strides: checks them for overflow and
// detects whether the array is contiguous. The Layout is immutable and shared among copies.

#include "plait/array.h"

#include <algorithm>
#include <string>

#include "base/text.h"
#include "plait/error.h"

namespace plait {

struct Array::Layout {
  std::vector<int64_t> shape;
  std::vector<int64_t> strides_bytes;  // Empty if the array is contiguous.
};

namespace {

using Integers = std::span<const int64_t>;

std::string bracketed(Integers values) {
  std::string text;
  for (const int64_t value : values) text += str_format("{}{}", text.empty() ? "" : ", ", value);
  return str_format("[{}]", text);
}

// The number of elements. An extent is the length of one dimension.
size_t checked_count(Integers shape, int64_t element_bytes) {
  size_t count = 1;
  int64_t bytes = element_bytes;  // Skips extents of 0, so that row-major strides fit too.
  for (const int64_t extent : shape) {
    if (extent < 0) {
      throw ArgumentError(str_format("shape {} has a negative extent", bracketed(shape)));
    }
    if (extent > 0 && __builtin_mul_overflow(bytes, extent, &bytes)) {
      throw ArgumentError(
          str_format("shape {} is too large: its size overflows", bracketed(shape)));
    }
    count *= static_cast<size_t>(extent);
  }
  return count;
}

// The distance from an array's lowest byte to its highest must fit in int64_t. The array is not
// empty.
void check_reach(Integers shape, Integers strides, int64_t element_bytes) {
  int64_t reach = element_bytes;
  for (size_t i = 0; i < shape.size(); ++i) {
    const int64_t steps = strides[i] < 0 ? 1 - shape[i] : shape[i] - 1;
    int64_t distance = 0;
    if (__builtin_mul_overflow(steps, strides[i], &distance) ||
        __builtin_add_overflow(reach, distance, &reach)) {
      throw ArgumentError(
          str_format("strides {} are too large for shape {}: their offsets overflow",
                     bracketed(strides), bracketed(shape)));
    }
  }
}

bool is_row_major(Integers shape, Integers strides, int64_t element_bytes) {
  int64_t expected = element_bytes;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != expected) return false;
    expected *= shape[i];
  }
  return true;
}

}  // namespace

Array::Array(void* data, DataType type, std::span<const int64_t> shape,
             std::span<const int64_t> strides_bytes)
    : data_(data), type_(type) {
  if (!strides_bytes.empty() && strides_bytes.size() != shape.size()) {
    throw ArgumentError(str_format("strides {} do not fit shape {}: give one for each dimension",
                                   bracketed(strides_bytes), bracketed(shape)));
  }
  const auto element_bytes = static_cast<int64_t>(plait::size_bytes(type));
  count_ = checked_count(shape, element_bytes);
  contiguous_ =
      count_ == 0 || strides_bytes.empty() || is_row_major(shape, strides_bytes, element_bytes);
  if (!contiguous_) check_reach(shape, strides_bytes, element_bytes);
  if (contiguous_ && shape.size() == 1) return;

  Layout layout{.shape = {shape.begin(), shape.end()}, .strides_bytes = {}};
  if (!contiguous_) layout.strides_bytes.assign(strides_bytes.begin(), strides_bytes.end());
  layout_ = std::make_shared<const Layout>(std::move(layout));
}

std::vector<int64_t> Array::shape() const {
  return layout_ ? layout_->shape : std::vector{static_cast<int64_t>(count_)};
}

std::vector<int64_t> Array::strides_bytes() const {
  if (!contiguous_) return layout_->strides_bytes;
  std::vector<int64_t> strides = shape();
  auto stride = static_cast<int64_t>(plait::size_bytes(type_));
  for (size_t i = strides.size(); i-- > 0;) {
    const int64_t extent = std::exchange(strides[i], stride);
    stride *= std::max<int64_t>(extent, 1);
  }
  return strides;
}

}  // namespace plait
