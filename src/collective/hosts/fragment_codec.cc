// Shrinks, without loss, the fragments in which wide partial results of narrow values cross between
// hosts. Callers hold the event loop's lock.

#include "collective/hosts/fragment_codec.h"

#include "kernels/partials.h"
#include "kernels/trim.h"
#include "transport/transport.h"

namespace plait {
namespace {

using Encoding = FragmentFormat::Encoding;

// The average of one rank's values is those values. So its prepare() only widens them, and its
// finish() only narrows them again.
Partials conversion_of(DataType type, Isa isa) { return {type, ReduceOp::avg, /*ranks=*/1, isa}; }

std::span<std::byte> first_bytes(std::vector<std::byte>& buffer, size_t size_bytes) {
  if (buffer.size() < size_bytes) buffer.resize(size_bytes);
  return std::span(buffer).first(size_bytes);
}

}  // namespace

Bytes FragmentCodec::encode(FragmentFormat& format, Bytes fragment) {
  if (format.encoding == Encoding::plain) return fragment;
  const std::span<std::byte> buffer = first_bytes(encoded_, fragment.size());
  if (format.encoding == Encoding::values) {
    const Partials conversion = conversion_of(format.type, isa_);
    const size_t count = fragment.size() / conversion.partial_bytes();
    conversion.finish(fragment.data(), buffer.data(), count);
    return buffer.first(count * conversion.value_bytes());
  }
  if (const size_t size_bytes = trim_floats(fragment, buffer)) return buffer.first(size_bytes);
  format = {};
  return fragment;
}

Bytes FragmentCodec::decode(FragmentFormat format, Bytes message, size_t size_bytes) {
  if (format.encoding == Encoding::plain) return message;
  Reader::require(size_bytes <= kMaxMessageBytes);
  const std::span<std::byte> buffer = first_bytes(decoded_, size_bytes);
  if (format.encoding == Encoding::trimmed) {
    Reader::require(restore_floats(message, buffer));
    return buffer;
  }
  Reader::require(format.encoding == Encoding::values &&
                  find_reduce_kernel(format.type, ReduceOp::avg, isa_) != nullptr);
  const Partials conversion = conversion_of(format.type, isa_);
  const size_t count = message.size() / conversion.value_bytes();
  Reader::require(count * conversion.partial_bytes() == size_bytes);
  conversion.prepare(message.data(), buffer.data(), count);
  return buffer;
}

}  // namespace plait
