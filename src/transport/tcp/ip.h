#pragma once

#include <sys/socket.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"

namespace plait {

// An IPv4 or IPv6 address, and the socket calls that take one. An immutable value. The default is
// "::", which stands for all addresses of this host.
class Ip {
 public:
  static std::optional<Ip> parse(std::string_view text);
  // Nothing for an address of another family.
  static std::optional<Ip> of(const sockaddr& address);
  // The two ends of a connection. A socket that is not connected has no remote end.
  static std::optional<Ip> local_end(const Fd& socket) { return end_of(::getsockname, socket); }
  static std::optional<Ip> remote_end(const Fd& socket) { return end_of(::getpeername, socket); }

  bool is_v4() const;
  bool is_loopback() const { return is_v4() ? bytes_[12] == 127 : *this == parse("::1"); }
  // An IPv6 link-local address needs the name of an interface, so another host cannot use it.
  bool is_link_local() const { return bytes_[0] == 0xfe && (bytes_[1] & 0xc0) == 0x80; }
  std::string text() const;
  // "10.0.0.1:80" or "[fd00::1]:80".
  std::string text(uint16_t port) const;

  // These three return -1 and set errno if they fail. open_socket() returns a non-blocking
  // descriptor, which the caller owns.
  int open_socket(int type) const;
  int bind(const Fd& socket, uint16_t port) const { return call(::bind, socket, port); }
  int connect(const Fd& socket, uint16_t port) const { return call(::connect, socket, port); }

  bool operator==(const Ip&) const = default;

 private:
  static std::optional<Ip> end_of(decltype(&::getsockname) function, const Fd& socket);
  int call(decltype(&::connect) function, const Fd& socket, uint16_t port) const;

  std::array<uint8_t, 16> bytes_{};  // IPv4 is mapped into IPv6.
};

// How many addresses of one host are published and tried.
inline constexpr size_t kMaxIps = 8;

// Asks the system's resolver, which may block. Empty if the name is unknown, except that this
// host's own name then gives loopback.
std::vector<Ip> resolve(const std::string& host);

// The address from which this host would send to `destination`, if it has a route. Sends nothing.
std::optional<Ip> source_for(const Ip& destination);

}  // namespace plait
