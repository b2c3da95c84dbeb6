// Converts IP addresses to and from text and sockaddr, and looks up host names. No state.

#include "transport/tcp/ip.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cstring>
#include <memory>

#include "base/text.h"

namespace plait {

// Precedes an IPv4 address that is mapped into IPv6.
constexpr std::array<uint8_t, 12> kMappedPrefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

std::optional<Ip> Ip::parse(std::string_view text) {
  const std::string terminated(text);
  Ip ip;
  if (::inet_pton(AF_INET6, terminated.c_str(), ip.bytes_.data()) == 1) return ip;
  std::ranges::copy(kMappedPrefix, ip.bytes_.begin());
  if (::inet_pton(AF_INET, terminated.c_str(), &ip.bytes_[kMappedPrefix.size()]) == 1) return ip;
  return std::nullopt;
}

std::optional<Ip> Ip::of(const sockaddr& address) {
  Ip ip;
  if (address.sa_family == AF_INET6) {
    std::memcpy(ip.bytes_.data(), &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr, 16);
  } else if (address.sa_family == AF_INET) {
    std::memcpy(std::ranges::copy(kMappedPrefix, ip.bytes_.data()).out,
                &reinterpret_cast<const sockaddr_in&>(address).sin_addr, 4);
  } else {
    return std::nullopt;
  }
  return ip;
}

std::optional<Ip> Ip::end_of(decltype(&::getsockname) function, const Fd& socket) {
  sockaddr_storage storage{};
  socklen_t size_bytes = sizeof(storage);
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  return function(socket.get(), address, &size_bytes) == 0 ? of(*address) : std::nullopt;
}

bool Ip::is_v4() const {
  return std::equal(kMappedPrefix.begin(), kMappedPrefix.end(), &bytes_[0]);
}

std::string Ip::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(is_v4() ? AF_INET : AF_INET6, &bytes_[is_v4() ? kMappedPrefix.size() : 0],
              text.data(), text.size());
  return text.data();
}

std::string Ip::text(uint16_t port) const {
  return is_v4() ? str_format("{}:{}", text(), port) : str_format("[{}]:{}", text(), port);
}

int Ip::open_socket(int type) const {
  const int fd = ::socket(is_v4() ? AF_INET : AF_INET6, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd < 0) warn_if_out_of_descriptors();
  return fd;
}

// Calls bind() or connect() with this address.
int Ip::call(decltype(&::connect) function, const Fd& socket, uint16_t port) const {
  if (is_v4()) {
    sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr{}, .sin_zero{}};
    std::memcpy(&address.sin_addr, &bytes_[kMappedPrefix.size()], sizeof(address.sin_addr));
    return function(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address));
  }
  const sockaddr_in6 address{AF_INET6, htons(port), 0, std::bit_cast<in6_addr>(bytes_), 0};
  return function(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address));
}

std::vector<Ip> resolve(const std::string& host) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (::getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) {
    std::array<char, HOST_NAME_MAX + 1> own{};
    ::gethostname(own.data(), HOST_NAME_MAX);
    return host == own.data() ? std::vector{*Ip::parse("127.0.0.1")} : std::vector<Ip>();
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);
  std::vector<Ip> ips;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    const std::optional<Ip> ip = Ip::of(*entry->ai_addr);
    if (!ip || ip->is_link_local() || std::ranges::find(ips, *ip) != ips.end()) continue;
    if (ips.size() < kMaxIps) ips.push_back(*ip);
  }
  return ips;
}

// Connecting a UDP socket only picks the route, so any port will do.
std::optional<Ip> source_for(const Ip& destination) {
  const Fd socket(destination.open_socket(SOCK_DGRAM));
  if (!socket || destination.connect(socket, 9) != 0) return std::nullopt;
  return Ip::local_end(socket);
}

}  // namespace plait
