#pragma once

// Checks PyTorch tensors, and describes their memory as Plait arrays. No state.

#include <ATen/core/Tensor.h>
#include <plait/array.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace plait::adapter {

// Types that Plait has no arithmetic for become bits of their width.
DataType data_type(at::ScalarType type);

// Why Plait cannot take `tensor`, or "". The functions below need tensors that pass this.
std::string why_unsupported(const at::Tensor& tensor);

// Borrow a CPU tensor's memory as it is, ignoring its lazy conjugation and negation bits.
Array readable_view(const at::Tensor& tensor);
Array writable_view(const at::Tensor& tensor);

// The addresses from a tensor's first element to its last, gaps included.
struct Extent {
  explicit Extent(const at::Tensor& tensor);
  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }

  uintptr_t begin = 0;
  uintptr_t end = 0;
};

// Whether `part` is exactly the `index`th of `count` equal parts of `whole`. Takes any tensors.
bool is_part_of(const at::Tensor& part, const at::Tensor& whole, int index = 0, int count = 1);

}  // namespace plait::adapter
