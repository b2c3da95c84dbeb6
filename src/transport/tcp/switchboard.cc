#include "transport/tcp/switchboard.h"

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

constexpr Duration kTimerPeriod = milliseconds(50);
// The head start of each address over the next, and the pause between rounds.
constexpr Duration kStagger = milliseconds(250);
// Once one address has refused, how long others that do not answer are waited for.
constexpr Duration kAfterRefusal = milliseconds(2000);
constexpr int kMaxInterruptions = 100;
// How long a connection is kept from its owner while its monitor is being made.
constexpr Duration kWaitForMonitor = milliseconds(1000);

// Beyond either, the oldest is dropped. If that was a peer, it dials again.
constexpr size_t kMaxStrangers = 256;
constexpr Duration kStrangerTime = milliseconds(10'000);
constexpr int kAcceptsAtOnce = 32;

constexpr const char* kNoAnswer = "no answer";

std::string error_text(int code) { return std::generic_category().message(code); }

// Hosts often share a bridge's address, such as Docker's, which would lead back to this one.
void drop_own_addresses(std::vector<Ip>& ips) {
  if (ips.size() < 2) return;
  const auto is_own = [](const Ip& ip) { return source_for(ip) == ip; };
  if (!std::ranges::all_of(ips, is_own)) std::erase_if(ips, is_own);
}

}  // namespace

Switchboard::Switchboard(Loop& loop, Poller& poller, const RemoteOptions& options,
                         TcpListener listener, Owner& owner)
    : loop_(loop),
      poller_(poller),
      options_(options),
      listener_(std::move(listener)),
      owner_(owner) {
  if (!listener_.later) listen();
  poller_.watch(timer_, [this] { on_timer(); });
}

Switchboard::~Switchboard() {
  while (!calls_.empty()) end_call(calls_.begin()->first);
  while (!strangers_.empty()) hang_up(strangers_, strangers_.begin());
  poller_.unwatch(listener_.socket);
  poller_.unwatch(timer_);
}

void Switchboard::listen() {
  if (!listener_.socket || listening_) return;
  if (::listen(listener_.socket.get(), SOMAXCONN) != 0) {
    throw_system_error(concat("cannot listen on TCP port ", listener_.endpoint.port));
  }
  poller_.watch_listener(listener_.socket, [this] { accept_some(); });
  listening_ = true;
}

// Reads what the handshake awaits and sends what it has to say. Returns 0 or an errno.
int Switchboard::converse(Greeting& greeting) {
  std::array<std::byte, 64> input{};
  while (true) {
    // These few bytes always fit in a new connection's buffer.
    const std::vector<std::byte> output = greeting.handshake.take_output();
    if (!output.empty() &&
        ::send(greeting.socket.get(), output.data(), output.size(), MSG_NOSIGNAL) < 0) {
      return errno;
    }
    const size_t wanted = std::min(greeting.handshake.wanted_bytes(), input.size());
    if (wanted == 0) return 0;
    const ssize_t received = ::recv(greeting.socket.get(), input.data(), wanted, 0);
    if (received == 0) return ECONNRESET;
    if (received < 0) return errno == EAGAIN || errno == EINTR ? 0 : errno;
    greeting.handshake.receive(std::span(input).first(received));
  }
}

void Switchboard::hang_up(std::list<Greeting>& greetings, std::list<Greeting>::iterator greeting) {
  poller_.unwatch(greeting->socket);
  greetings.erase(greeting);
}

void Switchboard::keep_time() {
  if (!std::exchange(timing_, true)) set_timer(timer_, kTimerPeriod);
}

void Switchboard::on_timer() {
  if (!take_timer(timer_)) return;
  while (!strangers_.empty() && loop_.now() - strangers_.front().since > kStrangerTime) {
    hang_up(strangers_, strangers_.begin());
  }
  for (auto call = calls_.begin(); call != calls_.end();) {
    const uint64_t id = call->first;
    advance(call->second);
    call = calls_.upper_bound(id);
  }
  timing_ = !calls_.empty() || !strangers_.empty();
  if (!timing_) set_timer(timer_, Duration::zero());
}

void Switchboard::accept_some() {
  keep_time();
  for (int i = 0; i < kAcceptsAtOnce; ++i) {
    Fd socket(::accept4(listener_.socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) {
      if (errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM) return;
      if (strangers_.empty()) throw_system_error("cannot accept a connection");
      // The kernel reports the shortage even when nobody is waiting.
      if (is_readable(listener_.socket)) hang_up(strangers_, strangers_.begin());
      return;
    }
    if (strangers_.size() == kMaxStrangers) hang_up(strangers_, strangers_.begin());
    prepare_socket(socket, options_.host_timeout);
    strangers_.push_back({.socket = std::move(socket),
                          .handshake = Handshake::accept(options_.key, listener_.endpoint.id),
                          .since = loop_.now()});
    const auto stranger = std::prev(strangers_.end());
    poller_.watch(stranger->socket, [this, stranger] { hear_stranger(stranger); });
    hear_stranger(stranger);
  }
}

// When both have dialled and sent their proofs, the lower id's connection is the one that counts.
bool Switchboard::yields_to(uint64_t id) const {
  const auto call = calls_.find(id);
  if (call != calls_.end() && call->second.accepted) return false;
  return call == calls_.end() || id < listener_.endpoint.id ||
         std::ranges::none_of(
             call->second.attempts,
             [](const Greeting& attempt) {
               return attempt.handshake.state() == State::awaiting_answer;
             });
}

void Switchboard::hear_stranger(std::list<Greeting>::iterator stranger) {
  Handshake& handshake = stranger->handshake;
  if (converse(*stranger) == 0 && handshake.state() == State::awaiting_proof) return;
  const uint64_t id = handshake.peer_id();
  const bool is_monitor = owner_.wants_monitors() && owner_.has_met(~id);
  if (handshake.state() == State::proven) {
    handshake.answer(is_monitor || (!owner_.has_met(id) && yields_to(id)));
  }
  if (converse(*stranger) != 0 || handshake.state() != State::accepted) {
    return hang_up(strangers_, stranger);
  }
  poller_.unwatch(stranger->socket);
  Fd socket = std::move(stranger->socket);
  strangers_.erase(stranger);
  if (is_monitor) return owner_.on_monitor(~id, std::move(socket));
  end_call(id);
  owner_.on_connected(id, std::move(socket));
}

void Switchboard::dial(const Endpoint& endpoint) {
  const auto [entry, added] = calls_.try_emplace(endpoint.id, Call{endpoint, {}});
  if (!added) return;
  Call& call = entry->second;
  drop_own_addresses(call.endpoint.ips);
  call.outcomes.assign(call.endpoint.ips.size(), kNoAnswer);
  call.refused = call.endpoint.ips.empty();
  call.last_sign_of_life = loop_.now();
  start_attempts(call);
  keep_time();
}

void Switchboard::start_attempts(Call& call) {
  while (call.next_ip < call.endpoint.ips.size()) {
    if (start_attempt(call, call.next_ip++, listener_.endpoint.id)) return;
  }
}

bool Switchboard::start_attempt(Call& call, size_t ip_index, uint64_t own_id) {
  const Ip& ip = call.endpoint.ips[ip_index];
  call.last_start = loop_.now();
  Fd socket(ip.open_socket(SOCK_STREAM));
  if (!socket || (ip.connect(socket, call.endpoint.port) != 0 && errno != EINPROGRESS)) {
    call.refused |= errno == ECONNREFUSED;
    call.outcomes[ip_index] = error_text(errno);
    return false;
  }
  prepare_socket(socket, options_.host_timeout);
  call.attempts.push_back(
      {std::move(socket), Handshake::dial(options_.key, own_id, call.endpoint.id), ip_index});
  const auto attempt = std::prev(call.attempts.end());
  poller_.watch(attempt->socket, [this, &call, attempt] { hear_attempt(call, attempt); });
  return true;
}

// The peer may have accepted one already.
void Switchboard::abandon_attempts(Call& call) {
  while (!call.attempts.empty()) {
    reset_on_close(call.attempts.front().socket);
    hang_up(call.attempts, call.attempts.begin());
  }
}

void Switchboard::on_accepted(Call& call, std::list<Greeting>::iterator attempt) {
  poller_.unwatch(attempt->socket);
  Fd socket = std::move(attempt->socket);
  const size_t ip_index = attempt->ip_index;
  call.attempts.erase(attempt);
  if (std::exchange(call.accepted, true)) return finish(call, std::move(socket));
  abandon_attempts(call);
  call.connection = std::move(socket);
  if (!owner_.wants_monitors() || !start_attempt(call, ip_index, ~listener_.endpoint.id)) {
    finish(call, {});
  }
}

void Switchboard::finish(Call& call, Fd monitor) {
  const uint64_t id = call.endpoint.id;
  Fd connection = std::move(call.connection);
  end_call(id);
  if (connection) owner_.on_connected(id, std::move(connection));
  if (monitor) owner_.on_monitor(id, std::move(monitor));
}

void Switchboard::hear_attempt(Call& call, std::list<Greeting>::iterator attempt) {
  const int error = converse(*attempt);
  const State state = attempt->handshake.state();
  if (error == 0 && attempt->handshake.wanted_bytes() != 0) return;
  if (state == State::accepted) return on_accepted(call, attempt);
  if (call.accepted) return finish(call, {});
  std::string& outcome = call.outcomes[attempt->ip_index];
  if (state == State::denied || state == State::misplaced) {
    outcome = state == State::denied ? kOtherKey : "something else listens there";
    call.refused = true;
  } else {
    outcome = error == 0 ? "it is busy" : error_text(error);
    call.refused |= error == ECONNREFUSED;
    call.interrupted |= error == 0 || error == ECONNRESET || error == EPIPE;
  }
  hang_up(call.attempts, attempt);
  advance(call);
}

void Switchboard::advance(Call& call) {
  const Time now = loop_.now();
  if (call.accepted) {
    if (call.connection && now - call.last_start >= kWaitForMonitor) {
      owner_.on_connected(call.endpoint.id, std::move(call.connection));
    }
    return;
  }
  const bool due = now - call.last_start >= kStagger;
  if (due || call.attempts.empty()) start_attempts(call);
  if (call.next_ip < call.endpoint.ips.size()) return;
  // A process that is stopped takes connections, and answers when it continues.
  for (const Greeting& attempt : call.attempts) {
    if (!Ip::remote_end(attempt.socket)) continue;
    call.last_sign_of_life = std::max(call.last_sign_of_life, now - silence(attempt.socket));
    if (!host_is_silent(attempt.socket, options_.host_timeout)) return;
  }
  if (call.interrupted) {
    if (!due && call.interruptions != 0) return;
    if (++call.interruptions > kMaxInterruptions) return give_up(call, Loss::never_connected);
    call.last_sign_of_life = now;
  } else if (call.refused) {
    if (call.attempts.empty() || now - call.last_start >= kAfterRefusal) {
      give_up(call, Loss::never_connected);
    }
    return;
  } else if (now - call.last_sign_of_life >= silence_limit(options_.host_timeout)) {
    return give_up(call, Loss::unreachable);
  } else if (!due || !call.attempts.empty()) {
    return;
  }
  abandon_attempts(call);
  call.refused = call.interrupted = false;
  call.next_ip = 0;
  start_attempts(call);
}

std::string Switchboard::describe_call(uint64_t id) const {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return {};
  const Call& call = found->second;
  std::string text;
  for (size_t i = 0; i < call.outcomes.size(); ++i) {
    text += concat(i == 0 ? "tried " : "; ", call.endpoint.ips[i].text(call.endpoint.port), ": ",
                   call.outcomes[i]);
  }
  return text.empty() ? "it has no address" : text;
}

void Switchboard::give_up(Call& call, Loss loss) {
  const uint64_t id = call.endpoint.id;
  const std::string detail = describe_call(id);
  end_call(id);
  owner_.on_not_connected(id, loss, detail);
}

void Switchboard::end_call(uint64_t id) {
  const auto call = calls_.extract(id);
  if (call) abandon_attempts(call.mapped());
}

}  // namespace plait
