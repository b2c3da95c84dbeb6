// Encodes and checks the UCX transport's packet headers, its signed hellos, and its addresses as
// text. Any input may come from an outsider. No state.

#include "transport/ucx/packets.h"

#include <algorithm>

#include "base/text.h"
#include "transport/transport.h"

namespace plait::ucx {
namespace {

constexpr std::string_view kPrefix = "ucx:";
constexpr std::string_view kDigits = "0123456789abcdef";

// Covers the receiver's address too, so that a hello cannot be replayed to another process.
Writer signed_bytes(uint64_t cookie, Bytes from, Bytes to) {
  return Writer().put_text("plait ucx hello").put(cookie).put(sha256(from)).put(sha256(to));
}

}  // namespace

std::optional<PacketHeader> PacketHeader::read(Bytes packet) {
  if (packet.size() < sizeof(PacketHeader)) return std::nullopt;
  const auto header = Reader(packet).get<PacketHeader>();
  size_t limit = 0;
  if (header.kind == Kind::hello) limit = sizeof(Digest) + kMaxAddressBytes;
  if (header.kind == Kind::message) limit = kMaxMessageBytes;
  if (header.kind > Kind::reset || packet.size() - sizeof(PacketHeader) > limit)
    return std::nullopt;
  return header;
}

std::vector<std::byte> write_hello(const JobKey& key, uint64_t cookie, Bytes from, Bytes to) {
  const Digest signature = key.sign(signed_bytes(cookie, from, to).bytes());
  return concatenate(std::array{bytes_of(signature), from});
}

std::optional<Bytes> read_hello(const JobKey& key, uint64_t cookie, Bytes body, Bytes to) {
  if (body.size() <= sizeof(Digest)) return std::nullopt;
  const Bytes from = body.subspan(sizeof(Digest));
  if (!key.verify(signed_bytes(cookie, from, to).bytes(), Reader(body).get<Digest>())) {
    return std::nullopt;
  }
  return from;
}

std::string address_text(Bytes address) {
  std::string text(kPrefix);
  for (const std::byte byte : address) text += str_format("{:02x}", std::to_integer<int>(byte));
  return text;
}

std::vector<std::byte> parse_address(std::string_view text) {
  const std::string_view digits = text.substr(std::min(text.size(), kPrefix.size()));
  if (!text.starts_with(kPrefix) || digits.empty() || digits.size() % 2 != 0 ||
      digits.size() > 2 * kMaxAddressBytes ||
      digits.find_first_not_of(kDigits) != std::string_view::npos) {
    throw Error(quote(shorten(text, 100)) + " is not a UCX address");
  }
  std::vector<std::byte> address(digits.size() / 2);
  for (size_t i = 0; i < address.size(); ++i) {
    address[i] =
        static_cast<std::byte>(16 * kDigits.find(digits[2 * i]) + kDigits.find(digits[2 * i + 1]));
  }
  return address;
}

}  // namespace plait::ucx
