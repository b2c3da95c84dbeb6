// Reads and writes the text form of an Endpoint, "tcp:ID:PORT@IP,IP". No state.

#include "transport/tcp/endpoint.h"

#include <charconv>

#include "base/hash.h"
#include "base/text.h"
#include "plait/error.h"

namespace plait {
namespace {

template <typename Number>
bool parse_number(std::string_view text, Number& number, int base) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

Endpoint Endpoint::parse(std::string_view text) {
  std::string_view rest = text;
  Endpoint endpoint;
  bool valid = take_until(rest, ':') == "tcp" &&
               parse_number(take_until(rest, ':'), endpoint.id, 16) &&
               parse_number(take_until(rest, '@'), endpoint.port, 10);
  while (valid && !rest.empty()) {
    const std::optional<Ip> ip = Ip::parse(take_until(rest, ','));
    valid = ip && endpoint.ips.size() < kMaxIps;
    if (valid) endpoint.ips.push_back(*ip);
  }
  if (!valid) throw Error("malformed address " + quote(shorten(text, 100)));
  return endpoint;
}

std::string Endpoint::text() const {
  std::string text = str_format("tcp:{}:{}@", to_hex(id), port);
  for (const Ip& ip : ips) text += str_format("{}{}", text.ends_with('@') ? "" : ",", ip.text());
  return text;
}

}  // namespace plait
