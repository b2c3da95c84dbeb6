#include "transport/shm/shm_transport.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "base/failure.h"
#include "base/text.h"
#include "transport/shm/shm_window.h"

namespace plait {
namespace {

// Starts a hello. It stands for the layout of hellos, rings and doorbells, which stays fixed so
// that the leader can tell a rank of another protocol version why it is refused.
constexpr uint64_t kHelloMagic = 0x316b6e6c74696170;

// The descriptors of a hello. The last is missing where the kernel has no pidfds.
enum HelloFd : uint8_t { kRingsFd, kDoorbellFd, kWakeFd, kArenaFd, kProcessFd };

constexpr size_t kRingsBytes = 2 * sizeof(RingMemory);
constexpr size_t kBytesPerPoll = 256 << 10;

// Returns the sender's address.
std::string check_hello(const Packet& hello, const std::string& token) {
  Reader reader(hello.bytes);
  Reader::require(reader.get<uint64_t>() == kHelloMagic && reader.get_text() == token &&
                  hello.fds.size() >= kProcessFd);
  return reader.get_text();
}

}  // namespace

ShmTransport::ShmTransport(Loop& loop, Poller& poller, const SharedDoorbell& doorbell,
                           std::shared_ptr<Arena> arena, Fd listener, std::string address,
                           std::string token)
    : loop_(loop),
      poller_(poller),
      doorbell_(doorbell),
      arena_(std::move(arena)),
      listener_(std::move(listener)),
      own_process_(static_cast<int>(::syscall(SYS_pidfd_open, ::getpid(), 0))),
      address_(std::move(address)),
      token_(std::move(token)) {
  poller_.watch_listener(listener_, [this] { accept_all(); });
  loop_.activate(*this);
}

void ShmTransport::close() {
  loop_.remove(*this);
  poller_.unwatch(listener_);
  for (const auto& [fd, socket] : strangers_) poller_.unwatch(socket);
  for (const PeerId peer : linked_) {
    poller_.unwatch(link(peer)->socket);
    poller_.unwatch(link(peer)->process);
    peers_[static_cast<size_t>(peer)].link.reset();
  }
  linked_.clear();
  backlogged_links_ = 0;
  strangers_.clear();
  arrived_windows_.clear();
  listener_ = {};
  own_process_ = {};
  own_buffers_.reset();
  arena_.reset();
}

PeerId ShmTransport::peer(const std::string& address) {
  const auto [entry, added] = ids_.try_emplace(address, static_cast<PeerId>(peers_.size()));
  if (added) peers_.push_back({address, nullptr});
  return entry->second;
}

void ShmTransport::connect(PeerId peer) {
  loop_.assert_held();
  if (link(peer) == nullptr) dial(peer);
}

// While the peer's listen queue is full, messages gather in the ring, and tick() dials again.
void ShmTransport::dial(PeerId peer) {
  try {
    Fd socket = connect_unix(peers_[static_cast<size_t>(peer)].address);
    if (link(peer) == nullptr) {
      Fd rings = create_memory_file("plait-rings", kRingsBytes);
      Link& opened = open_link(peer, {}, rings, true);
      opened.unsent_rings = std::move(rings);
    }
    if (!socket) return;
    link(peer)->socket = std::move(socket);
    say_hello(peer, std::exchange(link(peer)->unsent_rings, {}));
  } catch (const Error& error) {
    drop_link(peer, Loss::never_connected, Failure::from(error).text);
  }
}

void ShmTransport::tick(Time /*now*/) {
  // Backwards and by index, since a dial that fails removes its link.
  for (size_t i = linked_.size(); i-- > 0;) {
    if (i < linked_.size() && link(linked_[i])->unsent_rings) dial(linked_[i]);
  }
}

bool ShmTransport::connected(PeerId peer) const {
  return link(peer) != nullptr && link(peer)->neighbour != nullptr;
}

std::shared_ptr<Mapping> ShmTransport::map(const std::string& address, const SharedBuffer& buffer) {
  loop_.assert_held();
  if (address == address_) return own_buffers_ ? own_buffers_->find(buffer) : nullptr;
  const PeerId owner = peer(address);
  if (!connected(owner)) return nullptr;
  return link(owner)->neighbour->buffers().find(buffer);
}

void ShmTransport::accept_all() {
  while (Fd socket = accept_unix(listener_)) {
    const int fd = socket.get();
    poller_.watch(socket, [this, fd] { greet(fd); });
    strangers_.emplace(fd, std::move(socket));
  }
}

// A stranger whose first packet is anything but a right hello is dropped without a word.
void ShmTransport::greet(int fd) {
  Fd& stranger = strangers_.at(fd);
  std::optional<PeerId> opened;
  try {
    Packet hello = receive_packet(stranger);
    if (hello.status == Packet::Status::none_yet) return;
    const PeerId caller = peer(check_hello(hello, token_));
    Reader::require(link(caller) == nullptr);
    poller_.unwatch(stranger);
    opened = caller;
    open_link(caller, std::move(stranger), hello.fds[kRingsFd], false);
    meet(caller, hello);
    say_hello(caller, hello.fds[kRingsFd]);
  } catch (const Error& error) {
    poller_.unwatch(stranger);
    if (opened) drop_link(*opened, Loss::never_connected, Failure::from(error).text);
  }
  strangers_.erase(fd);
}

ShmTransport::Link& ShmTransport::open_link(PeerId peer, Fd socket, const Fd& rings, bool dialled) {
  auto link = std::make_unique<Link>();
  link->socket = std::move(socket);
  link->rings = Mapping(rings, kRingsBytes);
  auto* const memory = reinterpret_cast<RingMemory*>(link->rings.data());
  link->writer = RingWriter(memory + (dialled ? 0 : 1));
  link->reader = RingReader(memory + (dialled ? 1 : 0));
  linked_.push_back(peer);
  return *(peers_[static_cast<size_t>(peer)].link = std::move(link));
}

void ShmTransport::say_hello(PeerId peer, const Fd& rings) {
  const Link& to = *link(peer);
  poller_.watch(to.socket, [this, peer] { read_socket(peer, false); });
  std::vector<int> fds = {rings.get(), doorbell_.file().get(), poller_.wake_fd().get(),
                          arena_->file().get()};
  if (own_process_) fds.push_back(own_process_.get());
  // If the peer has already ended, its socket will say so.
  send_packet(to.socket, Writer().put(kHelloMagic).put_text(token_).put_text(address_).bytes(),
              fds);
}

void ShmTransport::meet(PeerId peer, Packet& hello) {
  Link& met = *link(peer);
  met.neighbour = std::make_shared<const Neighbour>(
      std::move(hello.fds[kDoorbellFd]), std::move(hello.fds[kWakeFd]),
      std::move(hello.fds[kArenaFd]), peer_pid(met.socket));
  arena_->notify_of_frees(met.neighbour);
  if (hello.fds.size() > kProcessFd) {
    met.process = std::move(hello.fds[kProcessFd]);
    poller_.watch(met.process, [this, peer] {
      if (is_readable(link(peer)->process)) read_socket(peer, true);
    });
  }
  met.neighbour->ring(kUrgentTopic | kMessageTopic);  // For what was sent before this hello.
}

// Returns whether the socket is still open.
bool ShmTransport::receive_packets(PeerId peer) {
  while (true) {
    Packet packet = receive_packet(link(peer)->socket);
    if (packet.status != Packet::Status::received) return packet.status != Packet::Status::closed;
    if (!connected(peer)) {
      check_hello(packet, token_);
      meet(peer, packet);
      continue;
    }
    Reader::require(packet.fds.size() == 1);
    const auto key = Reader(packet.bytes).get<uint64_t>();
    if (declined_windows_.erase(key) == 0) arrived_windows_[key] = std::move(packet.fds[0]);
  }
}

void ShmTransport::read_socket(PeerId peer, bool process_ended) {
  try {
    if (receive_packets(peer) && !process_ended) return;
    if (!connected(peer)) {
      return drop_link(peer, Loss::never_connected,
                       "the process there closed the connection; it may have another PLAIT_SECRET");
    }
    read_ring(peer, std::numeric_limits<size_t>::max());
    drop_link(peer, Loss::ended, "");
  } catch (const Error& error) {
    drop_link(peer, Loss::unreachable, Failure::from(error).text);
  }
}

void ShmTransport::drop_link(PeerId peer, Loss loss, const std::string& detail) {
  if (const auto dropped = std::move(peers_[static_cast<size_t>(peer)].link)) {
    poller_.unwatch(dropped->socket);
    poller_.unwatch(dropped->process);
    if (!dropped->backlog.empty()) --backlogged_links_;
    std::erase(linked_, peer);
  }
  receiver_->on_lost(peer, loss, detail);
}

void ShmTransport::send(PeerId peer, Pieces message, Urgency urgency) {
  loop_.assert_held();
  Link* const to = link(peer);
  if (to == nullptr) return;
  const size_t size_bytes = total_bytes(message);
  if (to->backlog.empty() && to->writer.has_room(size_bytes)) {
    to->writer.write(message, size_bytes);
  } else {
    if (to->backlog.empty()) ++backlogged_links_;
    to->writer.set_backlogged(true);
    auto& copy = to->backlog.emplace_back();
    copy.reserve(size_bytes);
    for (const Bytes piece : message) copy.insert(copy.end(), piece.begin(), piece.end());
    urgency = Urgency::urgent;  // The peer has to make room.
  }
  if (!to->neighbour) return;
  to->neighbour->ring(urgency == Urgency::urgent ? kUrgentTopic | kMessageTopic : kMessageTopic);
}

bool ShmTransport::has_room(PeerId peer, size_t size_bytes) {
  Link* const to = link(peer);
  return to != nullptr && to->backlog.empty() && to->writer.has_room(size_bytes);
}

bool ShmTransport::has_backlog(PeerId peer) const {
  return connected(peer) && link(peer)->reader.is_backlogged();
}

bool ShmTransport::flush_backlog(Link& link) {
  const size_t before = link.backlog.size();
  while (!link.backlog.empty() && link.writer.has_room(link.backlog.front().size())) {
    const std::array<Bytes, 1> message = {link.backlog.front()};
    link.writer.write(message, message[0].size());
    link.backlog.pop_front();
  }
  if (link.backlog.size() == before) return false;
  if (link.backlog.empty()) --backlogged_links_;
  link.writer.set_backlogged(!link.backlog.empty());
  link.neighbour->ring(kUrgentTopic | kMessageTopic);
  return true;
}

bool ShmTransport::read_ring(PeerId peer, size_t budget_bytes) {
  Link& from = *link(peer);
  size_t read_bytes = 0;
  while (read_bytes < budget_bytes) {
    const std::optional<Bytes> message = from.reader.next();
    if (!message) break;
    read_bytes += message->size() + 1;
    receiver_->on_message(peer, *message);
  }
  if (read_bytes == 0) return false;
  if (from.reader.release()) from.neighbour->ring_fenced(kMessageTopic);
  return true;
}

bool ShmTransport::poll() {
  if (own_buffers_) own_buffers_->drop_freed();
  bool progressed = false;
  for (size_t i = 0; i < linked_.size(); ++i) {  // Messages may add links.
    const PeerId peer = linked_[i];
    if (!connected(peer)) continue;
    link(peer)->neighbour->buffers().drop_freed();
    try {
      progressed |= read_ring(peer, kBytesPerPoll);
      if (backlogged_links_ != 0) progressed |= flush_backlog(*link(peer));
    } catch (const Error& error) {
      drop_link(peer, Loss::unreachable, Failure::from(error).text);
      return true;
    }
  }
  return progressed;
}

Topics ShmTransport::topics() const { return kUrgentTopic | (flushed() ? 0 : kMessageTopic); }

std::unique_ptr<Window> ShmTransport::open_window(const Fd& file, std::span<const PeerId> others,
                                                  size_t size_bytes) const {
  loop_.assert_held();
  std::vector<std::shared_ptr<const Neighbour>> neighbours;
  neighbours.reserve(others.size());
  for (const PeerId other : others) {
    neighbours.push_back(link(other) != nullptr ? link(other)->neighbour : nullptr);
  }
  return std::make_unique<ShmWindow>(Mapping(file, size_bytes), arena_, std::move(neighbours));
}

std::unique_ptr<Window> ShmTransport::create_window(uint64_t key, std::span<const PeerId> others,
                                                    size_t size_bytes) {
  const Fd file = create_memory_file("plait-board", size_bytes);
  for (const PeerId other : others) {
    if (connected(other)) send_packet(link(other)->socket, bytes_of(key), std::array{file.get()});
  }
  return open_window(file, others, size_bytes);
}

std::unique_ptr<Window> ShmTransport::claim_window(uint64_t key, PeerId creator,
                                                   std::span<const PeerId> others,
                                                   size_t size_bytes) {
  if (connected(creator)) receive_packets(creator);
  const auto arrived = arrived_windows_.extract(key);
  return arrived ? open_window(arrived.mapped(), others, size_bytes) : nullptr;
}

void ShmTransport::decline_window(uint64_t key) {
  if (arrived_windows_.erase(key) == 0) declined_windows_.insert(key);
}

}  // namespace plait
