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

// For what a descriptor announces, which wakes the loop's thread whatever it waits for.
constexpr Topics kDescriptor = kAllTopics;
// Small, like the sizes at which the simulator's collectives change their algorithm.
constexpr size_t kLargePacketBytes = 128;

class SimWindow final : public Window {
 public:
  SimWindow(std::shared_ptr<std::byte> memory, SimProcess& self, std::vector<SimProcess*> others,
            bool may_read)
      : memory_(std::move(memory)), self_(self), others_(std::move(others)), may_read_(may_read) {}

  std::byte* data() override { return memory_.get(); }
  void ring_others(Topics topics) override {
    self_.timeline().note(self_.id(), "rings a window");
    for (SimProcess* other : others_) other->ring(topics);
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

SimTransport& Network::start(int id, uint64_t site, const std::string& address) {
  SimProcess& process = processes_.emplace_back(timeline_, id, site, options_.wake_delay);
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
  if (SimTransport::Link* const link = a.find(b.id_)) a.sever(*link, cut);
  SimTransport::Link* const back = b.find(a.id_);
  if (back == nullptr) return;
  if (cut != Cut::one_way) return b.sever(*back, cut);
  // What the deaf end still sends keeps it from falling silent for a while.
  b.fail_after(*back, Loss::unreachable,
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
  const Loop::Access access(process_.loop());
  process_.loop().activate(*this);
}

PeerId SimTransport::peer(const std::string& address) { return network_.id_of(address); }

SimTransport::Link* SimTransport::find(PeerId peer) const {
  const auto found = links_.find(peer);
  return found == links_.end() ? nullptr : found->second;
}

SimTransport::Link& SimTransport::add_link(PeerId peer, bool remote) {
  return *(links_[peer] = &all_links_.emplace_back(Link{*this, peer, remote}));
}

SimTransport::Link& SimTransport::use(PeerId peer) {
  if (find(peer) == nullptr || !find(peer)->lost) connect(peer);
  return *find(peer);
}

void SimTransport::connect(PeerId peer) {
  Link* const old = find(peer);
  if (old != nullptr) old->wanted = true;
  if (closed_ || (old != nullptr && (!old->lost || old->connected))) return;
  SimTransport* const other = network_.at(peer);
  Link& link = add_link(peer, other == nullptr || other->process_.site() != process_.site());
  link.dialled = link.wanted = true;
  for (const std::optional<Cut> cut :
       {network_.cut_before(peer, id_), network_.cut_before(id_, peer)}) {
    if (cut && cut != Cut::large_packets) return sever(link, *cut);
  }
  if (other == nullptr || other->closed_) return post(link, {Packet::Kind::loss}, kDescriptor);
  link.twin = &other->add_link(id_, link.remote);
  link.twin->twin = &link;
  post(*link.twin, {Packet::Kind::hello}, kDescriptor);
}

bool SimTransport::connected(PeerId peer) const {
  const Link* const link = find(peer);
  return !closed_ && link != nullptr && link->connected && !link->lost;
}

void SimTransport::post(Link& to, Packet packet, Topics topics, Duration extra_delay) {
  if (to.blocked && packet.kind != Packet::Kind::loss) return;
  if (packet.bytes.size() > kLargePacketBytes &&
      network_.cut_before(to.owner.id_, id_) == Cut::large_packets) {
    to.blocked = to.stalled = true;
    return fail_after(*to.twin, Loss::unreachable, time_to_notice());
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
    to.owner.process_.ring(topics);
  };
  if (arrival == timeline.now()) return announce();
  timeline.at(arrival, announce);
}

void SimTransport::send(PeerId peer, Pieces message, Urgency urgency) {
  if (sends_until_crash_ && (*sends_until_crash_)-- == 0) crash();
  if (closed_) return;
  Packet packet{Packet::Kind::message};
  for (const Bytes piece : message) {
    packet.bytes.insert(packet.bytes.end(), piece.begin(), piece.end());
  }
  if (packet.bytes.size() > kMaxMessageBytes || peer == id_) {
    return network_.complaints_.push_back(
        concat(address_, " sent ", packet.bytes.size(), " bytes", peer == id_ ? " to itself" : ""));
  }
  Random& random = network_.timeline().random();
  const int odds = network_.options().damage_odds;
  if (odds != 0 && random.one_in(odds)) damage(packet.bytes, random);
  Link& link = use(peer);
  if (link.lost) return;
  if (link.remote) {
    ++traffic_.messages_sent;
    traffic_.bytes_sent += packet.bytes.size();
  }
  if (link.twin == nullptr) return;
  if (link.remote && !link.connected) return link.unsent.push_back(std::move(packet));
  const bool urgent = urgency == Urgency::urgent ||
                      link.twin->inbox_bytes + packet.bytes.size() > network_.options().room_bytes;
  post(*link.twin, std::move(packet), urgent ? kUrgentTopic | kMessageTopic : kMessageTopic);
}

bool SimTransport::has_room(PeerId peer, size_t size_bytes) {
  if (closed_) return false;
  Link& link = use(peer);
  if (link.twin == nullptr || (link.remote && !link.connected)) return false;
  const size_t unread = link.twin->inbox_bytes;
  if (unread == 0 || unread + size_bytes <= network_.options().room_bytes) return true;
  link.starved = true;
  return false;
}

bool SimTransport::flushed() const {
  return std::ranges::all_of(all_links_,
                             [](const Link& link) { return link.lost || link.unsent.empty(); });
}

// Takes links in random order, and now and then lets the other clients in after a message.
bool SimTransport::poll() {
  Timeline& timeline = network_.timeline();
  bool progressed = false;
  bool delivered = false;
  while (!ready_.empty() && !closed_ && !(delivered && timeline.random().one_in(4))) {
    const size_t index = timeline.random().below(ready_.size());
    Link& link = *ready_[index];
    if (link.readable(timeline.now())) {
      delivered = !link.lost && link.inbox.front().kind == Packet::Kind::message;
      receive(link);
      progressed = true;
    } else {
      link.listed = false;
      ready_[index] = ready_.back();
      ready_.pop_back();
    }
  }
  return progressed;
}

void SimTransport::receive(Link& link) {
  const Packet packet = std::move(link.inbox.front());
  link.inbox.pop_front();
  link.inbox_bytes -= packet.bytes.size();
  if (link.twin != nullptr && std::exchange(link.twin->starved, false)) {
    link.twin->owner.process_.ring(kMessageTopic);
  }
  if (link.lost) return;
  if (packet.kind == Packet::Kind::loss) {
    if (!link.connected && !link.wanted) {
      link.lost = true;
      if (find(link.peer) == &link) links_.erase(link.peer);
      return;
    }
    if (packet.loss == Loss::unreachable) return lose(link, packet.loss, "no answer");
    return link.connected ? lose(link, packet.loss, "")
                          : lose(link, Loss::never_connected, "connection refused");
  }
  if (!std::exchange(link.connected, true)) {
    if (link.remote) ++traffic_.connections;
    if (link.twin == nullptr) link.unsent.clear();
    if (link.twin != nullptr && !link.dialled) post(*link.twin, {Packet::Kind::hello}, kDescriptor);
    for (Packet& queued : std::exchange(link.unsent, {})) {
      post(*link.twin, std::move(queued), kDescriptor);
    }
  }
  if (packet.kind == Packet::Kind::hello) return;
  if (link.remote) ++traffic_.messages_received;
  network_.timeline().note(process_.id(), "receives (from, kind, bytes)",
                           {static_cast<uint64_t>(network_.at(link.peer)->process_.id()),
                            kind_of(packet.bytes), packet.bytes.size()});
  try {
    receiver_->on_message(link.peer, packet.bytes);
  } catch (const Error& error) {
    network_.complaints_.push_back(concat(address_, " refused a message of kind ",
                                          kind_of(packet.bytes), " from ",
                                          network_.at(link.peer)->address_, ": ", error.what()));
    lose(link, Loss::unreachable, Failure::from(error).text);
  }
}

void SimTransport::lose(Link& link, Loss loss, const std::string& detail) {
  const SimTransport* const other = network_.at(link.peer);
  network_.timeline().note(process_.id(), "loses (peer, how)",
                           {static_cast<uint64_t>(other != nullptr ? other->process_.id() : 0),
                            static_cast<uint64_t>(loss)});
  hang_up(link, link.remote ? Loss::reset : Loss::ended);
  receiver_->on_lost(link.peer, loss, detail);
}

void SimTransport::hang_up(Link& link, Loss loss) {
  link.lost = true;
  Link* const twin = std::exchange(link.twin, nullptr);
  if (twin == nullptr) return;
  twin->twin = nullptr;
  if (twin->blocked && !twin->stalled) return;
  Duration delay = network_.timeline().random().up_to(4 * network_.options().wake_delay);
  if (twin->stalled && loss == Loss::ended) delay += time_to_notice();
  post(*twin, {.kind = Packet::Kind::loss, .loss = loss}, kDescriptor, delay);
}

void SimTransport::block(Link& link) {
  link.blocked = true;
  link.stalled = false;
  const Time now = network_.timeline().now();
  while (!link.inbox.empty() && link.inbox.back().arrival > now) link.inbox.pop_back();
}

void SimTransport::fail_after(Link& link, Loss loss, Duration delay) {
  network_.timeline().after(delay, [this, &link, loss] {
    if (link.lost) return;
    block(link);
    post(link, {.kind = Packet::Kind::loss, .loss = loss}, kDescriptor);
  });
}

Duration SimTransport::time_to_notice() const {
  const Duration keepalive = network_.options().keepalive;
  return keepalive - network_.timeline().random().up_to(keepalive / 4);
}

// A reset comes with the next packet, which on an idle connection is a probe.
void SimTransport::sever(Link& link, Cut cut) {
  block(link);
  if (cut != Cut::resets) return fail_after(link, Loss::unreachable, time_to_notice());
  Random& random = network_.timeline().random();
  fail_after(
      link, Loss::reset,
      link.connected && random.one_in(2) ? time_to_notice() / 4 : network_.options().latency);
}

void SimTransport::close() {
  if (std::exchange(closed_, true)) return;
  for (Link& link : all_links_) {
    hang_up(link, reset_at_end_[link.peer] ? Loss::reset : Loss::ended);
  }
  arrived_windows_.clear();
}

void SimTransport::crash() {
  if (closed_) return;
  Timeline& timeline = network_.timeline();
  timeline.note(process_.id(), "crashes");
  process_.end();
  for (const Link& link : all_links_) {
    if (link.twin == nullptr) continue;
    std::deque<Packet>& sent = link.twin->inbox;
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
    SimTransport& neighbour = *network_.at(other);
    if (neighbour.process_.site() != process_.site()) {
      throw Error(concat(address_, " asks for a window with ", neighbour.address_,
                         ", which is at another site"));
    }
    processes.push_back(&neighbour.process_);
  }
  return std::make_unique<SimWindow>(std::move(memory), process_, std::move(processes),
                                     network_.options().may_read_peers);
}

std::unique_ptr<Window> SimTransport::create_window(uint64_t key, std::span<const PeerId> others,
                                                    size_t size_bytes) {
  const std::shared_ptr<std::byte> memory = zeroed_window(size_bytes);
  std::unique_ptr<Window> window = open_window(memory, others);
  for (const PeerId other : others) {
    SimTransport& neighbour = *network_.at(other);
    if (!connected(other) || neighbour.declined_windows_.erase(key) != 0) continue;
    neighbour.arrived_windows_[key] = memory;
    neighbour.process_.wake();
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
