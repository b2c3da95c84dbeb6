#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/random.h"
#include "plait/types.h"
#include "rendezvous/bootstrap_info.h"
#include "transport/tcp/handshake.h"

// What a newcomer and a member of a running job say to each other, over TCP or a Unix socket:
//
//   the Handshake, in which the newcomer's id is that of its application
//   member:   its protocol version, a u32
//   newcomer: its own, a u32. That is the application; a process that only looks sends nothing
//   member:   a JoinOffer, once the job grows
//
// If the Handshake has set up TLS, the rest goes through that. The first three stay the same in all
// protocol versions, so that another can be refused by name.

namespace plait {

// The id that every member has in the handshake.
inline constexpr uint64_t kJoinListenerId = 0;

// The id of an application is random, except for its lowest 16 bits. Those hold one more than the
// rank that the newcomer's launcher has given it, or 0. A controller chooses by that rank.
inline uint64_t application_id(std::optional<Rank> launch_rank) {
  return random_value<uint64_t>() << 16 | static_cast<uint16_t>(launch_rank.value_or(-1) + 1);
}
inline std::optional<Rank> launch_rank_of(uint64_t application) {
  const auto field = static_cast<uint16_t>(application);
  return field == 0 ? std::nullopt : std::optional<Rank>(field - 1);
}

// What a newcomer is admitted as.
enum class JoinPurpose : uint8_t {
  member,
  worker,  // Of a controller; see controller/replacement.h.
  server,  // Of a parameter-server job; see ps/replacements.h.
};

// A newcomer's place in the grown job.
struct JoinOffer {
  double forming_seconds = 0;  // How long the members wait for the grown job to form.
  double timeout_seconds = 0;  // Of the grown group.
  Rank rank = 0;
  int16_t size = 0;
  uint8_t spans_hosts = 0;
  JoinPurpose purpose = JoinPurpose::member;
  std::array<char, BootstrapInfo::kMaxBytes> ticket{};  // Rank 0's, padded with zeros.

  std::string ticket_text() const { return {ticket.begin(), std::ranges::find(ticket, '\0')}; }
};

// One end of such a connection. It never blocks, and its owner serialises the calls.
class JoinConnection {
 public:
  JoinConnection(Fd socket, Handshake handshake)
      : socket_(std::move(socket)), handshake_(std::move(handshake)) {}

  const Fd& socket() const { return socket_; }
  Handshake& handshake() { return handshake_; }
  // 0 while the connection is open. Else the errno that ended it, ECONNRESET if the peer did, or
  // EBADMSG if TLS has refused its data.
  int error() const { return error_; }

  // Sends what the handshake has to send, and gives it what has arrived.
  void advance_handshake();
  // Nothing until all its bytes have arrived.
  template <Plain T>
  std::optional<T> read() {
    if (!fill(sizeof(T))) return std::nullopt;
    const T value = Reader(input_).get<T>();
    input_.erase(input_.begin(), input_.begin() + sizeof(T));
    return value;
  }
  // Every message fits into the socket's buffer.
  void write(Bytes message);
  // For a connection on which nothing more is expected.
  bool has_ended() const { return error_ != 0 || is_readable(socket_); }

 private:
  std::vector<std::byte> receive(size_t max_bytes);
  void send(Bytes bytes);
  bool fill(size_t size_bytes);

  Fd socket_;
  Handshake handshake_;
  std::unique_ptr<TlsSession> tls_;
  std::vector<std::byte> input_;
  int error_ = 0;
};

}  // namespace plait
