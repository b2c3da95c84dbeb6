#pragma once

#include <optional>
#include <string>

#include "kernels/isa.h"
#include "plait/types.h"
#include "runtime/launch.h"

namespace plait {

enum class TransportKind : uint8_t { tcp, ucx };

// The environment, read once for a context. docs/settings.md describes each variable.
struct Settings {
  Seconds timeout = std::chrono::minutes(30);
  Seconds warn_after{60};
  Isa isa = best_isa();
  std::string trace;  // The file; empty for no trace.
  int threads = 0;    // 0: this rank's share of the cores.

  std::optional<TransportKind> transport;  // Between hosts. Nothing: the best that there is.
  bool shared_memory = true;
  std::string interface;
  Seconds host_timeout{30};
  std::optional<HostPort> leader;
  std::string secret;
  std::string file;

  // Throws ArgumentError, naming the variable.
  static Settings from_environment();
};

}  // namespace plait
