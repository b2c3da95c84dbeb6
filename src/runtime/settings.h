#pragma once

#include <optional>
#include <string>

#include "kernels/isa.h"
#include "plait/types.h"
#include "rendezvous/network_settings.h"

namespace plait {

// The PLAIT_* environment variables, as they were when from_environment() read them. A plain value
// with no lock. docs/settings.md describes each variable.
struct Settings : NetworkSettings {
  Seconds timeout = std::chrono::minutes(30);
  Seconds warn_after{60};
  Isa isa = best_isa();
  std::string trace;  // The file; empty for no trace.
  int threads = 0;    // 0: this rank's share of the cores.
  bool check_call_sites = false;
  std::string join;  // Empty if the job takes no newcomers.
  bool join_only = false;

  // Throws ArgumentError, naming the variable.
  static Settings from_environment();
  // Throws ArgumentError if PLAIT_TLS is set and cannot keep its promise. Call it before making a
  // context. Other readers need not, so a program may remove the secret from its environment.
  void check_tls() const;
};

}  // namespace plait
