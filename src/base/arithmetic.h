#pragma once

#include <cstddef>
#include <cstdint>

// Cache-line sizes, and rounding of sizes and addresses. No state.

namespace plait {

inline constexpr size_t kCacheLineBytes = 64;
// Keep data that different cores write this far apart, since processors fetch cache lines in pairs.
inline constexpr size_t kFalseSharingBytes = 2 * kCacheLineBytes;

constexpr size_t divide_up(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }
constexpr size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }
constexpr size_t round_down(size_t value, size_t unit) { return value / unit * unit; }

// For comparing pointers into different objects.
inline uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace plait
