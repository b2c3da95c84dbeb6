// Opens a process's listening TCP socket, and chooses which of this host's addresses to publish for
// it. No state.

#include "transport/tcp/listener.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <memory>

#include "base/text.h"
#include "plait/error.h"

namespace plait {
namespace {

struct Interface {
  std::string name;
  Ip ip;
};

// The addresses of this host's interfaces that are up, except link-local ones. IPv4 comes first.
std::vector<Interface> interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw_system_error("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    const std::optional<Ip> ip = Ip::of(*entry->ifa_addr);
    if (ip && !ip->is_link_local()) found.push_back({entry->ifa_name, *ip});
  }
  std::ranges::stable_sort(found, {}, [](const Interface& each) { return !each.ip.is_v4(); });
  return found;
}

// The interface of the default route; empty if there is none.
std::string default_interface() {
  std::ifstream routes("/proc/net/route");
  std::string name;
  std::string destination;
  while (routes >> name >> destination) {
    if (destination == "00000000") return name;
    routes.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return {};
}

// An address of the first named interface that has one; a preferred address if possible.
Ip address_of_interface(const ListenOptions& options, const std::vector<Interface>& all) {
  for (std::string_view names = options.interface; !names.empty();) {
    const std::string_view name = take_until(names, ',');
    for (const Ip& ip : options.preferred) {
      const auto holder = std::ranges::find(all, ip, &Interface::ip);
      if (holder != all.end() && holder->name == name) return ip;
    }
    const auto found = std::ranges::find(all, name, &Interface::name);
    if (found != all.end()) return found->ip;
  }
  std::string present;
  for (const auto& [name, ip] : all) {
    present += str_format("{}{} ({})", present.empty() ? "" : ", ", name, ip.text());
  }
  throw ArgumentError(str_format(
      "PLAIT_IFNAME is {}, but no such interface is up with an address; this host has {}",
      quote(options.interface), present.empty() ? "none" : present));
}

// In the order in which peers should try them: the preferred ones, then the default route's, then
// the rest. Loopback would lead a peer to its own host, so it is used only if there is no other.
std::vector<Ip> addresses_to_publish(const std::vector<Ip>& preferred, std::vector<Interface> all) {
  const std::string usual = default_interface();
  std::ranges::stable_sort(all, {}, [&](const Interface& each) {
    return std::pair(std::ranges::find(preferred, each.ip) - preferred.begin(), each.name != usual);
  });
  std::vector<Ip> ips;
  for (const auto& [name, ip] : all) {
    if (!ip.is_loopback() && ips.size() < kMaxIps) ips.push_back(ip);
  }
  if (ips.empty() && !all.empty()) ips.push_back(all.front().ip);
  return ips;
}

}  // namespace

TcpListener TcpListener::open(const ListenOptions& options) {
  TcpListener listener{.deferred = options.deferred};
  Ip bound;  // All addresses of both families.
  if (options.interface.empty()) {
    listener.endpoint.ips = addresses_to_publish(options.preferred, interfaces());
  } else {
    bound = address_of_interface(options, interfaces());
    listener.endpoint.ips = {bound};
  }
  listener.socket = Fd(bound.open_socket(SOCK_STREAM));
  if (!listener.socket) {
    if (options.interface.empty()) bound = *Ip::parse("0.0.0.0");  // The kernel has no IPv6.
    listener.socket = Fd::checked(bound.open_socket(SOCK_STREAM), "cannot open a TCP socket");
  }
  if (!bound.is_v4()) set_option(listener.socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (options.port != 0) set_option(listener.socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (options.shared) set_option(listener.socket, SOL_SOCKET, SO_REUSEPORT, 1);
  sockaddr_in6 address{};  // Both families have the port at the same offset.
  socklen_t size_bytes = sizeof(address);
  const int fd = listener.socket.get();
  if (bound.bind(listener.socket, options.port) != 0 ||
      ::getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size_bytes) != 0 ||
      (!options.deferred && ::listen(fd, SOMAXCONN) != 0)) {
    throw_system_error("cannot listen on " + bound.text(options.port));
  }
  listener.endpoint.port = ntohs(address.sin6_port);
  return listener;
}

}  // namespace plait
