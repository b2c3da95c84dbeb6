// Converts between Python strings and UTF-8. No state.

#include "texts.h"

#include <array>
#include <cstdio>

#include "plait/error.h"

namespace plait::python {

void append_utf8(std::string& text, PyObject* string) {
  const Py_ssize_t length = PyUnicode_GET_LENGTH(string);
  if (PyUnicode_IS_ASCII(string) != 0) {
    text.append(static_cast<const char*>(PyUnicode_DATA(string)), length);
    return;
  }
  for (Py_ssize_t index = 0; index < length; ++index) {
    const Py_UCS4 point = PyUnicode_READ_CHAR(string, index);
    if (is_surrogate(point)) {
      std::array<char, 8> escape{};
      text.append(escape.data(), std::snprintf(escape.data(), escape.size(), "\\u%04x", point));
    } else {
      std::array<char, 4> bytes{};
      text.append(bytes.data(), write_utf8(point, bytes.data()));
    }
  }
}

std::string text_of(std::string_view name, nb::handle value) {
  if (!nb::isinstance<nb::str>(value)) {
    throw ArgumentError(std::string(name) + " must be a string, not " +
                        Py_TYPE(value.ptr())->tp_name);
  }
  PyObject* const encoded = PyUnicode_AsEncodedString(value.ptr(), "utf-8", "backslashreplace");
  if (encoded == nullptr) throw nb::python_error();
  const auto bytes = nb::steal<nb::bytes>(encoded);
  return {bytes.c_str(), bytes.size()};
}

nb::object to_str(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size follows.
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

}  // namespace plait::python
