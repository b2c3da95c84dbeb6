#pragma once

#include <cstdint>
#include <vector>

#include "base/wire.h"
#include "kernels/isa.h"
#include "plait/types.h"

namespace plait {

// How one fragment of a stream is written. The sender chooses, and the fragment says which. No
// encoding loses anything.
struct FragmentFormat {
  enum class Encoding : uint8_t {
    plain,
    values,   // Partial results that hold one rank's values each, narrowed to `type` again.
    trimmed,  // float32 partial results of narrower values; see kernels/trim.h.
  };

  Encoding encoding = Encoding::plain;
  DataType type = DataType::uint8;
};

// Encodes and decodes fragments, each way in a buffer that is valid until the next call that way.
// Callers hold the event loop's lock, which guards it.
class FragmentCodec {
 public:
  explicit FragmentCodec(Isa isa) : isa_(isa) {}

  // Changes `format` to plain if the encoding would save nothing.
  Bytes encode(FragmentFormat& format, Bytes fragment);
  // Throws Error unless `message` is a valid encoding of `size_bytes`.
  Bytes decode(FragmentFormat format, Bytes message, size_t size_bytes);

 private:
  const Isa isa_;
  std::vector<std::byte> encoded_;
  std::vector<std::byte> decoded_;
};

}  // namespace plait
