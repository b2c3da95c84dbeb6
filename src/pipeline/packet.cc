// Encodes and decodes the packets between a pipeline's ranks. Small arrays are copied into the
// packet's description (its encoded head), and large ones are sent from where they are. No state.

#include "pipeline/packet.h"

#include <cstring>

#include "base/text.h"
#include "kernels/strided.h"
#include "kernels/value_codec.h"

namespace plait::pipeline {
namespace {

constexpr size_t kInlineBytes = 768;
constexpr size_t kMaxArrays = 4096;

// Copies the elements only if the array is strided.
Buffer contiguous_bytes(const Array& array, const BufferPool& buffers) {
  if (array.contiguous()) {
    return {array.owner(), {static_cast<std::byte*>(array.data()), array.size_bytes()}};
  }
  Buffer copy = buffers.take(array.size_bytes());
  pack(array, copy.bytes().data());
  return copy;
}

}  // namespace

std::optional<std::string> why_unsendable(const Message& message) {
  if (message.object) return "has an object, which cannot leave its rank";
  if (message.arrays.size() > kMaxArrays) {
    return str_format("has {} arrays, but may have at most {}", message.arrays.size(), kMaxArrays);
  }
  try {
    require_sendable_text(message.note);
    for (const Array& array : message.arrays) require_sendable_array(array);
  } catch (const ArgumentError&) {
    return "cannot be sent: " + describe_cause(std::current_exception());
  }
  return std::nullopt;
}

std::vector<Buffer> encode(const Packet& packet, Writer& description, const BufferPool& buffers) {
  description.put(packet.kind).put(packet.subject).put(packet.step).put(packet.number);
  description.put(packet.iteration).put_text(packet.message.note);
  description.put(static_cast<uint32_t>(packet.message.arrays.size()));
  std::vector<Buffer> following;
  for (const Array& array : packet.message.arrays) {
    put_array_header(description, array);
    Buffer bytes = contiguous_bytes(array, buffers);
    if (bytes.size_bytes() > kInlineBytes) {
      following.push_back(std::move(bytes));
    } else if (bytes.size_bytes() > 0) {
      description.put_text({bytes.as<const char>(), bytes.size_bytes()});
    }
  }
  return following;
}

std::vector<Buffer> decode(Bytes description, Packet& packet, const BufferPool& buffers) {
  Reader reader(description);
  packet.kind = reader.get<Packet::Kind>();
  Reader::require(static_cast<size_t>(packet.kind) < Packet::kKindCount);
  packet.subject = reader.get<uint32_t>();
  packet.step = reader.get<uint64_t>();
  packet.number = reader.get<int64_t>();
  packet.iteration = reader.get<int64_t>();
  packet.message = {.note = reader.get_text()};
  const auto count = reader.get<uint32_t>();
  Reader::require(count <= kMaxArrays);
  std::vector<Buffer> unfilled;
  for (uint32_t i = 0; i < count; ++i) {
    const Array header = get_array_header(reader);
    Buffer bytes = buffers.take(header.size_bytes());
    packet.message.arrays.push_back(place_array(header, bytes));
    if (bytes.size_bytes() > kInlineBytes) {
      unfilled.push_back(std::move(bytes));
    } else if (bytes.size_bytes() > 0) {
      const std::string content = reader.get_text();
      Reader::require(content.size() == bytes.size_bytes());
      std::memcpy(bytes.as<std::byte>(), content.data(), content.size());
    }
  }
  Reader::require(reader.rest().empty());
  return unfilled;
}

}  // namespace plait::pipeline
