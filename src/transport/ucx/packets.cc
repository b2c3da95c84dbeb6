#include "transport/ucx/packets.h"

#include <algorithm>

#include "base/text.h"
#include "transport/transport.h"

namespace plait::ucx {
namespace {

constexpr std::string_view kPrefix = "ucx:";
constexpr std::string_view kDigits = "0123456789abcdef";

Writer statement(uint64_t pass, Bytes from, Bytes to) {
  Writer writer;
  writer.put_text("plait ucx hello").put(pass).put(sha256(from)).put(sha256(to));
  return writer;
}

}  // namespace

std::optional<Head> Head::read(Bytes packet) {
  if (packet.size() < sizeof(Head)) return std::nullopt;
  const auto head = Reader(packet).get<Head>();
  size_t limit = 0;
  if (head.kind == Kind::hello) limit = sizeof(Digest) + kMaxAddressBytes;
  if (head.kind == Kind::message) limit = kMaxMessageBytes;
  if (head.kind > Kind::reset || packet.size() - sizeof(Head) > limit) return std::nullopt;
  return head;
}

std::vector<std::byte> write_hello(const Key& key, uint64_t pass, Bytes from, Bytes to) {
  const Digest signature = key.sign(statement(pass, from, to).bytes());
  std::vector<std::byte> body(sizeof(signature) + from.size());
  std::ranges::copy(from, std::ranges::copy(bytes_of(signature), body.begin()).out);
  return body;
}

std::optional<Bytes> read_hello(const Key& key, uint64_t pass, Bytes body, Bytes to) {
  if (body.size() <= sizeof(Digest)) return std::nullopt;
  const Bytes from = body.subspan(sizeof(Digest));
  if (!key.verify(statement(pass, from, to).bytes(), Reader(body).get<Digest>())) {
    return std::nullopt;
  }
  return from;
}

std::string address_text(Bytes address) {
  std::string text(kPrefix);
  for (const std::byte byte : address) {
    text += kDigits[std::to_integer<size_t>(byte) / 16];
    text += kDigits[std::to_integer<size_t>(byte) % 16];
  }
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
