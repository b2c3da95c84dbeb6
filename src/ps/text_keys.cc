// Turns texts into keys with XXH64, so that programs in other languages can compute the same keys.
// Users' checkpoints hold its results, so it must never change. No state.

#include <algorithm>
#include <array>
#include <bit>

#include "plait/ps.h"

namespace plait::ps {
namespace {

constexpr uint64_t kPrime1 = 0x9e3779b185ebca87;
constexpr uint64_t kPrime2 = 0xc2b2ae3d27d4eb4f;
constexpr uint64_t kPrime3 = 0x165667b19e3779f9;
constexpr uint64_t kPrime4 = 0x85ebca77c2b2ae63;
constexpr uint64_t kPrime5 = 0x27d4eb2f165667c5;
constexpr size_t kStripeBytes = 32;

// Removes a little-endian number from the front of `text`.
template <typename Word>
uint64_t take_word(std::string_view& text) {
  static_assert(std::endian::native == std::endian::little);
  Word word = 0;
  std::copy_n(text.begin(), sizeof(word), reinterpret_cast<char*>(&word));
  text.remove_prefix(sizeof(word));
  return word;
}

uint64_t absorb(uint64_t lane, uint64_t word) {
  return std::rotl(lane + word * kPrime2, 31) * kPrime1;
}

// Removes all whole stripes from `text`, and returns their hash.
uint64_t take_stripes(std::string_view& text, uint64_t seed) {
  std::array<uint64_t, 4> lanes = {seed + kPrime1 + kPrime2, seed + kPrime2, seed, seed - kPrime1};
  while (text.size() >= kStripeBytes) {
    for (uint64_t& lane : lanes) lane = absorb(lane, take_word<uint64_t>(text));
  }
  uint64_t hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
                  std::rotl(lanes[3], 18);
  for (const uint64_t lane : lanes) hash = (hash ^ absorb(0, lane)) * kPrime1 + kPrime4;
  return hash;
}

}  // namespace

Key hash_to_key(std::string_view text, int64_t seed) {
  const auto start = static_cast<uint64_t>(seed);
  uint64_t hash = text.size();
  hash += text.size() >= kStripeBytes ? take_stripes(text, start) : start + kPrime5;
  while (text.size() >= 8) {
    hash = std::rotl(hash ^ absorb(0, take_word<uint64_t>(text)), 27) * kPrime1 + kPrime4;
  }
  if (text.size() >= 4) {
    hash = std::rotl(hash ^ (take_word<uint32_t>(text) * kPrime1), 23) * kPrime2 + kPrime3;
  }
  while (!text.empty()) hash = std::rotl(hash ^ (take_word<uint8_t>(text) * kPrime5), 11) * kPrime1;
  hash = (hash ^ (hash >> 33)) * kPrime2;
  hash = (hash ^ (hash >> 29)) * kPrime3;
  return static_cast<Key>(hash ^ (hash >> 32));
}

}  // namespace plait::ps
