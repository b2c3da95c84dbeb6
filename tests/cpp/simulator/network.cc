// The simulated transport. A message is a packet in the receiver's inbox, with a time of arrival.
// Cuts and crashes drop packets, and end connections with the cause that a real transport would
// give.

#include "simulator/network.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/failure.h"
#include "cluster/protocol.h"

namespace plait::sim {
namespace {

// For events that a real process learns of from a file descriptor. They wake the loop's thread
// whatever topics it waits for.
constexpr Topics kDescriptor = kAllTopics;
// Small, like the sizes at which the simulator's collectives change their algorithm.
constexpr size_t kLargePacketBytes = 128;

class SimWindow final : public Window {
 public:
  SimWindow(std::shared_ptr<std::byte> memory, SimProcess& self, std::vector<SimProcess*> others,
            bool may_read)
      : memory_(std::move(memory)), self_(self), others_(std::move(others)), may_read_(may_read) {}

  std::byte* data() override { return memory_.get(); }
  void notify_others(Topics topics) override {
    self_.timeline().note(self_.id(), "notifies a window");
    for (SimProcess* other : others_) other->notify(topics);
  }
  SharedBuffer locate(const void* data, size_t size_bytes) override {
    return self_.memory().locate(data, size_bytes);
  }
  std::shared_ptr<std::byte> map(size_t /*other*/, const SharedBuffer& buffer) override {
    return {memory_, Memory::map(buffer)};
  }
  bool read(size_t other, uint64_t address, std::span<std::byte> to) override {
    if (!may_read_ || others_.at(other)->ended()) return false;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): all simulated processes have one address space.
    if (!to.empty()) std::memcpy(to.data(), reinterpret_cast<const void*>(address), to.size());
    return true;
  }
  void revoke(void* data, size_t size_bytes) override { self_.memory().revoke(data, size_bytes); }
  size_t page_bytes() const override { return Memory::kPageBytes; }

 private:
  const std::shared_ptr<std::byte> memory_;
  SimProcess& self_;
  const std::vector<SimProcess*> others_;
  const bool may_read_;
};

// calloc() leaves large windows untouched until they are used.
std::shared_ptr<std::byte> zeroed_window(size_t size_bytes) {
  constexpr size_t kAlignment = 4096;
  const std::shared_ptr<void> block(std::calloc(size_bytes + kAlignment, 1), std::free);
  const uintptr_t start = address_of(block.get());
  return {block, static_cast<std::byte*>(block.get()) + (round_up(start, kAlignment) - start)};
}

void damage(std::vector<std::byte>& message, Random& random) {
  const size_t place = random.below(std::min(message.size(), random.pick<size_t>({48, 1024})));
  if (random.one_in(4)) return message.resize(random.one_in(2) ? place : message.size() + place);
  message[place] = static_cast<std::byte>(random.pick({0, 1, 2, 0x7f, 0xff, random.below(32)}));
}

uint64_t kind_of(Bytes message) {
  if (message.size() < sizeof(Envelope)) return 0;
  return static_cast<uint64_t>(Reader(message).get<Envelope>().kind);
}

}  // namespace

PeerId Network::id_of(const std::string& address) {
  const auto [entry, added] = ids_.try_emplace(address, static_cast<PeerId>(listeners_.size()));
  if (added) listeners_.push_back(nullptr);
  return entry->second;
}

SimTransport& Network::start(int id, uint64_t host, const std::string& address) {
  SimProcess& process = processes_.emplace_back(timeline_, id, host, options_.wake_delay);
  SimTransport& transport = transports_.emplace_back(*this, process, address);
  listeners_[static_cast<size_t>(transport.id_)] = &transport;
  return transport;
}

void Network::cut(SimTransport& a, SimTransport& b, Cut cut) {
  timeline_.note(a.process().id(), "is cut from (peer, how)",
                 {static_cast<uint64_t>(b.process().id()), static_cast<uint64_t>(cut)});
  if (cut == Cut::large_packets) {
    cuts_.try_emplace({a.id_, b.id_}, cut);
    return;
  }
  cuts_.insert_or_assign({a.id_, b.id_}, cut);
  if (cut != Cut::one_way) cuts_.insert_or_assign({b.id_, a.id_}, cut);
  if (SimTransport::Connection* const connection = a.find(b.id_)) a.apply_cut(*connection, cut);
  SimTransport::Connection* const back = b.find(a.id_);
  if (back == nullptr) return;
  if (cut != Cut::one_way) return b.apply_cut(*back, cut);
  // `a` still sends for a while, so `b` notices the cut later than `a` does.
  b.fail_after(*back, DisconnectCause::unreachable,
               b.time_to_notice() + timeline_.random().up_to(options_.keepalive));
}

std::optional<Cut> Network::cut_before(PeerId receiver, PeerId sender) const {
  const auto found = cuts_.find({receiver, sender});
  return found == cuts_.end() ? std::nullopt : std::optional(found->second);
}

SimTransport::SimTransport(Network& network, SimProcess& process, std::string address)
    : network_(network),
      process_(process),
      address_(std::move(address)),
      id_(network.id_of(address_)) {
  const Loop::Lock access(process_.loop());
  process_.loop().activate(*this);
}

PeerId SimTransport::peer(const std::string& address) { return network_.id_of(address); }

SimTransport::Connection* SimTransport::find(PeerId peer) const {
  const auto found = connections_.find(peer);
  return found == connections_.end() ? nullptr : found->second;
}

SimTransport::Connection& SimTransport::add_connection(PeerId peer, bool remote) {
  return *(connections_[peer] = &all_connections_.emplace_back(Connection{*this, peer, remote}));
}

SimTransport::Connection& SimTransport::use(PeerId peer) {
  if (find(peer) == nullptr || !find(peer)->lost) connect(peer);
  return *find(peer);
}

void SimTransport::connect(PeerId peer) {
  Connection* const old = find(peer);
  if (old != nullptr) old->wanted = true;
  if (closed_ || (old != nullptr && (!old->lost || old->connected))) return;
  SimTransport* const other = network_.at(peer);
  Connection& connection =
      add_connection(peer, other == nullptr || other->process_.host() != process_.host());
  connection.dialled = connection.wanted = true;
  for (const std::optional<Cut> cut :
       {network_.cut_before(peer, id_), network_.cut_before(id_, peer)}) {
    if (cut && cut != Cut::large_packets) return apply_cut(connection, *cut);
  }
  if (other == nullptr || other->closed_)
    return post(connection, {Packet::Kind::disconnect}, kDescriptor);
  connection.far_end = &other->add_connection(id_, connection.remote);
  connection.far_end->far_end = &connection;
  post(*connection.far_end, {Packet::Kind::hello}, kDescriptor);
}

bool SimTransport::connected(PeerId peer) const {
  const Connection* const connection = find(peer);
  return !closed_ && connection != nullptr && connection->connected && !connection->lost;
}

void SimTransport::post(Connection& to, Packet packet, Topics topics, Duration extra_delay) {
  if (to.blocked && packet.kind != Packet::Kind::disconnect) return;
  if (packet.bytes.size() > kLargePacketBytes &&
      network_.cut_before(to.owner.id_, id_) == Cut::large_packets) {
    to.blocked = to.stalled = true;
    return fail_after(*to.far_end, DisconnectCause::unreachable, time_to_notice());
  }
  Timeline& timeline = network_.timeline();
  const NetworkOptions& options = network_.options();
  Time arrival = timeline.now() + extra_delay;
  if (to.remote) arrival += options.latency + timeline.random().up_to(options.jitter);
  if (!to.inbox.empty()) arrival = std::max(arrival, to.inbox.back().arrival);
  packet.arrival = arrival;
  to.inbox_bytes += packet.bytes.size();
  to.inbox.push_back(std::move(packet));
  const auto announce = [&to, topics] {
    if (!std::exchange(to.listed, true)) to.owner.ready_.push_back(&to);
    if (topics == kDescriptor || to.remote) return to.owner.process_.wake();
    to.owner.process_.notify(topics);
  };
  if (arrival == timeline.now()) return announce();
  timeline.at(arrival, announce);
}

void SimTransport::send(PeerId peer, ByteSpans message, Urgency urgency) {
  if (sends_until_crash_ && (*sends_until_crash_)-- == 0) crash();
  if (closed_) return;
  Packet packet{Packet::Kind::message};
  for (const Bytes piece : message) {
    packet.bytes.insert(packet.bytes.end(), piece.begin(), piece.end());
  }
  if (packet.bytes.size() > kMaxMessageBytes || peer == id_) {
    return network_.violations_.push_back(str_format(
        "{} sent {} bytes{}", address_, packet.bytes.size(), peer == id_ ? " to itself" : ""));
  }
  Random& random = network_.timeline().random();
  const int odds = network_.options().damage_odds;
  if (odds != 0 && random.one_in(odds)) damage(packet.bytes, random);
  Connection& connection = use(peer);
  if (connection.lost) return;
  if (connection.remote) {
    ++traffic_.messages_sent;
    traffic_.bytes_sent += packet.bytes.size();
  }
  if (connection.far_end == nullptr) return;
  if (connection.remote && !connection.connected)
    return connection.unsent.push_back(std::move(packet));
  const bool urgent =
      urgency == Urgency::urgent ||
      connection.far_end->inbox_bytes + packet.bytes.size() > network_.options().room_bytes;
  post(*connection.far_end, std::move(packet),
       urgent ? kUrgentTopic | kMessageTopic : kMessageTopic);
}

// Each process reports a different time, as real measurements differ.
Duration SimTransport::round_trip(PeerId peer) const {
  const Connection* const connection = find(peer);
  if (connection == nullptr || !connection->remote) return {};
  return 2 * network_.options().latency + network_.options().jitter * (traffic_.messages_sent % 32);
}

bool SimTransport::has_room(PeerId peer, size_t size_bytes) {
  if (closed_) return false;
  Connection& connection = use(peer);
  if (connection.far_end == nullptr || (connection.remote && !connection.connected)) return false;
  const size_t unread = connection.far_end->inbox_bytes;
  if (unread == 0 || unread + size_bytes <= network_.options().room_bytes) return true;
  connection.wants_room = true;
  return false;
}

bool SimTransport::flushed() const {
  return std::ranges::all_of(all_connections_, [](const Connection& connection) {
    return connection.lost || connection.unsent.empty();
  });
}

// Reads connections in random order. Now and then it returns after a message, so that the loop's
// other clients run between two messages.
bool SimTransport::poll() {
  Timeline& timeline = network_.timeline();
  bool progressed = false;
  bool delivered = false;
  while (!ready_.empty() && !closed_ && !(delivered && timeline.random().one_in(4))) {
    const size_t index = timeline.random().below(ready_.size());
    Connection& connection = *ready_[index];
    if (connection.readable(timeline.now())) {
      delivered = !connection.lost && connection.inbox.front().kind == Packet::Kind::message;
      receive(connection);
      progressed = true;
    } else {
      connection.listed = false;
      ready_[index] = ready_.back();
      ready_.pop_back();
    }
  }
  return progressed;
}

void SimTransport::receive(Connection& connection) {
  const Packet packet = std::move(connection.inbox.front());
  connection.inbox.pop_front();
  connection.inbox_bytes -= packet.bytes.size();
  if (connection.far_end != nullptr && std::exchange(connection.far_end->wants_room, false)) {
    connection.far_end->owner.process_.notify(kMessageTopic);
  }
  if (connection.lost) return;
  if (packet.kind == Packet::Kind::disconnect) {
    if (!connection.connected && !connection.wanted) {
      connection.lost = true;
      if (find(connection.peer) == &connection) connections_.erase(connection.peer);
      return;
    }
    if (packet.cause == DisconnectCause::unreachable)
      return lose(connection, packet.cause, "no answer");
    return connection.connected
               ? lose(connection, packet.cause, "")
               : lose(connection, DisconnectCause::never_connected, "connection refused");
  }
  if (!std::exchange(connection.connected, true)) {
    if (connection.remote) ++traffic_.connections;
    if (connection.far_end == nullptr) connection.unsent.clear();
    if (connection.far_end != nullptr && !connection.dialled)
      post(*connection.far_end, {Packet::Kind::hello}, kDescriptor);
    for (Packet& queued : std::exchange(connection.unsent, {})) {
      post(*connection.far_end, std::move(queued), kDescriptor);
    }
  }
  if (packet.kind == Packet::Kind::hello) return;
  if (connection.remote) ++traffic_.messages_received;
  network_.timeline().note(process_.id(), "receives (from, kind, bytes)",
                           {static_cast<uint64_t>(network_.at(connection.peer)->process_.id()),
                            kind_of(packet.bytes), packet.bytes.size()});
  try {
    receiver_->on_message(connection.peer, packet.bytes);
  } catch (const Error& error) {
    network_.violations_.push_back(
        str_format("{} refused a message of kind {} from {}: {}", address_, kind_of(packet.bytes),
                   network_.at(connection.peer)->address_, error.what()));
    lose(connection, DisconnectCause::unreachable, Failure::from(error).text);
  }
}

void SimTransport::lose(Connection& connection, DisconnectCause cause, const std::string& detail) {
  const SimTransport* const other = network_.at(connection.peer);
  network_.timeline().note(process_.id(), "loses (peer, how)",
                           {static_cast<uint64_t>(other != nullptr ? other->process_.id() : 0),
                            static_cast<uint64_t>(cause)});
  disconnect(connection, connection.remote ? DisconnectCause::reset : DisconnectCause::ended);
  receiver_->on_lost(connection.peer, cause, detail);
}

void SimTransport::disconnect(Connection& connection, DisconnectCause cause) {
  connection.lost = true;
  Connection* const far_end = std::exchange(connection.far_end, nullptr);
  if (far_end == nullptr) return;
  far_end->far_end = nullptr;
  if (far_end->blocked && !far_end->stalled) return;
  Duration delay = network_.timeline().random().up_to(4 * network_.options().wake_delay);
  if (far_end->stalled && cause == DisconnectCause::ended) delay += time_to_notice();
  post(*far_end, {.kind = Packet::Kind::disconnect, .cause = cause}, kDescriptor, delay);
}

void SimTransport::block(Connection& connection) {
  connection.blocked = true;
  connection.stalled = false;
  const Time now = network_.timeline().now();
  while (!connection.inbox.empty() && connection.inbox.back().arrival > now)
    connection.inbox.pop_back();
}

void SimTransport::fail_after(Connection& connection, DisconnectCause cause, Duration delay) {
  network_.timeline().after(delay, [this, &connection, cause] {
    if (connection.lost) return;
    block(connection);
    post(connection, {.kind = Packet::Kind::disconnect, .cause = cause}, kDescriptor);
  });
}

Duration SimTransport::time_to_notice() const {
  const Duration keepalive = network_.options().keepalive;
  return keepalive - network_.timeline().random().up_to(keepalive / 4);
}

// A reset comes with the next packet, which on an idle connection is a keepalive probe.
void SimTransport::apply_cut(Connection& connection, Cut cut) {
  block(connection);
  if (cut != Cut::resets)
    return fail_after(connection, DisconnectCause::unreachable, time_to_notice());
  Random& random = network_.timeline().random();
  fail_after(
      connection, DisconnectCause::reset,
      connection.connected && random.one_in(2) ? time_to_notice() / 4 : network_.options().latency);
}

void SimTransport::close() {
  if (std::exchange(closed_, true)) return;
  for (Connection& connection : all_connections_) {
    disconnect(connection,
               reset_at_end_[connection.peer] ? DisconnectCause::reset : DisconnectCause::ended);
  }
  arrived_windows_.clear();
}

void SimTransport::crash() {
  if (closed_) return;
  Timeline& timeline = network_.timeline();
  timeline.note(process_.id(), "crashes");
  process_.end();
  for (const Connection& connection : all_connections_) {
    if (connection.far_end == nullptr) continue;
    std::deque<Packet>& sent = connection.far_end->inbox;
    while (!sent.empty() && sent.back().arrival > timeline.now() && timeline.random().one_in(2)) {
      sent.pop_back();
    }
  }
  close();
}

std::unique_ptr<Window> SimTransport::open_window(std::shared_ptr<std::byte> memory,
                                                  std::span<const PeerId> others) {
  std::vector<SimProcess*> processes;
  processes.reserve(others.size());
  for (const PeerId other : others) {
    if (network_.at(other) == nullptr) throw Error(address_ + " asks for a window with nobody");
    SimTransport& local_peer = *network_.at(other);
    if (local_peer.process_.host() != process_.host()) {
      throw Error(str_format("{} asks for a window with {}, which is on another host", address_,
                             local_peer.address_));
    }
    processes.push_back(&local_peer.process_);
  }
  return std::make_unique<SimWindow>(std::move(memory), process_, std::move(processes),
                                     network_.options().may_read_peers);
}

std::unique_ptr<Window> SimTransport::create_window(uint64_t key, std::span<const PeerId> others,
                                                    size_t size_bytes) {
  const std::shared_ptr<std::byte> memory = zeroed_window(size_bytes);
  std::unique_ptr<Window> window = open_window(memory, others);
  for (const PeerId other : others) {
    SimTransport& local_peer = *network_.at(other);
    if (!connected(other) || local_peer.declined_windows_.erase(key) != 0) continue;
    local_peer.arrived_windows_[key] = memory;
    local_peer.process_.wake();
  }
  return window;
}

std::unique_ptr<Window> SimTransport::claim_window(uint64_t key, PeerId /*creator*/,
                                                   std::span<const PeerId> others,
                                                   size_t /*size_bytes*/) {
  const auto arrived = arrived_windows_.extract(key);
  return arrived ? open_window(arrived.mapped(), others) : nullptr;
}

void SimTransport::decline_window(uint64_t key) {
  if (arrived_windows_.erase(key) == 0) declined_windows_.insert(key);
}

}  // namespace plait::sim
