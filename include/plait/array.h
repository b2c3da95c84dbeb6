#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <utility>
#include <vector>

#include "plait/export.h"
#include "plait/types.h"

namespace plait {

// A view of typed elements in this process's memory. Calls take its elements in row-major order, so
// arrays of equal count agree whatever their shapes.
//
// An array does not own its memory unless it is given an owner. Without one, the caller must keep
// the memory valid until the work that uses it has ended, even if that work fails.
class PLAIT_API Array {
 public:
  Array() = default;

  // `count` adjacent elements; read-only if `data` points to const.
  Array(void* data, size_t count, DataType type) : data_(data), count_(count), type_(type) {}
  Array(const void* data, size_t count, DataType type)
      : data_(const_cast<void*>(data)), count_(count), type_(type), read_only_(true) {}

  // The elements of a vector, a span or a C array.
  template <std::ranges::contiguous_range Range>
    requires std::ranges::borrowed_range<Range>
  // NOLINTNEXTLINE(google-explicit-constructor, bugprone-forwarding-reference-overload)
  Array(Range&& values)
      : Array(std::ranges::data(values), std::ranges::size(values),
              data_type_of<std::ranges::range_value_t<Range>>()) {}

  // Any shape, with strides of any sign. No strides means row-major without gaps.
  Array(void* data, DataType type, std::span<const int64_t> shape,
        std::span<const int64_t> strides_bytes = {});

  // Work on this array holds `owner` until it has ended, and may drop it on any thread.
  Array& set_owner(std::shared_ptr<void> owner) {
    owner_ = std::move(owner);
    return *this;
  }
  Array& set_read_only() {
    read_only_ = true;
    return *this;
  }

  void* data() const { return data_; }
  size_t count() const { return count_; }
  size_t size_bytes() const { return count_ * plait::size_bytes(type_); }
  DataType type() const { return type_; }
  bool read_only() const { return read_only_; }
  bool contiguous() const { return contiguous_; }
  const std::shared_ptr<void>& owner() const { return owner_; }
  std::vector<int64_t> shape() const;
  std::vector<int64_t> strides_bytes() const;

 private:
  struct Layout;

  void* data_ = nullptr;
  size_t count_ = 0;
  DataType type_ = DataType::uint8;
  bool read_only_ = false;
  bool contiguous_ = true;
  std::shared_ptr<const Layout> layout_;  // Null for one dimension without gaps.
  std::shared_ptr<void> owner_;
};

// One part for each rank of a group, in rank order. Parts may differ in count, not in type.
class Parts {
 public:
  // No parts: what a rank other than the root passes to gather and scatter.
  Parts() = default;

  // NOLINTBEGIN(google-explicit-constructor): callers pass an array or a list of arrays.
  // An array for each rank.
  Parts(std::vector<Array> arrays) : arrays_(std::move(arrays)) {}
  // One array, cut into consecutive parts of `counts` elements, or else into equal parts.
  Parts(Array whole, std::vector<size_t> counts = {})
      : whole_(std::move(whole)), counts_(std::move(counts)), is_whole_(true) {}
  template <std::ranges::contiguous_range Range>
    requires(std::ranges::borrowed_range<Range> &&
             !std::is_same_v<std::ranges::range_value_t<Range>, Array>)
  // NOLINTNEXTLINE(bugprone-forwarding-reference-overload)
  Parts(Range&& whole) : Parts(Array(std::forward<Range>(whole))) {}
  // NOLINTEND(google-explicit-constructor)

  bool is_whole() const { return is_whole_; }
  std::span<const Array> arrays() const {
    return is_whole_ ? std::span<const Array>(&whole_, 1) : std::span<const Array>(arrays_);
  }
  std::span<const size_t> counts() const { return counts_; }

 private:
  std::vector<Array> arrays_;
  Array whole_;
  std::vector<size_t> counts_;
  bool is_whole_ = false;
};

}  // namespace plait
