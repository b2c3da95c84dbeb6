// Sends and receives messages on the TCP connections that Connector has made, and works out why a
// connection has ended. Each peer has a data connection and a monitor: an idle second connection
// that closes in order only when the peer's process ends or closes its transport. Callers hold the
// event loop's lock, which guards all state except the two atomics behind flushed().

#include "transport/tcp/tcp_transport.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/failure.h"
#include "base/text.h"

namespace plait {
namespace {

// Messages are batched up to this size. Below it, a copy costs less than the system call that it
// may save.
constexpr size_t kBatchBytes = 8 << 10;

// How long to wait for the monitor's end after a reset. A process that ends closes its descriptors
// one by one, and some take long.
constexpr Seconds kMonitorTime{5};

std::string describe_silence(Seconds host_timeout) {
  return "its host has not answered for " + describe(silence_limit(host_timeout));
}

}  // namespace

TcpTransport::TcpTransport(Loop& loop, Poller& poller, const RemoteOptions& options,
                           TcpListener listener)
    : loop_(loop),
      poller_(poller),
      options_(options),
      address_(listener.endpoint.text()),
      epoll_(Fd::checked(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll instance")),
      host_timer_(create_timer()) {
  connector_.emplace(loop_, poller_, options_, std::move(listener), static_cast<Owner&>(*this));
  poller_.watch(host_timer_, [this] { check_hosts(); });
}

void TcpTransport::close() {
  loop_.remove(*this);
  connector_.reset();
  poller_.unwatch(host_timer_);
  poller_.unwatch_polled(epoll_.get());
  for (Connection& each : connections_) each = {.endpoint = {}, .state = State::lost};
  connected_.clear();
  batching_.clear();
  spares_.clear();
  host_timer_ = {};
  epoll_ = {};
  flushed_ = true;
}

void TcpTransport::listen() {
  if (connector_) connector_->listen();
}

PeerId TcpTransport::peer_with_id(uint64_t id) {
  const auto [entry, added] = ids_.try_emplace(id, static_cast<PeerId>(connections_.size()));
  if (added) connections_.push_back({{id}, connector_ ? State::idle : State::lost});
  return entry->second;
}

PeerId TcpTransport::peer(const std::string& address) {
  Endpoint endpoint = Endpoint::parse(address);
  const PeerId peer = peer_with_id(endpoint.id);
  connection(peer).endpoint = std::move(endpoint);
  listen();
  return peer;
}

void TcpTransport::connect(PeerId peer) {
  Connection& to = connection(peer);
  if (to.state != State::idle) return;
  to.state = State::connecting;
  connector_->dial(to.endpoint);
}

bool TcpTransport::was_connected(uint64_t id) const {
  const auto found = ids_.find(id);
  return found != ids_.end() && connection(found->second).state >= State::connected;
}

void TcpTransport::on_connected(uint64_t id, AuthenticatedSocket socket) {
  const PeerId peer = peer_with_id(id);
  Connection& with = connection(peer);
  with.socket = std::move(socket.fd);
  with.tls = std::move(socket.tls);
  if (with.tls) {
    with.writer.encrypt_with(*with.tls);
    records_.resize(kMaxMessageBytes);
  }
  with.state = State::connected;
  with.round_trip = shortest_round_trip(with.socket);
  if (with.ends_with_reset) reset_on_close(with.socket);
  // Joins the loop only now, so that the loop does not poll a transport without connections.
  if (connected_.empty()) {
    loop_.activate(*this);
    poller_.watch_polled(epoll_.get());
    set_timer(host_timer_, silence_check_period(options_.host_timeout));
  }
  connected_.push_back(peer);
  watch(peer, EPOLL_CTL_ADD);
  with.writer.flush(with.socket.get());
  update_blocked(peer);
}

void TcpTransport::on_monitor(uint64_t id, Fd socket) {
  const PeerId peer = peer_with_id(id);
  const bool wanted = connected(peer) && !connection(peer).monitor;
  if (!wanted || connection(peer).ends_with_reset) reset_on_close(socket);
  if (wanted) connection(peer).monitor = std::move(socket);
}

void TcpTransport::end_with_reset(PeerId peer, bool on) {
  Connection& with = connection(peer);
  with.ends_with_reset = on;
  reset_on_close(with.socket, on);
  reset_on_close(with.monitor, on);
}

void TcpTransport::on_dial_failed(uint64_t id, DisconnectCause cause, const std::string& detail) {
  const PeerId peer = peer_with_id(id);
  connection(peer).state = State::idle;
  connection(peer).writer = {};
  receiver_->on_lost(peer, cause, detail);
}

void TcpTransport::drop(PeerId peer, DisconnectCause cause, const std::string& detail) {
  Connection& with = connection(peer);
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, with.socket.get(), nullptr);
  end_with_reset(peer, /*on=*/true);
  if (with.blocked) --blocked_count_;
  with = {.endpoint = {with.endpoint.id}, .state = State::lost};
  std::erase(connected_, peer);
  if (connected_.empty()) {
    poller_.unwatch_polled(epoll_.get());
    set_timer(host_timer_, Duration::zero());
  }
  receiver_->on_lost(peer, cause, detail);
}

// `error` is the errno that ended the peer's socket, or 0 for an orderly close.
void TcpTransport::on_closed(PeerId peer, int error) {
  if (error == 0) return drop(peer, DisconnectCause::ended, "");
  if (error != ECONNRESET && error != EPIPE) {
    return drop(peer, DisconnectCause::unreachable,
                error == ETIMEDOUT ? describe_silence(options_.host_timeout)
                                   : std::generic_category().message(error));
  }
  // A reset proves no death. Watch the monitor instead, and report how that ends.
  Connection& with = connection(peer);
  if (!with.monitor) return drop(peer, DisconnectCause::reset, kResetDetail);
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, with.socket.get(), nullptr);
  if (with.blocked) --blocked_count_;
  Fd monitor = std::move(with.monitor);
  reset_on_close(monitor);
  with = {.endpoint = {with.endpoint.id}, .state = State::reset};
  with.socket = std::move(monitor);
  with.reset_at = loop_.now();
  probe_soon(with.socket);
  watch(peer, EPOLL_CTL_ADD);
}

// `operation` is EPOLL_CTL_ADD or EPOLL_CTL_MOD.
void TcpTransport::watch(PeerId peer, int operation) {
  const Connection& with = connection(peer);
  epoll_event event{.events = with.blocked ? EPOLLIN | EPOLLOUT : EPOLLIN,
                    .data = {.u32 = static_cast<uint32_t>(peer)}};
  ::epoll_ctl(epoll_.get(), operation, with.socket.get(), &event);
}

// Call after every write. Watches the socket for room while the writer's queue is not empty.
void TcpTransport::update_blocked(PeerId peer) {
  Connection& to = connection(peer);
  if (to.blocked == (to.writer.queued_bytes() != 0)) return;
  to.blocked = !to.blocked;
  blocked_count_ += to.blocked ? 1 : -1;
  watch(peer, EPOLL_CTL_MOD);
}

void TcpTransport::send(PeerId peer, ByteSpans message, Urgency /*urgency*/) {
  Connection& to = connection(peer);
  if (to.state == State::idle || to.state > State::connected) return;
  flushed_.store(false, std::memory_order_relaxed);
  if (to.state == State::connecting || to.blocked) {
    loop_.activate(*this);
    return to.writer.queue(message);
  }
  if (to.writer.queued_bytes() + total_bytes(message) > kBatchBytes) {
    to.writer.write(to.socket.get(), message);
    return update_blocked(peer);
  }
  to.writer.queue(message);
  if (std::exchange(to.batching, true)) return;
  if (batching_.empty()) loop_.flush_later(*this);
  batching_.push_back(peer);
}

void TcpTransport::flush() {
  for (const PeerId peer : batching_) {
    Connection& to = connection(peer);
    if (!std::exchange(to.batching, false)) continue;
    to.writer.flush(to.socket.get());
    update_blocked(peer);
  }
  batching_.clear();
}

bool TcpTransport::has_room(PeerId peer, size_t /*size_bytes*/) {
  return connected(peer) && !connection(peer).blocked;
}

// Reads once and delivers the whole messages. Returns false if the socket had nothing.
bool TcpTransport::read(PeerId peer) {
  Connection& from = connection(peer);
  const std::span<std::byte> space = from.tls ? records_ : from.reader.space(spares_);
  const ssize_t received = ::recv(from.socket.get(), space.data(), space.size(), 0);
  const int error = received < 0 ? errno : 0;
  if (error == EAGAIN || error == EINTR) {
    from.reader.release_buffer(spares_);
    return false;
  }
  if (received <= 0) {
    on_closed(peer, error != 0 ? error : from.writer.error());
    return true;
  }
  try {
    Reader::require(from.state != State::reset);  // A monitor carries no data, and has no TLS.
    from.tls ? decrypt_and_deliver(peer, space.first(received)) : deliver(peer, received);
    from.reader.release_buffer(spares_);
  } catch (const Error& failure) {
    drop(peer, DisconnectCause::unreachable, Failure::from(failure).text);
  }
  return true;
}

// Delivers the messages that the reader's newest `size_bytes` complete.
void TcpTransport::deliver(PeerId peer, size_t size_bytes) {
  FrameReader& reader = connection(peer).reader;
  reader.commit(size_bytes);
  while (const auto message = reader.next()) receiver_->on_message(peer, *message);
}

// Leaves no whole record in the session, since nothing would wake the loop for it.
void TcpTransport::decrypt_and_deliver(PeerId peer, Bytes records) {
  Connection& from = connection(peer);
  while (from.tls) {  // The receiver may close the transport.
    const size_t size_bytes = from.tls->decrypt(records, from.reader.space(spares_));
    if (size_bytes == 0) return;
    deliver(peer, size_bytes);
  }
}

bool TcpTransport::poll() {
  bool progressed = false;
  if (flush_awaited_.load(std::memory_order_relaxed) && !flushed_ && all_delivered()) {
    flush_awaited_ = false;
    flushed_ = progressed = true;
  }
  if (connected_.empty()) return progressed;
  // With one connection, epoll_wait() would only add a second system call for each message.
  if (connected_.size() == 1 && blocked_count_ == 0) return read(connected_[0]) || progressed;
  std::array<epoll_event, 16> events;
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (int i = 0; i < count; ++i) {
    const PeerId peer{events[i].data.u32};
    if ((events[i].events & ~EPOLLOUT) != 0) progressed |= read(peer);
    if ((events[i].events & EPOLLOUT) != 0 && connected(peer)) {
      progressed |= connection(peer).writer.flush(connection(peer).socket.get());
      update_blocked(peer);
    }
  }
  return progressed;
}

// The kinds of wake-up (base/doorbell.h) that the loop waits for on this transport's behalf.
Topics TcpTransport::topics() const {
  if (connected_.empty() && flushed_.load(std::memory_order_relaxed)) return 0;
  return kUrgentTopic | (blocked_count_ != 0 ? kMessageTopic : 0);
}

// Drops the peers whose host is silent, whose data is stuck, or whose monitor has outlasted a
// reset.
void TcpTransport::check_hosts() {
  if (!take_timer(host_timer_)) return;
  const Time now = loop_.now();
  const Seconds limit = silence_limit(options_.host_timeout);
  for (const PeerId peer : std::vector(connected_)) {
    Connection& with = connection(peer);
    if (with.state == State::reset) {
      if (now - with.reset_at >= std::min(limit, kMonitorTime) && !read(peer)) {
        drop(peer, DisconnectCause::reset, kResetDetail);
      }
      continue;
    }
    with.round_trip = shortest_round_trip(with.socket);
    const bool silent = host_is_silent(with.socket, options_.host_timeout);
    if (!silent && !with.delivery.is_stuck(with.socket, now, options_.host_timeout)) continue;
    // Deliver what has arrived first.
    while (connected(peer) && read(peer)) continue;
    if (!connected(peer)) continue;
    drop(peer, DisconnectCause::unreachable,
         silent ? describe_silence(options_.host_timeout)
                : str_format(
                      "its host answers, but no data has got through for {}; check the path's MTU",
                      describe(limit)));
  }
}

bool TcpTransport::flushed() const {
  if (flushed_) return true;
  flush_awaited_ = true;
  return false;
}

// Data in the kernel's buffer is not safe yet: a closed socket discards its unacknowledged data if
// anything more arrives for it.
bool TcpTransport::all_delivered() const {
  return std::ranges::all_of(connections_, [](const Connection& each) {
    return each.writer.queued_bytes() == 0 && (!each.socket || all_acknowledged(each.socket));
  });
}

}  // namespace plait
