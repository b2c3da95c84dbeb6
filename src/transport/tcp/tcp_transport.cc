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

// Up to this, a copy costs less than the system call that it may save.
constexpr size_t kGatherBytes = 8 << 10;

// How long a monitor may outlast its connection. A process that ends closes its descriptors one by
// one, and some take long.
constexpr Seconds kMonitorTime{5};
constexpr const char* kReset = "the connection was reset";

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
  switchboard_.emplace(loop_, poller_, options_, std::move(listener), static_cast<Owner&>(*this));
  poller_.watch(host_timer_, [this] { check_hosts(); });
}

void TcpTransport::close() {
  loop_.remove(*this);
  switchboard_.reset();
  poller_.unwatch(host_timer_);
  poller_.unwatch_polled(epoll_.get());
  for (Link& each : links_) each = {.endpoint = {}, .state = State::lost};
  connected_.clear();
  gathering_.clear();
  spares_.clear();
  host_timer_ = {};
  epoll_ = {};
  flushed_ = true;
}

void TcpTransport::listen() {
  if (switchboard_) switchboard_->listen();
}

PeerId TcpTransport::peer_with_id(uint64_t id) {
  const auto [entry, added] = ids_.try_emplace(id, static_cast<PeerId>(links_.size()));
  if (added) links_.push_back({{id}, switchboard_ ? State::idle : State::lost});
  return entry->second;
}

PeerId TcpTransport::peer(const std::string& address) {
  Endpoint endpoint = Endpoint::parse(address);
  const PeerId peer = peer_with_id(endpoint.id);
  link(peer).endpoint = std::move(endpoint);
  listen();
  return peer;
}

void TcpTransport::connect(PeerId peer) {
  Link& to = link(peer);
  if (to.state != State::idle) return;
  to.state = State::connecting;
  switchboard_->dial(to.endpoint);
}

bool TcpTransport::has_met(uint64_t id) const {
  const auto found = ids_.find(id);
  return found != ids_.end() && link(found->second).state >= State::connected;
}

// Until the first connection, turns of the loop cost nothing here.
void TcpTransport::on_connected(uint64_t id, Fd socket) {
  const PeerId peer = peer_with_id(id);
  Link& with = link(peer);
  with.socket = std::move(socket);
  with.state = State::connected;
  if (with.ends_with_reset) reset_on_close(with.socket);
  if (connected_.empty()) {
    loop_.activate(*this);
    poller_.watch_polled(epoll_.get());
    set_timer(host_timer_, silence_check_period(options_.host_timeout));
  }
  connected_.push_back(peer);
  watch(peer, EPOLL_CTL_ADD);
  with.writer.flush(with.socket.get());
  note_room(peer);
}

void TcpTransport::on_monitor(uint64_t id, Fd socket) {
  const PeerId peer = peer_with_id(id);
  const bool wanted = connected(peer) && !link(peer).monitor;
  if (!wanted || link(peer).ends_with_reset) reset_on_close(socket);
  if (wanted) link(peer).monitor = std::move(socket);
}

void TcpTransport::end_with_reset(PeerId peer, bool on) {
  Link& with = link(peer);
  with.ends_with_reset = on;
  reset_on_close(with.socket, on);
  reset_on_close(with.monitor, on);
}

void TcpTransport::on_not_connected(uint64_t id, Loss loss, const std::string& detail) {
  const PeerId peer = peer_with_id(id);
  link(peer).state = State::idle;
  link(peer).writer = {};
  receiver_->on_lost(peer, loss, detail);
}

void TcpTransport::drop(PeerId peer, Loss loss, const std::string& detail) {
  Link& with = link(peer);
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, with.socket.get(), nullptr);
  end_with_reset(peer, true);
  if (with.blocked) --blocked_links_;
  with = {.endpoint = {with.endpoint.id}, .state = State::lost};
  std::erase(connected_, peer);
  if (connected_.empty()) {
    poller_.unwatch_polled(epoll_.get());
    set_timer(host_timer_, Duration::zero());
  }
  receiver_->on_lost(peer, loss, detail);
}

void TcpTransport::on_reset(PeerId peer) {
  Link& with = link(peer);
  if (!with.monitor) return drop(peer, Loss::reset, kReset);
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, with.socket.get(), nullptr);
  if (with.blocked) --blocked_links_;
  Fd monitor = std::move(with.monitor);
  reset_on_close(monitor);
  with = {.endpoint = {with.endpoint.id}, .state = State::reset};
  with.socket = std::move(monitor);
  with.reset_at = loop_.now();
  probe_soon(with.socket);
  watch(peer, EPOLL_CTL_ADD);
}

void TcpTransport::watch(PeerId peer, int operation) {
  const Link& with = link(peer);
  epoll_event event{.events = with.blocked ? EPOLLIN | EPOLLOUT : EPOLLIN,
                    .data = {.u32 = static_cast<uint32_t>(peer)}};
  ::epoll_ctl(epoll_.get(), operation, with.socket.get(), &event);
}

// Follows every write.
void TcpTransport::note_room(PeerId peer) {
  Link& to = link(peer);
  if (to.blocked == (to.writer.queued_bytes() != 0)) return;
  to.blocked = !to.blocked;
  blocked_links_ += to.blocked ? 1 : -1;
  watch(peer, EPOLL_CTL_MOD);
}

void TcpTransport::send(PeerId peer, Pieces message, Urgency /*urgency*/) {
  Link& to = link(peer);
  if (to.state == State::idle || to.state > State::connected) return;
  flushed_.store(false, std::memory_order_relaxed);
  if (to.state == State::connecting || to.blocked) {
    loop_.activate(*this);
    return to.writer.queue(message);
  }
  if (to.writer.queued_bytes() + total_bytes(message) > kGatherBytes) {
    to.writer.write(to.socket.get(), message);
    return note_room(peer);
  }
  to.writer.queue(message);
  if (std::exchange(to.gathering, true)) return;
  if (gathering_.empty()) loop_.flush_later(*this);
  gathering_.push_back(peer);
}

void TcpTransport::flush() {
  for (const PeerId peer : gathering_) {
    Link& to = link(peer);
    if (!std::exchange(to.gathering, false)) continue;
    to.writer.flush(to.socket.get());
    note_room(peer);
  }
  gathering_.clear();
}

bool TcpTransport::has_room(PeerId peer, size_t /*size_bytes*/) {
  return connected(peer) && !link(peer).blocked;
}

bool TcpTransport::read(PeerId peer) {
  Link& from = link(peer);
  const std::span<std::byte> space = from.reader.space(spares_);
  const ssize_t received = ::recv(from.socket.get(), space.data(), space.size(), 0);
  const int error = received < 0 ? errno : 0;
  if (error == EAGAIN || error == EINTR) {
    from.reader.rest(spares_);
    return false;
  }
  if (received <= 0) {
    const int cause = error != 0 ? error : from.writer.error();
    if (cause == 0) {
      drop(peer, Loss::ended, "");
    } else if (cause == ECONNRESET || cause == EPIPE) {
      on_reset(peer);
    } else {
      drop(peer, Loss::unreachable,
           cause == ETIMEDOUT ? describe_silence(options_.host_timeout)
                              : std::generic_category().message(cause));
    }
  } else {
    try {
      from.reader.add(received);
      while (const std::optional<Bytes> message = from.reader.next()) {
        receiver_->on_message(peer, *message);
      }
      from.reader.rest(spares_);
    } catch (const Error& failure) {
      drop(peer, Loss::unreachable, Failure::from(failure).text);
    }
  }
  return true;
}

bool TcpTransport::poll() {
  bool progressed = false;
  if (flush_awaited_.load(std::memory_order_relaxed) && !flushed_ && all_delivered()) {
    flush_awaited_ = false;
    flushed_ = progressed = true;
  }
  if (connected_.empty()) return progressed;
  // Asking first would be a second system call for each message.
  if (connected_.size() == 1 && blocked_links_ == 0) return read(connected_[0]) || progressed;
  std::array<epoll_event, 16> events;
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (int i = 0; i < count; ++i) {
    const PeerId peer{events[i].data.u32};
    if ((events[i].events & ~EPOLLOUT) != 0) progressed |= read(peer);
    if ((events[i].events & EPOLLOUT) != 0 && connected(peer)) {
      progressed |= link(peer).writer.flush(link(peer).socket.get());
      note_room(peer);
    }
  }
  return progressed;
}

Topics TcpTransport::topics() const {
  if (connected_.empty() && flushed_.load(std::memory_order_relaxed)) return 0;
  return kUrgentTopic | (blocked_links_ != 0 ? kMessageTopic : 0);
}

void TcpTransport::check_hosts() {
  if (!take_timer(host_timer_)) return;
  const Time now = loop_.now();
  const Seconds limit = silence_limit(options_.host_timeout);
  for (const PeerId peer : std::vector(connected_)) {
    Link& with = link(peer);
    if (with.state == State::reset) {
      if (now - with.reset_at >= std::min(limit, kMonitorTime) && !read(peer)) {
        drop(peer, Loss::reset, kReset);
      }
      continue;
    }
    const bool silent = host_is_silent(with.socket, options_.host_timeout);
    if (!silent && !with.delivery.is_stuck(with.socket, now, options_.host_timeout)) continue;
    while (connected(peer) && read(peer)) continue;
    if (!connected(peer)) continue;
    drop(peer, Loss::unreachable,
         silent ? describe_silence(options_.host_timeout)
                : concat("its host answers, but no data has got through for ", describe(limit),
                         "; check the path's MTU"));
  }
}

bool TcpTransport::flushed() const {
  if (flushed_) return true;
  flush_awaited_ = true;
  return false;
}

// A socket that is closed discards what it has not delivered if anything more arrives for it.
bool TcpTransport::all_delivered() const {
  return std::ranges::all_of(links_, [](const Link& each) {
    return each.writer.queued_bytes() == 0 && (!each.socket || all_acknowledged(each.socket));
  });
}

}  // namespace plait
