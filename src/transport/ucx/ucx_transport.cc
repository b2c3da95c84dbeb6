// Ordered, authenticated connections on top of UCX's active messages. Callers hold the event loop's
// lock, which guards all state, but flushed() reads an atomic without it.
//
// Each side sends the other one signed hello: on connect(), or when the other's hello comes. A
// hello holds a random cookie, which the other side puts in all later packets to identify itself.
// A hello with a wrong signature is answered with a `refusal`. Messages leave only after the
// other's hello, and are numbered, since UCX keeps no order.
//
// The last packet is an `end` or a `reset`, and the peer confirms it with a `reset`. An `end` tells
// the peer that this process has ended. A `reset` leaves that open. It is sent when this process
// drops the peer and lives on, and when it closes while end_with_reset() is on (see transport.h).

#include "transport/ucx/ucx_transport.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <filesystem>
#include <unordered_map>

#include "base/failure.h"
#include "base/random.h"
#include "transport/ucx/packets.h"
#include "transport/ucx/worker.h"

namespace plait {
namespace ucx {
namespace {

using Packet = std::vector<std::byte>;
using Kind = PacketHeader::Kind;

// How much may wait for UCX, for each peer, before bulk senders are told to pause.
constexpr size_t kMaxPendingBytes = 512 << 10;
// How long close() waits for the peers to confirm its last packets.
constexpr Duration kLinger = std::chrono::milliseconds(500);
// When an endpoint fails, poll() first runs UCX until it is idle, to deliver that peer's last
// messages before on_lost(). Other peers may keep UCX busy for ever, so it stops after this many
// calls of progress().
constexpr int kStepsAfterFailure = 1000;

class UcxTransport final : public RemoteTransport, private Loop::Pollable {
 public:
  UcxTransport(Loop& loop, Poller& poller, const RemoteOptions& options)
      : loop_(loop), poller_(poller), key_(options.key) {
    worker_.emplace(std::bind_front(&UcxTransport::on_packet, this), options.host_timeout);
    address_ = address_text(worker_->address());
    // The loop's thread wakes and polls when UCX's descriptor is readable. The callback runs before
    // a thread sleeps: it arms the descriptor, or wakes the loop's thread if work is waiting.
    poller_.watch_polled(worker_->fd(), [this] {
      if (!worker_->arm() || !arrivals_.empty()) poller_.wake();
    });
    loop_.activate(*this);
  }
  ~UcxTransport() override { close(); }

  const std::string& address() const override { return address_; }
  PeerId peer(const std::string& address) override;
  void connect(PeerId peer) override;
  bool connected(PeerId peer) const override { return connection(peer).state == State::connected; }
  void send(PeerId peer, ByteSpans message, Urgency urgency) override;
  bool has_room(PeerId peer, size_t /*size_bytes*/) override {
    return connected(peer) && connection(peer).endpoint.pending_bytes < kMaxPendingBytes;
  }
  void end_with_reset(PeerId peer, bool on) override { connection(peer).ends_with_reset = on; }
  bool flushed() const override { return flushed_; }
  void close() override;

 private:
  enum class State : uint8_t { idle, connecting, connected, lost };
  struct Connection {
    Packet address;
    State state = State::idle;
    Worker::Endpoint endpoint = {};
    uint64_t own_cookie = 0;   // Picked here. The peer's packets carry it.
    uint64_t peer_cookie = 0;  // Picked by the peer. Packets to the peer carry it.
    uint32_t sent = 0;         // The number of the next packet to send.
    uint32_t received = 0;     // The number of the next packet to deliver.
    bool ends_with_reset = false;
    std::vector<Packet> unsent = {};                         // Until the peer's hello has come.
    std::unordered_map<uint32_t, Packet> out_of_order = {};  // By number.
  };

  bool poll() override;
  // The kinds of wake-up (base/doorbell.h) that the loop waits for on this transport's behalf:
  // always urgent messages, and room to send while sends are pending.
  Topics topics() const override { return kUrgentTopic | (flushed_ ? 0 : kMessageTopic); }
  void on_packet(Bytes packet, ucp_ep_h sender);

  Connection& connection(PeerId peer) { return connections_[static_cast<size_t>(peer)]; }
  const Connection& connection(PeerId peer) const {
    return connections_[static_cast<size_t>(peer)];
  }
  void transmit(Connection& to, Kind kind, ByteSpans body) {
    worker_->send(to.endpoint, bytes_of(PacketHeader{to.peer_cookie, to.sent++, kind}), body);
  }
  void read_arrivals();
  void on_hello(uint64_t cookie, Bytes address);
  void deliver(PeerId peer, const Packet& packet);
  void deliver_reordered(PeerId peer);
  void report_failures();
  void drop(PeerId peer, DisconnectCause cause, const std::string& detail);
  void linger();

  Loop& loop_;
  Poller& poller_;
  const JobKey key_;
  std::string address_;

  std::deque<Connection> connections_;            // By PeerId.
  std::unordered_map<std::string, PeerId> ids_;   // By address.
  std::unordered_map<uint64_t, PeerId> cookies_;  // By Connection::own_cookie.
  std::vector<Packet> arrivals_;  // Authenticated packets that poll() has yet to handle.
  size_t unsent_count_ = 0;       // Over all connections.
  std::atomic<bool> flushed_{true};
  std::optional<Worker> worker_;  // Until closed.
};

PeerId UcxTransport::peer(const std::string& address) {
  if (const auto known = ids_.find(address); known != ids_.end()) return known->second;
  connections_.push_back({parse_address(address)});
  return ids_[address] = static_cast<PeerId>(connections_.size() - 1);
}

void UcxTransport::connect(PeerId peer) {
  Connection& to = connection(peer);
  if (!worker_ || to.state != State::idle) return;
  to.state = State::connecting;
  to.own_cookie = random_value<uint64_t>();
  cookies_[to.own_cookie] = peer;
  worker_->open(to.endpoint, to.address);
  const Packet hello = write_hello(key_, to.own_cookie, worker_->address(), to.address);
  worker_->send(to.endpoint, bytes_of(PacketHeader{to.own_cookie, /*number=*/0, Kind::hello}),
                std::array{Bytes(hello)}, /*wants_reply=*/true);
  poller_.wake();  // UCX now has work that may not make its descriptor readable.
}

void UcxTransport::send(PeerId peer, ByteSpans message, Urgency /*urgency*/) {
  Connection& to = connection(peer);
  if (to.state == State::connected) {
    transmit(to, Kind::message, message);
    if (worker_->idle()) return;
  } else if (to.state == State::connecting) {
    to.unsent.push_back(concatenate(message));
    ++unsent_count_;
  } else {
    return;
  }
  flushed_ = false;
}

// Only checks and queues the packet, since the receiver may make calls that UCX forbids inside its
// callbacks. `receiver_`, inherited from Transport, is null before set_receiver() and from close()
// on.
void UcxTransport::on_packet(Bytes packet, ucp_ep_h sender) {
  const std::optional<PacketHeader> header = PacketHeader::read(packet);
  if (!header) return;
  if (header->kind != Kind::hello) {
    if (cookies_.contains(header->cookie)) arrivals_.emplace_back(packet.begin(), packet.end());
    return;
  }
  if (receiver_ == nullptr) return;
  if (read_hello(key_, header->cookie, packet.subspan(sizeof(PacketHeader)), worker_->address())) {
    arrivals_.emplace_back(packet.begin(), packet.end());
  } else if (sender != nullptr) {
    worker_->reply(sender, bytes_of(PacketHeader{header->cookie, /*number=*/0, Kind::refusal}));
  }
}

bool UcxTransport::poll() {
  bool progressed = worker_->progress() || !arrivals_.empty();
  read_arrivals();
  if (worker_->take_failures()) {
    for (int step = 0; step < kStepsAfterFailure && worker_->progress(); ++step) read_arrivals();
    report_failures();
    progressed = true;
  }
  const bool flushed = unsent_count_ == 0 && worker_->idle();
  if (flushed != flushed_.load(std::memory_order_relaxed)) flushed_ = flushed;
  return progressed;
}

void UcxTransport::read_arrivals() {
  if (arrivals_.empty()) return;
  for (Packet& packet : std::exchange(arrivals_, {})) {
    const auto header = Reader(packet).get<PacketHeader>();
    if (header.kind == Kind::hello) {
      on_hello(header.cookie, Bytes(packet).subspan(sizeof(PacketHeader) + sizeof(Digest)));
      continue;
    }
    const auto known = cookies_.find(header.cookie);
    if (known == cookies_.end()) continue;
    const PeerId peer = known->second;
    Connection& from = connection(peer);
    if (header.kind == Kind::refusal) {
      if (from.state != State::connecting) continue;
      drop(peer, DisconnectCause::never_connected, kWrongKeyDetail);
    } else if (from.state == State::connected && header.number == from.received) {
      deliver(peer, packet);
      deliver_reordered(peer);
    } else {
      from.out_of_order.emplace(header.number, std::move(packet));
    }
  }
}

void UcxTransport::on_hello(uint64_t cookie, Bytes address) {
  if (receiver_ == nullptr) return;
  const PeerId sender = peer(address_text(address));
  connect(sender);
  Connection& from = connection(sender);
  if (from.state != State::connecting) return;
  from.state = State::connected;
  from.peer_cookie = cookie;
  unsent_count_ -= from.unsent.size();
  for (const Packet& message : std::exchange(from.unsent, {})) {
    transmit(from, Kind::message, std::array{Bytes(message)});
  }
  deliver_reordered(sender);
}

void UcxTransport::deliver(PeerId peer, const Packet& packet) {
  ++connection(peer).received;
  const Kind kind = Reader(packet).get<PacketHeader>().kind;
  if (kind == Kind::end) return drop(peer, DisconnectCause::ended, "");
  if (kind == Kind::reset) return drop(peer, DisconnectCause::reset, kResetDetail);
  if (receiver_ == nullptr) return;
  try {
    receiver_->on_message(peer, Bytes(packet).subspan(sizeof(PacketHeader)));
  } catch (const Error& error) {
    drop(peer, DisconnectCause::unreachable, Failure::from(error).text);
  }
}

void UcxTransport::deliver_reordered(PeerId peer) {
  Connection& from = connection(peer);
  while (const auto next = from.out_of_order.extract(from.received)) deliver(peer, next.mapped());
}

void UcxTransport::report_failures() {
  for (size_t index = 0; index < connections_.size(); ++index) {
    Connection& failed = connections_[index];
    const ucs_status_t status = failed.endpoint.failure;
    if (status == UCS_OK) continue;
    worker_->close(failed.endpoint);
    if (failed.state == State::lost) continue;
    // A firewall can cause each of these, so none proves that the process has ended.
    const bool turned_down = status == UCS_ERR_CONNECTION_RESET ||
                             status == UCS_ERR_NOT_CONNECTED || status == UCS_ERR_REJECTED;
    const DisconnectCause cause = failed.state == State::connected
                                      ? DisconnectCause::reset
                                      : DisconnectCause::never_connected;
    drop(static_cast<PeerId>(index), turned_down ? cause : DisconnectCause::unreachable,
         str_format("UCX: {}", worker_->describe(status)));
  }
}

// Ends the connection and reports on_lost(). A connected peer is sent a `reset`, unless this
// transport is closing. The endpoint stays open to carry that packet, until it fails or close() is
// called.
void UcxTransport::drop(PeerId peer, DisconnectCause cause, const std::string& detail) {
  Connection& dropped = connection(peer);
  if (dropped.state != State::connected) {
    worker_->close(dropped.endpoint);
  } else if (receiver_ != nullptr) {
    transmit(dropped, Kind::reset, {});
  }
  dropped.state = cause == DisconnectCause::never_connected ? State::idle : State::lost;
  cookies_.erase(dropped.own_cookie);
  unsent_count_ -= std::exchange(dropped.unsent, {}).size();
  dropped.out_of_order.clear();
  if (receiver_ != nullptr) receiver_->on_lost(peer, cause, detail);
}

// Sends each peer a last packet, and waits up to kLinger for the answers. The kernel goes on
// sending a TCP socket's data after a process exits, but UCX runs inside the process. So even a
// send that UCX has completed may be lost at exit, and only the answer shows that it arrived.
void UcxTransport::linger() {
  for (Connection& to : connections_) {
    if (to.state != State::connected) continue;
    transmit(to, to.ends_with_reset ? Kind::reset : Kind::end, {});
  }
  const Time deadline = loop_.now() + kLinger;
  while (std::ranges::count(connections_, State::connected, &Connection::state) != 0 &&
         loop_.now() < deadline) {
    pollfd events{.fd = worker_->fd(), .events = POLLIN, .revents = 0};
    if (!poll() && worker_->arm()) ::poll(&events, 1, 10);
  }
}

void UcxTransport::close() {
  if (!worker_) return;
  loop_.remove(*this);
  poller_.unwatch_polled(worker_->fd());
  receiver_ = nullptr;  // Marks that the transport is closing: nothing more is delivered.
  linger();
  for (Connection& to : connections_) {
    worker_->close(to.endpoint);
    to.state = State::lost;
  }
  worker_.reset();
  flushed_ = true;
}

}  // namespace
}  // namespace ucx

std::optional<std::string> ucx_version() {
  try {
    return ucx::Library::get().ucp_get_version_string();
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool ucx_sees_rdma() {
  std::error_code error;
  if (std::filesystem::is_empty("/sys/class/infiniband", error) || error) return false;
  return ucx_version() && ucx::Worker::sees_rdma();
}

std::unique_ptr<RemoteTransport> open_ucx(Loop& loop, Poller& poller,
                                          const RemoteOptions& options) {
  return std::make_unique<ucx::UcxTransport>(loop, poller, options);
}

}  // namespace plait
