// Parses the place at which a job takes newcomers, and names its Unix sockets. No state.

#include "rendezvous/join_address.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>

#include "base/hash.h"
#include "base/text.h"
#include "rendezvous/launch.h"

namespace plait {
namespace {

constexpr size_t kMaxJoinHosts = 1024;

bool consists_of_letters_or(std::string_view text, std::string_view others) {
  return std::ranges::all_of(text, [&](char each) {
    return std::isalnum(static_cast<unsigned char>(each)) != 0 ||
           others.find(each) != std::string_view::npos;
  });
}

}  // namespace

JoinAddress JoinAddress::parse(std::string_view setting, std::string_view text,
                               const NetworkSettings& settings) {
  const auto refusal = [&](std::string_view reason) {
    return ArgumentError(
        str_format("{} is {}, but {}", setting, quote(shorten(text, 200)), reason));
  };
  JoinAddress address{.text = std::string(text),
                      .key = JobKey(str_format("join/{}", settings.secret)),
                      .wants_tls = settings.tls};
  if (consists_of_letters_or(text, "._-")) return address;

  constexpr const char* kForms =
      "must be a name of letters, digits and ._-, or hosts and one port, such as node1,node2:29400";
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) throw refusal(kForms);
  std::string_view hosts = text.substr(0, colon);
  do {
    const auto parsed =
        HostPort::parse(str_format("{}{}", take_until(hosts, ','), text.substr(colon)));
    if (!parsed || !consists_of_letters_or(parsed->host, "._-:")) throw refusal(kForms);
    address.hosts.push_back(parsed->host);
    address.port = parsed->port;
  } while (!hosts.empty());
  if (address.hosts.size() > kMaxJoinHosts) {
    throw refusal(str_format("may list at most {} hosts", kMaxJoinHosts));
  }
  if (settings.secret.empty()) throw refusal("PLAIT_SECRET is not set, and a port needs one");
  return address;
}

std::string JoinAddress::socket_name(int slot) const {
  const uint64_t job = hash_mix(port != 0 ? port : hash_text(text), ::geteuid());
  return str_format("plait-join-{}-{}", to_hex(job), slot);
}

}  // namespace plait
