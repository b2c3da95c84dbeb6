#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/wire.h"

// Unix packet sockets that can pass file descriptors. Their names are in Linux's abstract
// namespace, so they leave no file behind. No function blocks or keeps state, and both ends accept
// only processes of their own user.

namespace plait {

inline constexpr size_t kMaxSocketNameBytes = 100;

// Empty if another process listens under that name.
Fd listen_unix(const std::string& name);
// Empty if no connection is waiting.
Fd accept_unix(const Fd& listener);
// Empty if the listener's queue is full, so that a later try may succeed. Throws Error with the
// reason if it fails otherwise.
Fd connect_unix(const std::string& name);
// Empty, with errno set, if it fails. Another user's socket gives ECONNREFUSED, as none does.
Fd try_connect_unix(const std::string& name);

// The pid of the process at the other end, or 0 if this process's pid namespace does not hold it.
int peer_pid(int socket);

// The receiver gets copies of `fds`, of which there may be at most 8. Returns false if the other
// end has closed. Throws Error for any other failure, including a full socket.
bool send_packet(const Fd& socket, Bytes bytes, std::span<const int> fds);

struct UnixPacket {
  enum class Status : uint8_t { received, none_yet, closed };

  Status status = Status::none_yet;
  std::vector<std::byte> bytes = {};
  std::vector<Fd> fds = {};
};

// Packets hold at most 1 KiB and 8 descriptors.
UnixPacket receive_packet(const Fd& socket);

}  // namespace plait
