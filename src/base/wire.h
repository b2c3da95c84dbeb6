#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "plait/error.h"

// Serialises the messages between ranks. A message is a sequence of little-endian values, with
// nothing between them. Texts and lists start with a 32-bit count of their bytes or elements. A
// Writer or Reader belongs to one thread.

namespace plait {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::span<const std::byte>;

// A type that travels as its bytes in memory. A struct's own padding, if any, travels too.
template <typename T>
concept Plain = std::is_trivially_copyable_v<T>;

template <Plain T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

class Writer {
 public:
  template <Plain T>
  Writer& put(const T& value) {
    return append(bytes_of(value));
  }
  Writer& put_text(std::string_view text) {
    return put(static_cast<uint32_t>(text.size())).append(std::as_bytes(std::span(text)));
  }
  template <Plain T>
  Writer& put_list(const std::vector<T>& values) {
    return put(static_cast<uint32_t>(values.size())).append(std::as_bytes(std::span(values)));
  }

  // Valid until the next put, or until the Writer is moved or destroyed.
  Bytes bytes() const { return std::as_bytes(std::span(buffer_)); }

 private:
  Writer& append(Bytes bytes) {
    buffer_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return *this;
  }

  std::string buffer_;
};

// Reads values in the order that a Writer put them. If the message is too short for a value, it
// throws Error before it reads or allocates anything for that value.
class Reader {
 public:
  // Borrows `message`. The get methods return copies.
  explicit Reader(Bytes message) : rest_(message) {}

  template <Plain T>
  T get() {
    T value;
    std::memcpy(static_cast<void*>(&value), take(sizeof(T)).data(), sizeof(T));
    return value;
  }
  std::string get_text() {
    const Bytes bytes = take(get<uint32_t>());
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }
  template <Plain T>
  std::vector<T> get_list() {
    const Bytes bytes = take(size_t{get<uint32_t>()} * sizeof(T));
    std::vector<T> values(bytes.size() / sizeof(T));
    if (!bytes.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }

  // The unread part, as a view of the borrowed message.
  Bytes rest() const { return rest_; }

  // Throws Error("malformed message") unless `well_formed`. Code that decodes a message also calls
  // this to check the values that it has read.
  static void require(bool well_formed) {
    if (!well_formed) throw Error("malformed message");
  }

 private:
  Bytes take(size_t size_bytes) {
    require(size_bytes <= rest_.size());
    const Bytes taken = rest_.first(size_bytes);
    rest_ = rest_.subspan(size_bytes);
    return taken;
  }

  Bytes rest_;
};

}  // namespace plait
