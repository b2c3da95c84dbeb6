#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/text.h"

namespace plait {

// Hashes that are equal on every rank and platform. Not cryptographic. No state.

constexpr uint64_t hash_mix(uint64_t seed, uint64_t value) {
  uint64_t bits = (seed + 0x9e3779b97f4a7c15) * 0xd1342543de82ef95 + value;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

constexpr uint64_t hash_text(std::string_view text) {
  uint64_t hash = text.size();
  for (size_t start = 0; start < text.size(); start += 8) {
    uint64_t word = 0;
    for (const char character : text.substr(start, 8)) {
      word = word << 8 | static_cast<unsigned char>(character);
    }
    hash = hash_mix(hash, word);
  }
  return hash;
}

// 16 hexadecimal digits.
inline std::string to_hex(uint64_t value) { return str_format("{:016x}", value); }

}  // namespace plait
