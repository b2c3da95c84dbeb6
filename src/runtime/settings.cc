// Reads and checks the PLAIT_* environment variables. No state: each call reads them afresh.

#include "runtime/settings.h"

#include "base/environment.h"

namespace plait {
namespace {

using environment::integer;
using environment::parse;
using environment::refuse;
using environment::variable;

constexpr int kMaxThreads = 4096;
// A recorded handshake lets guesses of the secret be tested.
constexpr size_t kMinTlsSecretBytes = 16;

Seconds seconds(const char* name, Seconds otherwise) {
  if (variable(name).empty()) return otherwise;
  const std::optional<double> number = parse<double>(variable(name));
  if (!number || !(*number > 0)) refuse(name, "a positive number of seconds, or inf");
  return Seconds(*number);
}

Isa isa(const char* name) {
  if (variable(name).empty()) return best_isa();
  const std::optional<Isa> chosen = parse_isa(variable(name));
  if (!chosen) refuse(name, "baseline, avx2 or avx512");
  if (!supported(*chosen)) {
    refuse(name, str_format("at most {} on this processor", plait::name(best_isa())));
  }
  return *chosen;
}

std::optional<TransportKind> transport(const char* name) {
  if (variable(name).empty() || variable(name) == "auto") return std::nullopt;
  if (variable(name) == "tcp") return TransportKind::tcp;
  if (variable(name) != "ucx") refuse(name, "auto, tcp or ucx");
  return TransportKind::ucx;
}

Seconds host_timeout(const char* name, Seconds otherwise) {
  const Seconds timeout = seconds(name, otherwise);
  // The kernel counts keepalive in whole seconds.
  if (timeout < Seconds(3)) refuse(name, "at least 3 seconds, or inf");
  return timeout;
}

std::optional<HostPort> host_and_port(const char* name) {
  if (variable(name).empty()) return std::nullopt;
  std::optional<HostPort> parsed = HostPort::parse(variable(name));
  if (!parsed) refuse(name, "a host and a port, such as node1:29400 or [fd00::1]:29400");
  return parsed;
}

}  // namespace

void Settings::check_tls() const {
  if (!tls) return;
  if (secret.size() < kMinTlsSecretBytes) {
    throw ArgumentError(str_format(
        "PLAIT_TLS is 1, but PLAIT_SECRET {}; give all ranks one from `openssl rand -hex 32`",
        secret.empty() ? "is not set"
                       : str_format("has fewer than {} characters", kMinTlsSecretBytes)));
  }
  if (transport == TransportKind::ucx) {
    refuse("PLAIT_TRANSPORT", "auto or tcp with PLAIT_TLS=1, since UCX does not encrypt");
  }
}

Settings Settings::from_environment() {
  Settings settings;
  settings.timeout = seconds("PLAIT_TIMEOUT", settings.timeout);
  settings.warn_after = seconds("PLAIT_WARN_AFTER", settings.warn_after);
  settings.isa = plait::isa("PLAIT_ISA");
  settings.trace = variable("PLAIT_TRACE");
  settings.check_call_sites = integer("PLAIT_CHECK_CALL_SITES", 0, 1) == 1;
  settings.threads = integer("PLAIT_THREADS", 1, kMaxThreads).value_or(0);
  settings.transport = plait::transport("PLAIT_TRANSPORT");
  settings.shared_memory = integer("PLAIT_SHM", 0, 1) != 0;
  settings.interface = variable("PLAIT_IFNAME");
  settings.host_timeout = plait::host_timeout("PLAIT_HOST_TIMEOUT", settings.host_timeout);
  settings.leader = host_and_port("PLAIT_LEADER");
  settings.secret = variable("PLAIT_SECRET");
  settings.tls = integer("PLAIT_TLS", 0, 1) == 1;
  settings.file = variable("PLAIT_FILE");
  settings.join = variable("PLAIT_JOIN");
  settings.join_only = integer("PLAIT_JOIN_ONLY", 0, 1) == 1;
  return settings;
}

}  // namespace plait
