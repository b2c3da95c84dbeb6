#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/wire.h"

namespace plait {

using Digest = std::array<uint8_t, 32>;

// This and JobKey's methods throw Error if OpenSSL fails, as it does when it has no memory.
Digest sha256(Bytes message);

// The secret that a job's processes share. They authenticate one another by signing with it, and
// never send it. Immutable, so any thread may use it.
class JobKey {
 public:
  explicit JobKey(std::string_view secret = {}) : secret_(secret) {}

  // HMAC-SHA-256.
  Digest sign(Bytes message) const;
  // Compares in constant time.
  bool verify(Bytes message, const Digest& signature) const;
  // A name or token for `purpose`: 32 hexadecimal digits that are equal on all holders of the key.
  // They reveal neither the key nor the result for any other purpose.
  std::string derive(std::string_view purpose) const;

 private:
  std::string secret_;
};

}  // namespace plait
