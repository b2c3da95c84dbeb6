#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "rendezvous/network_settings.h"
#include "transport/job_key.h"

namespace plait {

// Where a job takes newcomers: PLAIT_JOIN, parsed. A plain value.
//
// Every member listens on a Unix socket, in the first free one of its host's numbered slots. If
// there is a port, every member listens on that too, and the members of a host share it.
struct JoinAddress {
  static constexpr int kSlots = 256;
  static constexpr int kStartLockSlot = kSlots;  // Held by a rank 0 while it starts the job.

  std::string text;
  std::vector<std::string> hosts = {};  // Where newcomers look, besides their own host.
  uint16_t port = 0;                    // 0 if `text` is a name.
  JobKey key = JobKey();
  bool wants_tls = false;

  // `text` is a name, or "host,host:port". Throws ArgumentError, which names `setting`, if it is
  // neither, or if it has a port and there is no secret.
  static JoinAddress parse(std::string_view setting, std::string_view text,
                           const NetworkSettings& settings);

  // It does not depend on the secret, so that a newcomer with a wrong one can be told so.
  std::string socket_name(int slot) const;
};

}  // namespace plait
