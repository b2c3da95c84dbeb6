#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/wire.h"

// Packet sockets in Linux's abstract namespace, which leave nothing behind. None of these block,
// and both ends accept only processes of their own user.

namespace plait {

inline constexpr size_t kMaxSocketNameBytes = 100;

// Empty if another process listens under that name.
Fd listen_unix(const std::string& name);
// Empty if nobody is waiting.
Fd accept_unix(const Fd& listener);
// Empty if the listener's queue is full, so that a later try may succeed. Throws Error with the
// reason if it fails otherwise.
Fd connect_unix(const std::string& name);

// The process at the other end, as this one's namespace numbers it; 0 if it does not.
int peer_pid(const Fd& socket);

// Returns false if the other end has closed.
bool send_packet(const Fd& socket, Bytes bytes, std::span<const int> fds);

struct Packet {
  enum class Status : uint8_t { received, none_yet, closed };

  Status status = Status::none_yet;
  std::vector<std::byte> bytes;
  std::vector<Fd> fds;
};

// Packets hold at most 1 KiB and 8 descriptors.
Packet receive_packet(const Fd& socket);

}  // namespace plait
