// Maps a tensor's type, strides and storage to a plait::Array without copying, and says why a
// tensor cannot be used. No state.

#include "tensors.h"

#include <c10/util/SmallVector.h>

namespace plait::adapter {
namespace {

// In two quantised types several values share a byte, and numel() counts the values.
size_t values_per_element(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kQUInt4x2) return 2;
  return tensor.scalar_type() == at::kQUInt2x4 ? 4 : 1;
}

size_t element_count(const at::Tensor& tensor) {
  const size_t packed = values_per_element(tensor);
  return packed == 1 ? tensor.numel() : (tensor.numel() + packed - 1) / packed;
}

// The bytes from the tensor's first element to the end of its last. PyTorch has no negative
// strides.
size_t span_bytes(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return element_count(tensor) * tensor.itemsize();
  size_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return (last + 1) * tensor.itemsize();
}

Array view_at(void* data, const at::Tensor& tensor) {
  const DataType type = data_type(tensor.scalar_type());
  if (tensor.is_contiguous()) return {data, element_count(tensor), type};
  c10::SmallVector<int64_t, 8> strides_bytes(tensor.strides());
  for (int64_t& stride : strides_bytes) stride *= tensor.element_size();
  const at::IntArrayRef shape = tensor.sizes();
  return {data, type, {shape.data(), shape.size()}, {strides_bytes.data(), strides_bytes.size()}};
}

}  // namespace

DataType data_type(at::ScalarType type) {
  switch (type) {
      // clang-format off
    case at::kBool: return DataType::bool_;
    case at::kChar: return DataType::int8;
    case at::kByte: return DataType::uint8;
    case at::kShort: return DataType::int16;
    case at::kUInt16: return DataType::uint16;
    case at::kInt: return DataType::int32;
    case at::kUInt32: return DataType::uint32;
    case at::kLong: return DataType::int64;
    case at::kUInt64: return DataType::uint64;
    case at::kHalf: return DataType::float16;
    case at::kBFloat16: return DataType::bfloat16;
    case at::kFloat: return DataType::float32;
    case at::kDouble: return DataType::float64;
    case at::kComplexHalf: return DataType::complex32;
    case at::kComplexFloat: return DataType::complex64;
    case at::kComplexDouble: return DataType::complex128;
    case at::kFloat8_e4m3fn: return DataType::float8_e4m3fn;
    case at::kFloat8_e4m3fnuz: return DataType::float8_e4m3fnuz;
    case at::kFloat8_e5m2: return DataType::float8_e5m2;
    case at::kFloat8_e5m2fnuz: return DataType::float8_e5m2fnuz;
    case at::kFloat8_e8m0fnu: return DataType::float8_e8m0fnu;
    default: break;
      // clang-format on
  }
  const size_t width = c10::elementSize(type);
  TORCH_CHECK(width <= 4, "plait: cannot move tensors of type ", type);
  if (width == 1) return DataType::bits8;
  return width == 2 ? DataType::bits16 : DataType::bits32;
}

std::string why_unsupported(const at::Tensor& tensor) {
  if (!tensor.defined()) return "a tensor is undefined";
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    return c10::str("a tensor is on ", tensor.device(), ", and Plait takes CPU and CUDA tensors");
  }
  if (tensor.is_cuda() && tensor.is_quantized()) return "a CUDA tensor is quantised";
  if (tensor.is_nested()) return "a tensor is nested";
  if (tensor.layout() != at::kStrided) {
    return c10::str("a tensor has layout ", tensor.layout(),
                    "; the only sparse call is all_reduce of one COO tensor");
  }
  if (tensor.numel() == 0) return {};
  if (values_per_element(tensor) > 1 && !tensor.is_contiguous()) {
    return c10::str("a tensor of type ", tensor.scalar_type(), " is not contiguous");
  }
  const size_t end = tensor.storage_offset() * tensor.itemsize() + span_bytes(tensor);
  if (!tensor.has_storage() || !tensor.storage().data() || tensor.storage().nbytes() < end) {
    return "a tensor's storage is missing, freed or too small";
  }
  return {};
}

Array readable_view(const at::Tensor& tensor) {
  Array array = view_at(const_cast<void*>(tensor.const_data_ptr()), tensor);
  array.set_read_only();
  return array;
}

Array writable_view(const at::Tensor& tensor) { return view_at(tensor.mutable_data_ptr(), tensor); }

Extent::Extent(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  end = begin + span_bytes(tensor);
}

bool is_part_of(const at::Tensor& part, const at::Tensor& whole, int index, int count) {
  if (!why_unsupported(part).empty() || !why_unsupported(whole).empty()) return false;
  return part.is_contiguous() && whole.is_contiguous() && part.nbytes() * count == whole.nbytes() &&
         Extent(part).begin == Extent(whole).begin + index * part.nbytes();
}

}  // namespace plait::adapter
