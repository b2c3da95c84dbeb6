// The loops behind plait.ps.hash_keys(). Each writes a key for each text, and stops at the first
// item that is not a valid text. It returns the number of keys written, so that the caller can name
// that item. No state.

#include <nanobind/ndarray.h>

#include <algorithm>
#include <span>
#include <string>
#include <string_view>

#include "bindings.h"
#include "plait/ps.h"
#include "texts.h"

namespace plait::python {
namespace {

using KeysOut = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
// NumPy's fixed-width strings: a row for each text, padded with zeros.
template <typename Unit>
using PaddedTexts = nb::ndarray<const Unit, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <typename Unit>
std::span<const Unit> without_padding(const PaddedTexts<Unit>& texts, size_t row) {
  const Unit* const first = texts.data() + row * texts.shape(1);
  size_t length = texts.shape(1);
  while (length > 0 && first[length - 1] == 0) --length;
  return {first, length};
}

// Hashes the UTF-8 form of code points. Nothing if they have none, as with a surrogate. `buffer` is
// scratch space.
template <typename Unit>
std::optional<ps::Key> hash_code_points(std::span<const Unit> text, int64_t seed,
                                        std::string& buffer) {
  if (buffer.size() < 4 * text.size()) buffer.resize(4 * text.size());
  char* end = buffer.data();
  for (const uint32_t point : text) {
    if (point > 0x10ffff || is_surrogate(point)) return std::nullopt;
    end = write_utf8(point, end);
  }
  return ps::hash_to_key({buffer.data(), end}, seed);
}

// It does not call PyUnicode_AsUTF8(), which would leave a copy in each string that is not ASCII.
std::optional<ps::Key> hash_object(PyObject* item, int64_t seed, std::string& buffer) {
  if (PyBytes_Check(item)) {
    const auto size = static_cast<size_t>(PyBytes_GET_SIZE(item));
    return ps::hash_to_key({PyBytes_AS_STRING(item), size}, seed);
  }
  if (!PyUnicode_Check(item)) return std::nullopt;
#if PY_VERSION_HEX < 0x030c0000
  if (PyUnicode_READY(item) != 0) throw nb::python_error();
#endif
  const void* const data = PyUnicode_DATA(item);
  const auto size = static_cast<size_t>(PyUnicode_GET_LENGTH(item));
  if (PyUnicode_IS_ASCII(item))
    return ps::hash_to_key({static_cast<const char*>(data), size}, seed);
  switch (PyUnicode_KIND(item)) {
    case PyUnicode_1BYTE_KIND:
      return hash_code_points(std::span(static_cast<const Py_UCS1*>(data), size), seed, buffer);
    case PyUnicode_2BYTE_KIND:
      return hash_code_points(std::span(static_cast<const Py_UCS2*>(data), size), seed, buffer);
    default:
      return hash_code_points(std::span(static_cast<const Py_UCS4*>(data), size), seed, buffer);
  }
}

template <typename KeyOf>
size_t fill_keys(const KeysOut& keys, size_t texts, KeyOf key_of) {
  const size_t count = std::min(texts, keys.size());
  for (size_t i = 0; i < count; ++i) {
    const std::optional<ps::Key> key = key_of(i);
    if (!key) return i;
    keys.data()[i] = *key;
  }
  return count;
}

size_t hash_objects(const nb::list& texts, int64_t seed, const KeysOut& keys) {
  std::string buffer;
  return fill_keys(keys, texts.size(), [&](size_t i) {
    return hash_object(PyList_GET_ITEM(texts.ptr(), i), seed, buffer);
  });
}

size_t hash_padded_bytes(const PaddedTexts<uint8_t>& texts, int64_t seed, const KeysOut& keys) {
  const auto key_of = [&](size_t i) {
    const std::span text = without_padding(texts, i);
    return ps::hash_to_key({reinterpret_cast<const char*>(text.data()), text.size()}, seed);
  };
  return without_gil([&] { return fill_keys(keys, texts.shape(0), key_of); });
}

size_t hash_padded_unicode(const PaddedTexts<uint32_t>& texts, int64_t seed, const KeysOut& keys) {
  std::string buffer;
  const auto key_of = [&](size_t i) {
    return hash_code_points(without_padding(texts, i), seed, buffer);
  };
  return without_gil([&] { return fill_keys(keys, texts.shape(0), key_of); });
}

}  // namespace

void bind_ps_keys(nb::module_& module) {
  module.def("hash_objects", hash_objects);
  module.def("hash_padded_bytes", hash_padded_bytes);
  module.def("hash_padded_unicode", hash_padded_unicode);
}

}  // namespace plait::python
