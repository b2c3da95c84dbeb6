// A newcomer's connections to the members of a running job. No lock: one thread uses it.

#include "rendezvous/join_dialler.h"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/text.h"
#include "transport/shm/unix_socket.h"

namespace plait {
namespace {

constexpr Duration kRedialPeriod = std::chrono::milliseconds(500);
constexpr Duration kRetryPeriod = std::chrono::milliseconds(100);  // For a host without a dial.
constexpr int kHostsPerRetryPeriod = 64;                           // Bounds the rate of dials.
constexpr Duration kJoinAnswerTime = std::chrono::seconds(5);
constexpr ptrdiff_t kApplicationsPerHost = 3;
// A member changes its socket when the job grows, so one search of the slots could miss it.
constexpr int kRefusalsForAbsence = 2;

}  // namespace

JoinDialler::JoinDialler(const JoinAddress& address, uint32_t protocol_version, bool applies,
                         std::optional<Rank> launch_rank)
    : address_(address),
      protocol_version_(protocol_version),
      applies_(applies),
      id_(application_id(launch_rank)) {}

void JoinDialler::set_ips(const std::vector<Ip>& ips) {
  hosts_.remove_if(
      [&](const Host& host) { return host.ip && std::ranges::count(ips, host.ip) == 0; });
  for (const Ip& ip : ips) {
    if (std::ranges::count(hosts_, std::optional(ip), &Host::ip) == 0) hosts_.push_back({ip});
  }
}

Duration JoinDialler::retry_period() const {
  return kRetryPeriod * (1 + std::ssize(hosts_) / kHostsPerRetryPeriod);
}

std::string JoinDialler::name(const Host& host) const {
  return host.ip ? host.ip->text(address_.port) : "this host";
}

// Connects to the next slot that has a member. Empty, with errno set, if there is none.
Fd JoinDialler::connect_locally() {
  for (int tried = 0; tried < JoinAddress::kSlots; ++tried) {
    const int slot = std::exchange(next_slot_, (next_slot_ + 1) % JoinAddress::kSlots);
    Fd socket = try_connect_unix(address_.socket_name(slot));
    if (socket || errno != ECONNREFUSED) return socket;
  }
  return {};
}

void JoinDialler::dial(Host& host, Time now) {
  Fd socket = host.ip ? Fd(host.ip->open_socket(SOCK_STREAM)) : connect_locally();
  const bool dialling =
      socket && (!host.ip || host.ip->connect(socket, address_.port) == 0 || errno == EINPROGRESS);
  const int error = errno;
  host.next_dial = now + std::max(kRedialPeriod, retry_period());
  if (!dialling) return on_error(host, error);
  host.dials.push_back(
      {{std::move(socket), Handshake::dial(address_.key, id_, kJoinListenerId, address_.wants_tls)},
       now});
}

void JoinDialler::on_error(Host& host, int error) const {
  // A name often has an IPv6 address too, which a host without IPv6 can never reach.
  const bool lacks_ipv6 = host.ip && !host.ip->is_v4() &&
                          (error == EAFNOSUPPORT || error == EADDRNOTAVAIL || error == ENETUNREACH);
  const bool refused = error == ECONNREFUSED || error == EPROTO || lacks_ipv6;
  host.refusals = refused ? std::min(host.refusals + 1, kRefusalsForAbsence) : 0;
  if (refused && host.refusals < kRefusalsForAbsence) host.next_dial = {};
  if (error == EPROTO) {
    host.outcome = "another program listens there";
  } else if (error == EBADMSG) {
    host.outcome = "TLS has refused its data";
  } else if (error == ECONNREFUSED) {
    host.outcome = "no member listens";
  } else {
    host.outcome = error == ETIMEDOUT ? "no answer" : std::generic_category().message(error);
  }
}

bool JoinDialler::advance(Host& host, Dial& dial, Time now) const {
  using enum Handshake::State;
  JoinConnection& connection = dial.connection;
  const auto refusal = [&](std::string_view reason) {
    return MismatchError(str_format("cannot join the job at {}: a member on {} {}",
                                    quote(address_.text), name(host), reason));
  };
  connection.advance_handshake();
  const Handshake::State state = connection.handshake().state();
  if (state == denied) throw refusal("refuses this process, since it has another PLAIT_SECRET");
  if (state == accepted && connection.handshake().differs_in_tls()) {
    throw refusal(address_.wants_tls ? "lacks the PLAIT_TLS=1 that this process has"
                                     : "has PLAIT_TLS=1, and this process has not");
  }
  if (const auto version = state == accepted ? connection.read<uint32_t>() : std::nullopt) {
    if (version != protocol_version_) {
      throw refusal(str_format(
          "speaks protocol version {}, and this process version {}; install one version of Plait "
          "everywhere",
          *version, protocol_version_));
    }
    if (applies_) connection.write(bytes_of(protocol_version_));
    host.refusals = 0;
    dial.answered = true;
    return true;
  }
  int error = state == wrong_peer ? EPROTO : connection.error();
  if (state == tls_failed) error = EBADMSG;
  if (error == 0 && now >= dial.since + kJoinAnswerTime) error = ETIMEDOUT;
  if (error != 0) on_error(host, error);
  return error == 0;
}

std::optional<JoinDialler::Admitted> JoinDialler::advance(Time now) {
  for (Host& host : hosts_) {
    if (host.dials.empty()) host.next_dial = std::min(host.next_dial, now + retry_period());
    if (now >= host.next_dial) dial(host, now);
    host.dials.remove_if([&](Dial& each) { return !each.answered && !advance(host, each, now); });
    for (Dial& each : host.dials) {
      const auto offer = each.answered ? each.connection.read<JoinOffer>() : std::nullopt;
      if (offer) return Admitted{*offer, std::move(each.connection)};
    }
    host.dials.remove_if([](const Dial& each) { return each.connection.error() != 0; });
    while (std::ranges::count(host.dials, true, &Dial::answered) > kApplicationsPerHost) {
      host.dials.erase(std::ranges::find(host.dials, true, &Dial::answered));
    }
  }
  return std::nullopt;
}

// The member speaks first, so a connection that is being made becomes readable too.
void JoinDialler::wait(Duration longest) const {
  std::vector<pollfd> sockets;
  for (const Host& host : hosts_) {
    if (host.next_dial == Time{}) return;
    for (const Dial& each : host.dials)
      sockets.push_back({each.connection.socket().get(), POLLIN, 0});
  }
  ::poll(sockets.data(), sockets.size(), static_cast<int>(longest / std::chrono::milliseconds(1)));
}

JoinDialler::Presence JoinDialler::presence(const Host& host) {
  if (std::ranges::any_of(host.dials, &Dial::answered)) return Presence::present;
  // A Unix socket accepts only if a member has it, so that member is stopped or slow.
  const bool is_accepted = !host.ip && !host.dials.empty();
  return host.refusals == kRefusalsForAbsence && !is_accepted ? Presence::absent
                                                              : Presence::unknown;
}

JoinDialler::Presence JoinDialler::presence() const {
  Presence strongest = Presence::absent;
  for (const Host& host : hosts_) strongest = std::max(strongest, presence(host));
  return strongest;
}

void JoinDialler::forget_refusals() {
  for (Host& host : hosts_) {
    host.refusals = 0;
    host.next_dial = {};
  }
}

std::string JoinDialler::describe() const {
  constexpr size_t kMaxBytes = 1000;
  std::string text;
  for (const Host& host : hosts_) {
    text += str_format("{}{}: {}", text.empty() ? "" : "; ", name(host),
                       presence(host) == Presence::present ? "a member answers" : host.outcome);
  }
  return std::string(shorten(text, kMaxBytes));
}

}  // namespace plait
