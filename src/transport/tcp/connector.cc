// Makes authenticated TCP connections without blocking. It runs a Handshake on each accepted
// socket, and dials a peer by racing attempts on its addresses. If two processes dial each other at
// once, one connection is kept. A monitor is a pair's optional second connection, which carries no
// data. Callers hold the event loop's lock, which guards all state. So does the loop's thread when
// it runs the handlers of the sockets and the timer.

#include "transport/tcp/connector.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "transport/tcp/keepalive.h"

namespace plait {
namespace {

using std::chrono::milliseconds;
using State = Handshake::State;

// The head start of each address over the next, and the pause between rounds.
constexpr Duration kStagger = milliseconds(250);
// Once one address has refused, how long to wait for others that have not answered.
constexpr Duration kAfterRefusal = milliseconds(2000);
// How many rounds may end with a peer that is busy or closes the connection.
constexpr int kMaxInterruptions = 100;
// How long a connection is withheld from the owner while its monitor is being made.
constexpr Duration kWaitForMonitor = milliseconds(1000);

// Limits on unauthenticated sockets. Beyond either, the oldest is closed. A real peer dials again.
constexpr size_t kMaxIncoming = 256;
constexpr Duration kIncomingTimeout = milliseconds(10'000);
constexpr int kAcceptsAtOnce = 32;

std::string error_text(int code) { return std::generic_category().message(code); }

// Many hosts have the same address on a bridge, such as Docker's. Dialling an address that this
// host has too would reach this host, so such addresses are dropped unless the peer has no other.
void drop_own_addresses(std::vector<Ip>& ips) {
  if (ips.size() < 2) return;
  const auto is_own = [](const Ip& ip) { return source_for(ip) == ip; };
  if (!std::ranges::all_of(ips, is_own)) std::erase_if(ips, is_own);
}

}  // namespace

Connector::Connector(Loop& loop, Poller& poller, const RemoteOptions& options, TcpListener listener,
                     Owner& owner)
    : loop_(loop),
      poller_(poller),
      options_(options),
      listener_(std::move(listener)),
      owner_(owner) {
  if (!listener_.deferred) listen();
  poller_.watch(timer_, [this] { on_timer(); });
}

Connector::~Connector() {
  while (!dials_.empty()) end_dial(dials_.begin()->first);
  while (!incoming_.empty()) remove(incoming_, incoming_.begin());
  poller_.unwatch(listener_.socket);
  poller_.unwatch(timer_);
}

void Connector::listen() {
  if (!listener_.socket || listening_) return;
  if (::listen(listener_.socket.get(), SOMAXCONN) != 0) {
    throw_system_error(str_format("cannot listen on TCP port {}", listener_.endpoint.port));
  }
  poller_.watch_listener(listener_.socket, [this] { accept_some(); });
  listening_ = true;
}

// Sends the handshake's output and feeds it input, until it awaits no more bytes or the socket
// would block. Returns 0 or an errno.
int Connector::step_handshake(PendingHandshake& pending) {
  std::array<std::byte, Handshake::kMaxWantedBytes> input;
  while (true) {
    // These few bytes always fit in a new connection's buffer.
    const std::vector<std::byte> output = pending.handshake.take_output();
    if (!output.empty() &&
        ::send(pending.socket.get(), output.data(), output.size(), MSG_NOSIGNAL) < 0) {
      return errno;
    }
    const size_t wanted = pending.handshake.wanted_bytes();
    if (wanted == 0) return 0;
    const ssize_t received = ::recv(pending.socket.get(), input.data(), wanted, 0);
    if (received == 0) return ECONNRESET;
    if (received < 0) return errno == EAGAIN || errno == EINTR ? 0 : errno;
    pending.handshake.receive(std::span(input).first(received));
  }
}

AuthenticatedSocket Connector::remove(Handshakes& list, Handshakes::iterator pending) {
  poller_.unwatch(pending->socket);
  AuthenticatedSocket socket{std::move(pending->socket), pending->handshake.take_tls()};
  list.erase(pending);
  return socket;
}

void Connector::start_timer() {
  if (!std::exchange(timer_running_, true)) set_timer(timer_, kTick);
}

void Connector::on_timer() {
  if (!take_timer(timer_)) return;
  while (!incoming_.empty() && loop_.now() - incoming_.front().since > kIncomingTimeout) {
    remove(incoming_, incoming_.begin());
  }
  // advance() may erase its dial, and the owner's handlers may add others.
  for (auto dial = dials_.begin(); dial != dials_.end();) {
    const uint64_t id = dial->first;
    advance(dial->second);
    dial = dials_.upper_bound(id);
  }
  timer_running_ = !dials_.empty() || !incoming_.empty();
  if (!timer_running_) set_timer(timer_, Duration::zero());
}

void Connector::accept_some() {
  start_timer();
  for (int i = 0; i < kAcceptsAtOnce; ++i) {
    Fd socket(::accept4(listener_.socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) {
      if (errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM) return;
      if (incoming_.empty()) throw_system_error("cannot accept a connection");
      // Free a descriptor, but only if a connection waits: accept4() reports the shortage even if
      // none does.
      if (is_readable(listener_.socket)) remove(incoming_, incoming_.begin());
      return;
    }
    if (incoming_.size() == kMaxIncoming) remove(incoming_, incoming_.begin());
    prepare_socket(socket, options_.host_timeout);
    incoming_.push_back(
        {.socket = std::move(socket),
         .handshake = Handshake::accept(options_.key, listener_.endpoint.id, options_.wants_tls),
         .since = loop_.now()});
    const auto incoming = std::prev(incoming_.end());
    poller_.watch(incoming->socket, [this, incoming] { on_incoming_readable(incoming); });
    on_incoming_readable(incoming);
  }
}

// Whether an incoming connection from that process wins over this process's own dial to it. If both
// sides have sent their proofs, the connection that the lower id has dialled wins.
bool Connector::yields_to(uint64_t id) const {
  const auto dial = dials_.find(id);
  if (dial == dials_.end()) return true;
  const auto has_sent_proof = [](const PendingHandshake& attempt) {
    return attempt.handshake.state() == State::awaiting_answer;
  };
  return !dial->second.accepted && (id < listener_.endpoint.id ||
                                    std::ranges::none_of(dial->second.attempts, has_sent_proof));
}

void Connector::on_incoming_readable(Handshakes::iterator incoming) {
  Handshake& handshake = incoming->handshake;
  if (step_handshake(*incoming) == 0 && handshake.state() == State::awaiting_proof) return;
  const uint64_t id = handshake.peer_id();
  const bool is_monitor = owner_.wants_monitors() && owner_.was_connected(~id);
  if (handshake.state() == State::authenticated) {
    handshake.answer(is_monitor || (!owner_.was_connected(id) && yields_to(id)));
  }
  const bool accepted = step_handshake(*incoming) == 0 && handshake.state() == State::accepted;
  AuthenticatedSocket socket = remove(incoming_, incoming);
  if (!accepted) return;
  if (is_monitor) return owner_.on_monitor(~id, std::move(socket.fd));
  end_dial(id);
  owner_.on_connected(id, std::move(socket));
}

void Connector::dial(const Endpoint& endpoint) {
  const auto [entry, added] = dials_.try_emplace(endpoint.id, Dial{endpoint, {}});
  if (!added) return;
  Dial& dial = entry->second;
  drop_own_addresses(dial.endpoint.ips);
  dial.outcomes.assign(dial.endpoint.ips.size(), "no answer");
  dial.refused = dial.endpoint.ips.empty();
  dial.last_heard = loop_.now();
  start_attempts(dial);
  start_timer();
}

// Starts an attempt on the next address that does not fail at once.
void Connector::start_attempts(Dial& dial) {
  while (dial.next_ip < dial.endpoint.ips.size()) {
    if (start_attempt(dial, dial.next_ip++, listener_.endpoint.id)) return;
  }
}

// Returns false if the attempt fails at once. `own_id` is the id to give in the handshake.
bool Connector::start_attempt(Dial& dial, size_t ip_index, uint64_t own_id) {
  const Ip& ip = dial.endpoint.ips[ip_index];
  dial.last_start = loop_.now();
  Fd socket(ip.open_socket(SOCK_STREAM));
  if (!socket || (ip.connect(socket, dial.endpoint.port) != 0 && errno != EINPROGRESS)) {
    dial.refused |= errno == ECONNREFUSED;
    dial.outcomes[ip_index] = error_text(errno);
    return false;
  }
  prepare_socket(socket, options_.host_timeout);
  dial.attempts.push_back(
      {std::move(socket),
       Handshake::dial(options_.key, own_id, dial.endpoint.id, options_.wants_tls), ip_index});
  const auto attempt = std::prev(dial.attempts.end());
  poller_.watch(attempt->socket, [this, &dial, attempt] { on_attempt_readable(dial, attempt); });
  return true;
}

// Closes with a reset. The peer may have accepted an attempt already, and would take an orderly
// close for the end of this process.
void Connector::abandon_attempts(Dial& dial) {
  while (!dial.attempts.empty()) {
    reset_on_close(dial.attempts.front().socket);
    remove(dial.attempts, dial.attempts.begin());
  }
}

// The first accepted attempt is the connection, and the second is its monitor.
void Connector::on_accepted(Dial& dial, Handshakes::iterator attempt) {
  const size_t ip_index = attempt->ip_index;
  AuthenticatedSocket socket = remove(dial.attempts, attempt);
  if (std::exchange(dial.accepted, true)) return finish(dial, std::move(socket.fd));
  abandon_attempts(dial);
  dial.connection = std::move(socket);
  if (!owner_.wants_monitors() || !start_attempt(dial, ip_index, ~listener_.endpoint.id)) {
    finish(dial, {});
  }
}

// Ends an accepted dial, and hands the owner the sockets that it has not yet got. `monitor` may be
// empty.
void Connector::finish(Dial& dial, Fd monitor) {
  const uint64_t id = dial.endpoint.id;
  AuthenticatedSocket connection = std::move(dial.connection);
  end_dial(id);
  if (connection.fd) owner_.on_connected(id, std::move(connection));
  if (monitor) owner_.on_monitor(id, std::move(monitor));
}

void Connector::on_attempt_readable(Dial& dial, Handshakes::iterator attempt) {
  const int error = step_handshake(*attempt);
  const State state = attempt->handshake.state();
  if (error == 0 && attempt->handshake.wanted_bytes() != 0) return;
  if (state == State::accepted) return on_accepted(dial, attempt);
  if (dial.accepted) return finish(dial, {});
  std::string& outcome = dial.outcomes[attempt->ip_index];
  if (state == State::denied || state == State::wrong_peer) {
    outcome = state == State::denied ? kWrongKeyDetail : "something else listens there";
    dial.refused = true;
  } else if (state == State::tls_failed) {
    outcome = attempt->handshake.tls_error();
    dial.refused = true;
  } else {
    outcome = error == 0 ? "it is busy" : error_text(error);
    dial.refused |= error == ECONNREFUSED;
    dial.interrupted |= error == 0 || error == ECONNRESET || error == EPIPE;
  }
  remove(dial.attempts, attempt);
  advance(dial);
}

// Decides a dial's next step: try another address, wait, start a new round, or give up.
void Connector::advance(Dial& dial) {
  const Time now = loop_.now();
  if (dial.accepted) {
    if (dial.connection.fd && now - dial.last_start >= kWaitForMonitor) {
      owner_.on_connected(dial.endpoint.id, std::move(dial.connection));
    }
    return;
  }
  const bool due = now - dial.last_start >= kStagger;
  if (due || dial.attempts.empty()) start_attempts(dial);
  if (dial.next_ip < dial.endpoint.ips.size()) return;
  // All addresses have been started. Keep waiting while one is connected to a host that answers:
  // the kernel accepts connections for a stopped process, which replies when it continues.
  for (const PendingHandshake& attempt : dial.attempts) {
    if (!Ip::remote_end(attempt.socket)) continue;
    dial.last_heard = std::max(dial.last_heard, now - silence(attempt.socket));
    if (!host_is_silent(attempt.socket, options_.host_timeout)) return;
  }
  if (dial.interrupted) {
    if (!due && dial.interruptions != 0) return;
    if (++dial.interruptions > kMaxInterruptions) {
      return give_up(dial, DisconnectCause::never_connected);
    }
    dial.last_heard = now;
  } else if (dial.refused) {
    if (dial.attempts.empty() || now - dial.last_start >= kAfterRefusal) {
      give_up(dial, DisconnectCause::never_connected);
    }
    return;
  } else if (now - dial.last_heard >= silence_limit(options_.host_timeout)) {
    return give_up(dial, DisconnectCause::unreachable);
  } else if (!due || !dial.attempts.empty()) {
    return;
  }
  // Start a new round.
  abandon_attempts(dial);
  dial.refused = dial.interrupted = false;
  dial.next_ip = 0;
  start_attempts(dial);
}

std::string Connector::describe_dial(uint64_t id) const {
  const auto found = dials_.find(id);
  if (found == dials_.end()) return {};
  const Dial& dial = found->second;
  std::string text;
  for (size_t i = 0; i < dial.outcomes.size(); ++i) {
    text += str_format("{}{}: {}", i == 0 ? "tried " : "; ",
                       dial.endpoint.ips[i].text(dial.endpoint.port), dial.outcomes[i]);
  }
  return text.empty() ? "it has no address" : text;
}

void Connector::give_up(Dial& dial, DisconnectCause cause) {
  const uint64_t id = dial.endpoint.id;
  const std::string detail = describe_dial(id);
  end_dial(id);
  owner_.on_dial_failed(id, cause, detail);
}

void Connector::end_dial(uint64_t id) {
  if (const auto dial = dials_.extract(id)) abandon_attempts(dial.mapped());
}

}  // namespace plait
