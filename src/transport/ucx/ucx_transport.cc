// Ordered, proven connections on top of UCX's active messages.
//
// Each side sends the other one hello: when asked to connect, or when the other's comes. Messages
// leave only after the other's hello, and are numbered, since UCX keeps no order. The last is an
// `end`, or a `reset` if that must not pass for the end of the process. The other side answers it.

#include "transport/ucx/ucx_transport.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <filesystem>
#include <unordered_map>

#include "base/failure.h"
#include "transport/ucx/packets.h"
#include "transport/ucx/worker.h"

namespace plait {
namespace ucx {
namespace {

using Packet = std::vector<std::byte>;

// How much may wait for UCX, for each peer, before bulk senders are told to pause.
constexpr size_t kRoomBytes = 512 << 10;
// How long close() waits to hear that its last messages have arrived.
constexpr Duration kLinger = std::chrono::milliseconds(500);
// Bounds the reading of a failed peer's last messages, while other peers keep sending.
constexpr int kStepsAfterFailure = 1000;

class UcxTransport final : public RemoteTransport, private Loop::Client, private Worker::Owner {
 public:
  UcxTransport(Loop& loop, Poller& poller, const RemoteOptions& options)
      : loop_(loop), poller_(poller), key_(options.key) {
    worker_.emplace(static_cast<Worker::Owner&>(*this), options.host_timeout);
    address_ = address_text(worker_->address());
    poller_.watch_polled(worker_->fd(), [this] {
      if (!worker_->arm() || !arrivals_.empty()) poller_.wake();
    });
    loop_.activate(*this);
  }
  ~UcxTransport() override { close(); }

  void set_receiver(Receiver& receiver) override { receiver_ = &receiver; }
  const std::string& address() const override { return address_; }
  PeerId peer(const std::string& address) override;
  void connect(PeerId peer) override;
  bool connected(PeerId peer) const override { return link(peer).state == State::connected; }
  void send(PeerId peer, Pieces message, Urgency urgency) override;
  bool has_room(PeerId peer, size_t /*size_bytes*/) override {
    return connected(peer) && link(peer).endpoint.pending_bytes < kRoomBytes;
  }
  void end_with_reset(PeerId peer, bool on) override { link(peer).ends_with_reset = on; }
  bool flushed() const override { return flushed_; }
  void close() override;

 private:
  enum class State : uint8_t { idle, connecting, connected, lost };
  struct Link {
    Packet address;
    State state = State::idle;
    Worker::Endpoint endpoint = {};
    uint64_t own_pass = 0;
    uint64_t their_pass = 0;
    uint32_t sent = 0;
    uint32_t received = 0;
    bool ends_with_reset = false;
    std::vector<Packet> unsent = {};                  // Until it is connected.
    std::unordered_map<uint32_t, Packet> early = {};  // By number.
  };

  bool poll() override;
  Topics topics() const override { return kUrgentTopic | (flushed_ ? 0 : kMessageTopic); }
  void on_packet(Bytes packet, ucp_ep_h sender) override;

  Link& link(PeerId peer) { return links_[static_cast<size_t>(peer)]; }
  const Link& link(PeerId peer) const { return links_[static_cast<size_t>(peer)]; }
  void transmit(Link& to, Head::Kind kind, Pieces body) {
    worker_->send(to.endpoint, bytes_of(Head{to.their_pass, to.sent++, kind}), body);
  }
  void read_arrivals();
  void on_hello(uint64_t pass, Bytes address);
  void deliver(PeerId peer, const Packet& packet);
  void deliver_early(PeerId peer);
  void report_failures();
  void drop(PeerId peer, Loss loss, const std::string& detail);
  void linger();

  Loop& loop_;
  Poller& poller_;
  const Key key_;
  std::string address_;
  Receiver* receiver_ = nullptr;  // Null while closing.

  std::deque<Link> links_;  // By PeerId.
  std::unordered_map<std::string, PeerId> ids_;
  std::unordered_map<uint64_t, PeerId> passes_;
  std::vector<Packet> arrivals_;  // From those who know a pass or the key.
  size_t unsent_ = 0;
  std::atomic<bool> flushed_{true};
  std::optional<Worker> worker_;  // Until closed.
};

PeerId UcxTransport::peer(const std::string& address) {
  if (const auto known = ids_.find(address); known != ids_.end()) return known->second;
  links_.push_back({parse_address(address)});
  return ids_[address] = static_cast<PeerId>(links_.size() - 1);
}

void UcxTransport::connect(PeerId peer) {
  Link& to = link(peer);
  if (!worker_ || to.state != State::idle) return;
  to.state = State::connecting;
  to.own_pass = random_value<uint64_t>();
  passes_[to.own_pass] = peer;
  worker_->open(to.endpoint, to.address);
  const Packet hello = write_hello(key_, to.own_pass, worker_->address(), to.address);
  worker_->send(to.endpoint, bytes_of(Head{to.own_pass, 0, Head::Kind::hello}),
                std::array{Bytes(hello)}, true);
  poller_.wake();  // UCX has work now that its descriptor may not announce.
}

void UcxTransport::send(PeerId peer, Pieces message, Urgency /*urgency*/) {
  Link& to = link(peer);
  if (to.state == State::connected) {
    transmit(to, Head::Kind::message, message);
    if (worker_->idle()) return;
  } else if (to.state == State::connecting) {
    Packet& copy = to.unsent.emplace_back();
    for (const Bytes piece : message) copy.insert(copy.end(), piece.begin(), piece.end());
    ++unsent_;
  } else {
    return;
  }
  flushed_ = false;
}

// Only keeps the packet, since the receiver may do what UCX forbids inside its callbacks.
void UcxTransport::on_packet(Bytes packet, ucp_ep_h sender) {
  const std::optional<Head> head = Head::read(packet);
  if (!head || (receiver_ == nullptr && head->kind == Head::Kind::hello)) return;
  const bool is_hello = head->kind == Head::Kind::hello;
  if (is_hello ? read_hello(key_, head->pass, packet.subspan(sizeof(Head)), worker_->address())
                     .has_value()
               : passes_.contains(head->pass)) {
    arrivals_.emplace_back(packet.begin(), packet.end());
  } else if (is_hello && sender != nullptr) {
    worker_->reply(sender, bytes_of(Head{head->pass, 0, Head::Kind::refusal}));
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
  const bool flushed = unsent_ == 0 && worker_->idle();
  if (flushed != flushed_.load(std::memory_order_relaxed)) flushed_ = flushed;
  return progressed;
}

void UcxTransport::read_arrivals() {
  if (arrivals_.empty()) return;
  for (Packet& packet : std::exchange(arrivals_, {})) {
    const auto head = Reader(packet).get<Head>();
    if (head.kind == Head::Kind::hello) {
      on_hello(head.pass, Bytes(packet).subspan(sizeof(Head) + sizeof(Digest)));
      continue;
    }
    const auto known = passes_.find(head.pass);
    if (known == passes_.end()) continue;
    const PeerId peer = known->second;
    Link& from = link(peer);
    if (head.kind == Head::Kind::refusal) {
      if (from.state != State::connecting) continue;
      drop(peer, Loss::never_connected, kOtherKey);
    } else if (from.state == State::connected && head.number == from.received) {
      deliver(peer, packet);
      deliver_early(peer);
    } else {
      from.early.emplace(head.number, std::move(packet));
    }
  }
}

void UcxTransport::on_hello(uint64_t pass, Bytes address) {
  if (receiver_ == nullptr) return;
  const PeerId caller = peer(address_text(address));
  connect(caller);
  Link& from = link(caller);
  if (from.state != State::connecting) return;
  from.state = State::connected;
  from.their_pass = pass;
  unsent_ -= from.unsent.size();
  for (const Packet& message : std::exchange(from.unsent, {})) {
    transmit(from, Head::Kind::message, std::array{Bytes(message)});
  }
  deliver_early(caller);
}

void UcxTransport::deliver(PeerId peer, const Packet& packet) {
  ++link(peer).received;
  const Head::Kind kind = Reader(packet).get<Head>().kind;
  if (kind == Head::Kind::end) return drop(peer, Loss::ended, "");
  if (kind == Head::Kind::reset) return drop(peer, Loss::reset, "the connection was reset");
  if (receiver_ == nullptr) return;
  try {
    receiver_->on_message(peer, Bytes(packet).subspan(sizeof(Head)));
  } catch (const Error& error) {
    drop(peer, Loss::unreachable, Failure::from(error).text);
  }
}

void UcxTransport::deliver_early(PeerId peer) {
  while (!link(peer).early.empty()) {
    const auto next = link(peer).early.extract(link(peer).received);
    if (!next) return;
    deliver(peer, next.mapped());
  }
}

void UcxTransport::report_failures() {
  for (size_t index = 0; index < links_.size(); ++index) {
    Link& failed = links_[index];
    const ucs_status_t status = failed.endpoint.failure;
    if (status == UCS_OK) continue;
    worker_->close(failed.endpoint);
    if (failed.state == State::lost) continue;
    // A firewall can cause each of these, so none proves that the process has ended.
    const bool refused = status == UCS_ERR_CONNECTION_RESET || status == UCS_ERR_NOT_CONNECTED ||
                         status == UCS_ERR_REJECTED;
    const Loss refusal = failed.state == State::connected ? Loss::reset : Loss::never_connected;
    drop(static_cast<PeerId>(index), refused ? refusal : Loss::unreachable,
         concat("UCX: ", worker_->describe(status)));
  }
}

// The endpoint of a peer that was connected stays, to carry the reset, until it fails in turn.
void UcxTransport::drop(PeerId peer, Loss loss, const std::string& detail) {
  Link& dropped = link(peer);
  if (dropped.state != State::connected) {
    worker_->close(dropped.endpoint);
  } else if (receiver_ != nullptr) {
    transmit(dropped, Head::Kind::reset, {});
  }
  dropped.state = loss == Loss::never_connected ? State::idle : State::lost;
  passes_.erase(dropped.own_pass);
  unsent_ -= std::exchange(dropped.unsent, {}).size();
  dropped.early.clear();
  if (receiver_ != nullptr) receiver_->on_lost(peer, loss, detail);
}

// UCX lives in this process, so what it has taken may not have arrived yet.
void UcxTransport::linger() {
  for (Link& to : links_) {
    if (to.state != State::connected) continue;
    transmit(to, to.ends_with_reset ? Head::Kind::reset : Head::Kind::end, {});
  }
  const Time deadline = loop_.now() + kLinger;
  while (std::ranges::count(links_, State::connected, &Link::state) != 0 &&
         loop_.now() < deadline) {
    pollfd events{.fd = worker_->fd(), .events = POLLIN, .revents = 0};
    if (!poll() && worker_->arm()) ::poll(&events, 1, 10);
  }
}

void UcxTransport::close() {
  if (!worker_) return;
  loop_.remove(*this);
  poller_.unwatch_polled(worker_->fd());
  receiver_ = nullptr;
  linger();
  for (Link& to : links_) {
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
