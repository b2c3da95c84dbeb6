#pragma once

#include <string>
#include <vector>

#include "transport/tcp/ip.h"

namespace plait {

// The address of a process for TCP: who it is, and where it listens. A plain value.
// As text: "tcp:ID:PORT@IP,IP".
struct Endpoint {
  uint64_t id = 0;  // Tells the process from any other that answers at the same IP and port.
  uint16_t port = 0;
  std::vector<Ip> ips = {};  // In the order in which to try them. At most kMaxIps.

  // Throws Error if the text is malformed.
  static Endpoint parse(std::string_view text);
  std::string text() const;
};

}  // namespace plait
