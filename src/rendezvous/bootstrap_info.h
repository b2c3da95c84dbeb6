#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "transport/tcp/endpoint.h"

namespace plait {

// What rank 0 publishes at the start of a job, so that the other ranks can reach it and prove that
// they belong. A plain value. The manual and error messages call it the ticket.
struct BootstrapInfo {
  static constexpr size_t kMaxBytes = 1000;

  std::string token;                 // Random. With PLAIT_SECRET it makes the JobKey.
  std::string socket_name;           // Rank 0's Unix socket. Empty if it shares no memory.
  std::optional<Endpoint> endpoint;  // Its TCP address. Unset if it expects no other host.
  bool listens_later = false;        // Its TCP port is reserved, and opens once a rank is late.

  // Nothing if the text is malformed.
  static std::optional<BootstrapInfo> parse(std::string_view text);
  // Printable, and without spaces or equals signs, which PMI could not carry.
  std::string text() const;
};

}  // namespace plait
