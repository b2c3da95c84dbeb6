#pragma once

#include <cstddef>
#include <span>

// A lossless packing of float32 partial sums of narrow values. Such a sum seldom has more than 16
// significant bits, so its lowest byte is nearly always zero. Trimming keeps three bytes of each
// element, and lists the exceptions. docs/formats.md has the layout. No state.

namespace plait {

// Returns how many bytes it has written to `trimmed`, or 0 if they would not fit there.
size_t trim_floats(std::span<const std::byte> floats, std::span<std::byte> trimmed);

// Returns false unless `trimmed` holds exactly `floats.size()` bytes' worth.
[[nodiscard]] bool restore_floats(std::span<const std::byte> trimmed, std::span<std::byte> floats);

}  // namespace plait
