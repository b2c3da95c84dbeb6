// Checks, writes and reads the booleans, numbers, texts and array headers that users send between
// ranks. No state.

#include "kernels/value_codec.h"

#include "base/text.h"

namespace plait {
namespace {

// The numbers are part of the wire format.
enum class ValueTag : uint8_t { boolean, integer, real, text, array };

}  // namespace

void require_sendable_text(std::string_view text) {
  if (text.size() <= kMaxSentTextBytes) return;
  throw ArgumentError(str_format("a text has {} bytes, but may have at most 1 GiB", text.size()));
}

void require_sendable_array(const Array& array) {
  if (static_cast<size_t>(array.type()) >= kDataTypeCount) {
    throw ArgumentError("the type of an array is not a DataType");
  }
  if (array.count() > kMaxSentArrayBytes / size_bytes(array.type())) {
    throw ArgumentError(str_format("an array of {} elements is too large to send", array.count()));
  }
  if (array.count() != 0 && array.data() == nullptr) throw ArgumentError("an array is null");
}

void put_array_header(Writer& writer, const Array& array) {
  writer.put(array.type()).put_list(array.shape());
}

Array get_array_header(Reader& reader) {
  const auto type = reader.get<DataType>();
  Reader::require(static_cast<size_t>(type) < kDataTypeCount);
  return {nullptr, type, reader.get_list<int64_t>()};
}

void put_value(Writer& writer, const Value& value) {
  if (const auto* flag = std::get_if<bool>(&value)) {
    writer.put(ValueTag::boolean).put(static_cast<uint8_t>(*flag));
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    writer.put(ValueTag::integer).put(*integer);
  } else if (const auto* real = std::get_if<double>(&value)) {
    writer.put(ValueTag::real).put(*real);
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    require_sendable_text(*text);
    writer.put(ValueTag::text).put_text(*text);
  } else {
    require_sendable_array(std::get<Array>(value));
    put_array_header(writer.put(ValueTag::array), std::get<Array>(value));
  }
}

Value get_value(Reader& reader) {
  switch (reader.get<ValueTag>()) {
    case ValueTag::boolean:
      return reader.get<uint8_t>() != 0;
    case ValueTag::integer:
      return reader.get<int64_t>();
    case ValueTag::real:
      return reader.get<double>();
    case ValueTag::text:
      return reader.get_text();
    case ValueTag::array:
      return get_array_header(reader);
  }
  throw Error("malformed message");
}

Array place_array(const Array& header, const Buffer& memory) {
  return Array(memory.as<std::byte>(), header.type(), header.shape()).set_owner(memory.owner());
}

}  // namespace plait
