// Views a Python object's memory as a plait::Array, by the buffer protocol or PyTorch's table of
// DLPack functions if it can, else through plait._arrays. Also exports the library's arrays to
// NumPy. The GIL guards the only state: cached Python objects.

#include "arrays.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <bit>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "plait/error.h"
#include "python_ref.h"

namespace plait::python {
namespace {

static_assert(std::endian::native == std::endian::little);
static_assert(std::is_same_v<Py_ssize_t, int64_t>);

// plait._arrays is imported on first use, because it loads NumPy and the launcher needs none.
// `cached` is guarded by the GIL, and never released.
nb::handle arrays_function(nb::handle& cached, const char* name) {
  if (!cached.is_valid()) {
    cached = nb::getattr(nb::module_::import_("plait._arrays"), name).release();
  }
  return cached;
}

// The type of a family such as "int" that has this many bits.
std::optional<DataType> sized_type(std::string_view family, size_t bits) {
  if (family == "float" && bits == 32) return DataType::float32;  // The usual two, without text.
  if (family == "bfloat" && bits == 16) return DataType::bfloat16;
  return parse_data_type(std::string(family) + std::to_string(bits));
}

// `format` is in the notation of Python's struct module.
std::optional<DataType> buffer_type(std::string_view format, size_t item_bytes) {
  if (format.find_first_of("@=<^") == 0) format.remove_prefix(1);
  if (format == "Zf") return DataType::complex64;
  if (format == "Zd") return DataType::complex128;
  if (format.size() != 1) return std::nullopt;
  switch (format[0]) {
    case '?':
      return DataType::bool_;
    case 'b':
      return DataType::int8;
    case 'B':
      return DataType::uint8;
    case 'h':
      return DataType::int16;
    case 'H':
      return DataType::uint16;
    case 'i':
      return DataType::int32;
    case 'I':
      return DataType::uint32;
    case 'l':
      return item_bytes == 8 ? DataType::int64 : DataType::int32;
    case 'L':
      return item_bytes == 8 ? DataType::uint64 : DataType::uint32;
    case 'q':
      return DataType::int64;
    case 'Q':
      return DataType::uint64;
    case 'e':
      return DataType::float16;
    case 'f':
      return DataType::float32;
    case 'd':
      return DataType::float64;
    default:
      return std::nullopt;
  }
}

// The fast path. Returns nothing for an object without a buffer or with an unusual type.
std::optional<Array> from_buffer(nb::handle object, Py_buffer& buffer) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return std::nullopt;
  if (PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const auto type = buffer_type(buffer.format != nullptr ? buffer.format : "B", buffer.itemsize);
  if (!type) return std::nullopt;
  // ctypes describes packed structures and unions as single bytes, whatever their size.
  if (std::cmp_not_equal(buffer.itemsize, size_bytes(*type))) {
    throw NotAnArray{"has items of " + std::to_string(buffer.itemsize) +
                     " bytes that are not numbers; to move their bytes, pass "
                     "numpy.frombuffer(x, 'uint8')"};
  }
  const size_t dimensions = buffer.ndim;
  Array array(buffer.buf, *type, {buffer.shape, dimensions},
              {buffer.strides, buffer.strides != nullptr ? dimensions : 0});
  if (buffer.readonly != 0) array.set_read_only();
  return array;
}

std::optional<DataType> dlpack_type(nb::dlpack::dtype type) {
  if (type.lanes != 1) return std::nullopt;
  switch (type.code) {  // DLDataTypeCode
    case 0:
      return sized_type("int", type.bits);
    case 1:
      return sized_type("uint", type.bits);
    case 2:
      return sized_type("float", type.bits);
    case 4:
      return sized_type("bfloat", type.bits);
    case 5:
      return sized_type("complex", type.bits);
    case 6:
      return type.bits == 8 ? std::optional(DataType::bool_) : std::nullopt;
    case 10:
      return DataType::float8_e4m3fn;
    case 11:
      return DataType::float8_e4m3fnuz;
    case 12:
      return DataType::float8_e5m2;
    case 13:
      return DataType::float8_e5m2fnuz;
    case 14:
      return DataType::float8_e8m0fnu;
    default:
      return std::nullopt;
  }
}

Array from_dlpack_tensor(const nb::dlpack::dltensor& tensor) {
  const int device = tensor.device.device_type;
  if (device != nb::device::cpu::value && device != nb::device::cuda_host::value &&
      device != nb::device::rocm_host::value) {
    throw NotAnArray{"is on DLPack device type " + std::to_string(device) + ", not on the CPU"};
  }
  const std::optional<DataType> type = dlpack_type(tensor.dtype);
  if (!type) {
    throw NotAnArray{"has an unsupported type (DLPack code " + std::to_string(tensor.dtype.code) +
                     ", " + std::to_string(tensor.dtype.bits) + " bits)"};
  }
  std::vector<int64_t> strides_bytes;
  for (int axis = 0; tensor.strides != nullptr && axis < tensor.ndim; ++axis) {
    strides_bytes.push_back(tensor.strides[axis] * static_cast<int64_t>(size_bytes(*type)));
  }
  return {static_cast<char*>(tensor.data) + tensor.byte_offset, *type,
          std::span(tensor.shape, tensor.ndim), strides_bytes};
}

// The capsule stays unconsumed, so that its own destructor releases the tensor.
Array from_dlpack(nb::handle capsule) {
  struct VersionedTensor {  // DLManagedTensorVersioned
    uint32_t major, minor;
    void* manager;
    void (*deleter)(VersionedTensor*);
    uint64_t flags;
    nb::dlpack::dltensor tensor;
  };
  constexpr uint64_t kReadOnly = 1;
  constexpr uint64_t kIsCopied = 2;

  const auto content = [&](const char* name) {
    const bool valid = PyCapsule_IsValid(capsule.ptr(), name) != 0;
    return valid ? PyCapsule_GetPointer(capsule.ptr(), name) : nullptr;
  };
  if (const auto* tensor = static_cast<const nb::dlpack::dltensor*>(content("dltensor"))) {
    return from_dlpack_tensor(*tensor);
  }
  const auto* versioned = static_cast<const VersionedTensor*>(content("dltensor_versioned"));
  if (versioned == nullptr || versioned->major != 1) {
    throw NotAnArray{"gave no DLPack capsule of version 0 or 1"};
  }
  Array array = from_dlpack_tensor(versioned->tensor);
  if ((versioned->flags & (kReadOnly | kIsCopied)) != 0) array.set_read_only();
  return array;
}

// Reads PyTorch's plain tensors without running Python code, which would take longer than a small
// collective.
class TensorReader {
 public:
  // Null until PyTorch has been imported, and if it has no table of DLPack functions.
  static const TensorReader* get() {
    static nb::handle cached;
    static const TensorReader* reader = nullptr;  // Never released.
    if (reader != nullptr) return reader;
    const nb::object parts = call_python(arrays_function(cached, "tensor_reader_parts"));
    if (parts.is_none()) return nullptr;
    const auto* const table = static_cast<const ExchangeTable*>(
        PyCapsule_GetPointer(nb::object(parts[0]).ptr(), "dlpack_exchange_api"));
    PyErr_Clear();
    if (table == nullptr || table->major != 1 || table->describe == nullptr) return nullptr;
    return reader = new TensorReader(*table, parts);
  }

  bool is_plain_tensor(nb::handle object) const { return object.type().is(tensor_type_); }

  // Sets `storage` to what keeps the memory alive. Returns nothing for anything unusual, which
  // plait._arrays then takes or refuses.
  std::optional<Array> read(nb::handle object, nb::object& storage) const {
    if (!object.type().is(tensor_type_) && !object.type().is(parameter_type_)) return std::nullopt;
    try {
      nb::dlpack::dltensor tensor;
      if (call_python(is_conj_, object).ptr() != Py_False ||
          call_python(is_neg_, object).ptr() != Py_False) {
        return std::nullopt;
      }
      storage = call_python(storage_of_, object);
      if (call_python(bytes_of_storage_, storage).equal(nb::int_(0))) return std::nullopt;
      if (table_.describe(object.ptr(), &tensor) != 0) throw nb::python_error();
      if (tensor.device.device_type != nb::device::cpu::value || !dlpack_type(tensor.dtype)) {
        return std::nullopt;
      }
      return from_dlpack_tensor(tensor);
    } catch (const nb::python_error& raised) {
      if (!raised.matches(PyExc_Exception)) throw;
      return std::nullopt;
    }
  }

 private:
  struct ExchangeTable {  // DLPackExchangeAPI
    uint32_t major, minor;
    const void* older_table;
    std::array<void (*)(), 3> other_functions;
    // The result points into the tensor's own metadata.
    int (*describe)(void* object, nb::dlpack::dltensor* tensor);
  };

  TensorReader(const ExchangeTable& table, const nb::object& parts)
      : table_(table),
        tensor_type_(parts[1]),
        parameter_type_(parts[2]),
        is_conj_(tensor_type_.attr("is_conj")),
        is_neg_(tensor_type_.attr("is_neg")),
        storage_of_(tensor_type_.attr("untyped_storage")),
        bytes_of_storage_(parts[3]) {}

  const ExchangeTable& table_;
  const nb::object tensor_type_;
  const nb::object parameter_type_;
  const nb::object is_conj_;
  const nb::object is_neg_;
  const nb::object storage_of_;
  const nb::object bytes_of_storage_;
};

// Reads a plait._arrays.Layout.
Array from_layout(const nb::tuple& layout) {
  const auto type = parse_data_type(nb::cast<std::string_view>(layout[2]));
  Array array(PyLong_AsVoidPtr(layout[1].ptr()), type.value(),
              nb::cast<std::vector<int64_t>>(layout[3]), nb::cast<std::vector<int64_t>>(layout[4]));
  if (nb::cast<bool>(layout[5])) array.set_read_only();
  return array;
}

Array from_description(nb::handle object, nb::object& description) {
  static nb::handle cached;
  description = call_python(arrays_function(cached, "describe"), object);
  if (nb::isinstance<nb::str>(description)) throw NotAnArray{nb::str(description).c_str()};
  if (nb::isinstance<nb::tuple>(description))
    return from_layout(nb::borrow<nb::tuple>(description));
  return from_dlpack(description);
}

bool is_wide_float(DataType type) {
  return type == DataType::float32 || type == DataType::bfloat16 || type == DataType::float16 ||
         type == DataType::float64;
}

// Keeps the array's memory alive for Python.
nb::capsule make_owner(const Array& array) {
  return {new Array(array), [](void* copy) noexcept {
            const WithoutGil released;
            delete static_cast<Array*>(copy);
          }};
}

}  // namespace

Array borrow_array(nb::handle object, bool outlives_call) {
  std::shared_ptr<PythonRef> ref = make_ref(outlives_call);
  std::optional<Array> array = from_buffer(object, ref->buffer);
  if (const TensorReader* const reader = array ? nullptr : TensorReader::get()) {
    array = reader->read(object, ref->object);
  }
  if (!array) array = from_description(object, ref->object);
  array->set_owner(std::move(ref));
  return std::move(*array);
}

Array require_array(const std::string& name, nb::handle object, bool outlives_call) {
  try {
    return borrow_array(object, outlives_call);
  } catch (const NotAnArray& problem) {
    throw ArgumentError(name + " " + problem.reason);
  }
}

std::optional<Array> borrow_float_tensor(nb::handle object) {
  // Its name rules out most objects, also in a program that never imports PyTorch.
  if (std::string_view(Py_TYPE(object.ptr())->tp_name) != "Tensor") return std::nullopt;
  const TensorReader* const reader = TensorReader::get();
  if (reader == nullptr || !reader->is_plain_tensor(object)) return std::nullopt;
  std::shared_ptr<PythonRef> ref = make_ref(false);
  std::optional<Array> array = reader->read(object, ref->object);
  if (!array || !is_wide_float(array->type()) || array->size_bytes() == 0) return std::nullopt;
  array->set_owner(std::move(ref));
  return array;
}

nb::object export_float_tensor(const Array& array, bool requires_grad) {
  using Code = nb::dlpack::dtype_code;
  if (!is_wide_float(array.type())) {
    throw Error("received a tensor of the unexpected type " + std::string(name(array.type())));
  }
  const nb::dlpack::dtype type{
      static_cast<uint8_t>(array.type() == DataType::bfloat16 ? Code::Bfloat : Code::Float),
      static_cast<uint8_t>(8 * size_bytes(array.type())), 1};
  const auto& sizes = array.shape();
  const std::vector<size_t> shape(sizes.begin(), sizes.end());
  const nb::ndarray<> exported(array.data(), shape.size(), shape.data(), make_owner(array), nullptr,
                               type, nb::device::cpu::value);
  static nb::handle cached;
  return call_python(arrays_function(cached, "tensor_from_dlpack"), nb::cast(exported),
                     nb::bool_(requires_grad));
}

nb::object export_bytes(const Array& array) {
  return nb::cast(
      nb::ndarray<nb::numpy, uint8_t>(array.data(), {array.size_bytes()}, make_owner(array)));
}

nb::tuple export_with_shape(const Array& array) {
  return nb::make_tuple(export_bytes(array), array.shape());
}

nb::object export_array(const Array& array) {
  static nb::handle cached;
  return call_python(arrays_function(cached, "from_bytes"), export_bytes(array),
                     nb::cast(array.shape()), nb::cast(name(array.type())));
}

}  // namespace plait::python
