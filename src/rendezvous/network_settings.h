#pragma once

#include <optional>
#include <string>

#include "rendezvous/launch.h"

namespace plait {

enum class TransportKind : uint8_t { tcp, ucx };

// The settings that say how ranks find and reach each other, as plain values that do not change
// once they are read. docs/settings.md describes them.
struct NetworkSettings {
  std::optional<TransportKind> transport;  // Between hosts. If unset, the best that is available.
  bool shared_memory = true;               // PLAIT_SHM
  std::string interface;                   // PLAIT_IFNAME
  Seconds host_timeout{30};                // PLAIT_HOST_TIMEOUT
  std::optional<HostPort> leader;          // PLAIT_LEADER
  std::string secret;                      // PLAIT_SECRET
  bool tls = false;                        // PLAIT_TLS
  std::string file;                        // PLAIT_FILE
};

}  // namespace plait
