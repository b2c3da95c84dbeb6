// Accepts newcomers on a member of a running job. It runs on the loop's thread, under the event
// loop's lock, and never waits for a newcomer.

#include "rendezvous/join_listener.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "transport/shm/unix_socket.h"
#include "transport/tcp/listener.h"

namespace plait {
namespace {

// A further connection that has not applied displaces the oldest.
constexpr size_t kMaxIncomingJoins = 128;

}  // namespace

JoinListener::JoinListener(Poller& poller, const JoinAddress& address, const std::string& interface,
                           uint32_t protocol_version, std::atomic<int>& waiting)
    : poller_(poller),
      key_(address.key),
      wants_tls_(address.wants_tls),
      protocol_version_(protocol_version),
      waiting_(waiting) {
  if (address.port != 0) {
    tcp_listener_ =
        TcpListener::open({.interface = interface, .port = address.port, .shared = true}).socket;
  }
  for (int slot = 0; slot < JoinAddress::kSlots && !unix_listener_; ++slot) {
    unix_listener_ = listen_unix(address.socket_name(slot));
  }
  if (tcp_listener_) poller_.watch_listener(tcp_listener_, [this] { accept_tcp(); });
  if (!unix_listener_) return;
  poller_.watch_listener(unix_listener_, [this] {
    if (Fd socket = accept_unix(unix_listener_)) add(std::move(socket));
  });
}

JoinListener::~JoinListener() {
  while (!incoming_.empty()) drop(incoming_, incoming_.begin());
  while (!applicants_.empty()) drop(applicants_, applicants_.begin());
  poller_.unwatch(unix_listener_);
  poller_.unwatch(tcp_listener_);
}

void JoinListener::accept_tcp() {
  Fd socket(::accept4(tcp_listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (socket) return add(std::move(socket));
  if (errno == EMFILE || errno == ENFILE) throw_system_error("cannot accept a newcomer");
}

void JoinListener::add(Fd socket) {
  if (incoming_.size() == kMaxIncomingJoins) drop(incoming_, incoming_.begin());
  const auto connection = incoming_.emplace(incoming_.end(), std::move(socket),
                                            Handshake::accept(key_, kJoinListenerId, wants_tls_));
  poller_.watch(connection->socket(), [this, connection] { on_readable(connection); });
  connection->advance_handshake();
}

void JoinListener::on_readable(Connections::iterator connection) {
  using enum Handshake::State;
  Handshake& handshake = connection->handshake();
  connection->advance_handshake();
  if (handshake.state() == authenticated) {
    handshake.answer(/*accepted=*/true);
    connection->advance_handshake();
    connection->write(bytes_of(protocol_version_));
  }
  if (handshake.state() == accepted) {
    const std::optional<uint32_t> version = connection->read<uint32_t>();
    if (version == protocol_version_ && !handshake.differs_in_tls())
      return on_application(connection);
    if (version) return drop(incoming_, connection);
  }
  const bool refused = handshake.state() != accepted && handshake.state() != awaiting_proof;
  if (refused || connection->error() != 0) drop(incoming_, connection);
}

// A newcomer dials again and again, and closes its older connections. So the newest replaces them.
void JoinListener::on_application(Connections::iterator connection) {
  const auto earlier = std::ranges::find_if(applicants_, [&](JoinConnection& each) {
    return each.handshake().peer_id() == connection->handshake().peer_id();
  });
  applicants_.splice(earlier, incoming_, connection);
  if (earlier != applicants_.end()) drop(applicants_, earlier);
  waiting_ = static_cast<int>(applicants_.size());
  poller_.unwatch(connection->socket());
  poller_.watch(connection->socket(), [this, connection] {
    if (connection->has_ended()) drop(applicants_, connection);
  });
}

void JoinListener::drop(Connections& list, Connections::iterator connection) {
  poller_.unwatch(connection->socket());
  list.erase(connection);
  waiting_ = static_cast<int>(applicants_.size());
}

std::vector<JoinConnection> JoinListener::take_applicants() {
  std::vector<JoinConnection> taken;
  taken.reserve(applicants_.size());
  for (JoinConnection& applicant : applicants_) {
    poller_.unwatch(applicant.socket());
    if (!applicant.has_ended()) taken.push_back(std::move(applicant));
  }
  applicants_.clear();
  waiting_ = 0;
  return taken;
}

}  // namespace plait
