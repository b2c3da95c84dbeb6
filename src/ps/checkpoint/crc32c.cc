// Computes CRC-32C, with the processor's instruction where there is one. No state.

#include "ps/checkpoint/crc32c.h"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#endif

namespace plait::ps {
namespace {

// Table i gives the remainder of a byte that is followed by i zero bytes.
constexpr auto kCrcTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78U;
      table[byte] = crc;
    }
  }
  return tables;
}();

uint64_t word_at(Bytes bytes, size_t offset) {
  uint64_t word = 0;
  std::memcpy(&word, bytes.data() + offset, sizeof(word));
  return word;
}

// The "slicing-by-8" algorithm, for a whole number of 8-byte words.
uint32_t add_words(uint32_t crc, Bytes words) {
  for (size_t offset = 0; offset < words.size(); offset += 8) {
    const uint64_t word = word_at(words, offset) ^ crc;
    crc = 0;
    for (size_t i = 0; i < 8; ++i) crc ^= kCrcTables[7 - i][word >> 8 * i & 255];
  }
  return crc;
}

#if defined(__x86_64__)
[[gnu::target("sse4.2")]] uint32_t add_words_in_hardware(uint32_t crc, Bytes words) {
  uint64_t wide = crc;
  for (size_t offset = 0; offset < words.size(); offset += 8) {
    wide = _mm_crc32_u64(wide, word_at(words, offset));
  }
  return wide;
}
#endif

}  // namespace

uint32_t crc32c(uint32_t crc, Bytes bytes) {
  auto add = add_words;
#if defined(__x86_64__)
  // Short inputs use the portable code on every processor, so that tests cover both versions.
  if (bytes.size() > 1024 && __builtin_cpu_supports("sse4.2")) add = add_words_in_hardware;
#endif
  crc = add(~crc, bytes.first(bytes.size() / 8 * 8));
  for (const std::byte byte : bytes.last(bytes.size() % 8)) {
    crc = crc >> 8 ^ kCrcTables[0][(crc ^ static_cast<uint32_t>(byte)) & 255];
  }
  return ~crc;
}

}  // namespace plait::ps
