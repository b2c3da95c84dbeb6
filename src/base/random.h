#pragma once

#include <span>
#include <string>

#include "base/wire.h"

// Unpredictable values, for ids and nonces. No state, and safe on any thread.

namespace plait {

// From the system's generator. Throws Error for more than 256 bytes.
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
