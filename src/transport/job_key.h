#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/wire.h"

namespace plait {

using Digest = std::array<uint8_t, 32>;

Digest sha256(Bytes message);

// What the processes of a job prove to one another. It never leaves a process.
class Key {
 public:
  Key() = default;
  explicit Key(std::string_view secret);

  // HMAC-SHA-256.
  Digest sign(Bytes message) const;
  // Takes the same time wherever the signature is wrong.
  bool verify(Bytes message, const Digest& signature) const;
  // 32 hexadecimal digits that tell nothing of the key, or of those for another purpose.
  std::string derive(std::string_view purpose) const;

 private:
  std::array<uint8_t, 64> block_{};
};

// From the system's generator. At most 256 bytes.
void fill_randomly(std::span<std::byte> bytes);

template <Plain T>
T random_value() {
  T value{};
  fill_randomly(std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

// 32 hexadecimal digits.
std::string random_hex();

}  // namespace plait
