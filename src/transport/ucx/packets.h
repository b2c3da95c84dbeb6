#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.h"
#include "transport/job_key.h"

// The formats of the UCX transport's packets and addresses. A connection opens with a signed hello
// packet from each side. These are pure functions, and need no UCX.

namespace plait::ucx {

inline constexpr size_t kMaxAddressBytes = 16 << 10;

// Starts every packet.
struct PacketHeader {
  enum class Kind : uint32_t { hello, refusal, message, end, reset };

  // Each side picks a random cookie for the other and sends it in its hello. Later packets carry
  // the cookie that their receiver picked, which identifies the sender. A refusal answers a hello
  // whose signature is wrong, and echoes that hello's cookie.
  uint64_t cookie;
  uint32_t number;  // Counts messages and the final end or reset, from 0. It may wrap around.
  Kind kind;

  // Nothing if the kind is unknown, or the packet is too short or too long for it.
  static std::optional<PacketHeader> read(Bytes packet);
};

// What follows a hello's header: a signature of the cookie and of both addresses, and then the
// sender's address.
std::vector<std::byte> write_hello(const JobKey& key, uint64_t cookie, Bytes from, Bytes to);
// The sender's address, as a part of `body`, if the signature is right. `body` is what
// write_hello() made, and `to` is this process's address.
std::optional<Bytes> read_hello(const JobKey& key, uint64_t cookie, Bytes body, Bytes to);

// "ucx:" and a worker's address in hexadecimal digits.
std::string address_text(Bytes address);
// The inverse of address_text(). Throws Error if the text is malformed.
std::vector<std::byte> parse_address(std::string_view text);

}  // namespace plait::ucx
