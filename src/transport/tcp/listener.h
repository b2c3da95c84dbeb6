#pragma once

#include <string>
#include <vector>

#include "base/random.h"
#include "transport/tcp/endpoint.h"

namespace plait {

struct ListenOptions {
  // PLAIT_IFNAME: a comma-separated list, of which the first that is up with an address is used.
  // Empty means all.
  std::string interface = {};
  // Addresses of this host that peers are likely to reach, the likeliest first.
  std::vector<Ip> preferred = {};
  uint16_t port = 0;  // 0: any free one.
  // Only reserves the port. Connections are refused until TcpTransport::listen().
  bool deferred = false;
  // Other processes of this user may listen on the port too. Each connection goes to one of them.
  bool shared = false;
};

// A bound TCP socket, and the Endpoint under which peers reach it. A plain value that is moved into
// a Connector. A TcpListener without a socket serves a Connector that only dials.
struct TcpListener {
  // Throws ArgumentError if none of the named interfaces has an address.
  static TcpListener open(const ListenOptions& options);

  Fd socket = {};
  Endpoint endpoint = {.id = random_value<uint64_t>()};
  bool deferred = false;
};

}  // namespace plait
