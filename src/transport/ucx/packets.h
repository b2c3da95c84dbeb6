#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.h"
#include "transport/key.h"

// What travels in UCX's active messages. Nothing here needs UCX.

namespace plait::ucx {

inline constexpr size_t kMaxAddressBytes = 16 << 10;

// Starts every packet.
struct Head {
  enum class Kind : uint32_t { hello, refusal, message, end, reset };

  // A random number that each side picks for the other and tells it in its hello. Later packets
  // carry their receiver's, which is how it knows the sender. A refusal echoes the hello's.
  uint64_t pass;
  uint32_t number;  // Of messages and the end, from 0. It may wrap around.
  Kind kind;

  // Nothing if the packet is too short or too long for its kind.
  static std::optional<Head> read(Bytes packet);
};

// What follows the head of a hello: a signature of the pass and both addresses, and the sender's.
std::vector<std::byte> write_hello(const Key& key, uint64_t pass, Bytes from, Bytes to);
// The sender's address, if the signature is right.
std::optional<Bytes> read_hello(const Key& key, uint64_t pass, Bytes body, Bytes to);

// "ucx:" and a worker's address in hexadecimal digits.
std::string address_text(Bytes address);
// Throws Error.
std::vector<std::byte> parse_address(std::string_view text);

}  // namespace plait::ucx
