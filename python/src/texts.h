#pragma once

// Converts between Python strings and UTF-8. No state; the functions need the GIL unless they say
// otherwise.

#include <cstdint>
#include <string>
#include <string_view>

#include "gil.h"

namespace plait::python {

constexpr bool is_surrogate(uint32_t point) { return point >= 0xd800 && point < 0xe000; }

// Writes a code point as 1 to 4 bytes of UTF-8, and returns their end. Needs no GIL.
inline char* write_utf8(uint32_t point, char* out) {
  if (point < 0x80) {
    *out++ = static_cast<char>(point);
    return out;
  }
  int following = 1 + int{point >= 0x800} + int{point >= 0x10000};
  *out++ = static_cast<char>((0xff80U >> following) | (point >> (6 * following)));
  while (following-- > 0) *out++ = static_cast<char>(0x80 | ((point >> (6 * following)) & 0x3f));
  return out;
}

// Appends a `str` as UTF-8. A surrogate, which stands for a byte of a file name that is not UTF-8,
// becomes an escape such as "\udce9". Needs no GIL.
void append_utf8(std::string& text, PyObject* string);

// The same escapes in a new string. Throws ArgumentError unless `value` is a `str`.
std::string text_of(std::string_view name, nb::handle value);

// Bytes that are not UTF-8 become U+FFFD.
nb::object to_str(std::string_view text);

}  // namespace plait::python
