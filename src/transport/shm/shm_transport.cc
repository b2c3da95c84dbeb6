// Messages and windows (shared regions of memory) between the processes of one host. Callers hold
// the event loop's lock, which guards all state, but flushed() reads an atomic without it.
//
// The dialling side creates a file with two ring buffers and sends it over a Unix socket in a hello
// packet, and the other side answers with its own hello. A hello also carries the descriptors with
// which to wake its sender and to map the sender's buffers, and the number that its receiver sets
// in the sender's SenderFlags with its first message. Every later packet is a window's file.

#include "transport/shm/shm_transport.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "base/failure.h"
#include "transport/shm/shm_window.h"

namespace plait {
namespace {

// Starts a hello. Protocol versions only append to the layout of hellos, rings and doorbells,
// so that rank 0 can tell a rank of another version why it is refused.
constexpr uint64_t kHelloMagic = 0x316b6e6c74696170;

// The descriptors of a hello. The last is missing where the kernel has no pidfds.
enum HelloFd : uint8_t { kRingsFd, kDoorbellFd, kWakeFd, kArenaFd, kProcessFd };

// How much one poll() reads from each peer, so that none starves the others.
constexpr size_t kBytesPerPoll = 256 << 10;

struct Hello {
  std::string address;
  std::optional<uint32_t> number;  // See Connection::own_number.
};

// Throws Error unless the hello is well formed and has `token`.
Hello read_hello(const UnixPacket& hello, const std::string& token) {
  Reader reader(hello.bytes);
  Reader::require(reader.get<uint64_t>() == kHelloMagic && reader.get_text() == token &&
                  hello.fds.size() >= kProcessFd);
  Hello read{reader.get_text(), std::nullopt};
  if (!reader.rest().empty()) read.number = reader.get<uint32_t>();
  return read;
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
  for (const auto& [fd, socket] : unauthenticated_) poller_.unwatch(socket);
  while (!open_peers_.empty()) close_connection(open_peers_.back());
  backlogged_count_ = 0;
  unauthenticated_.clear();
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
  if (connection(peer) == nullptr) dial(peer);
}

// While the peer's listen queue is full, messages collect in the ring, and tick() dials again.
void ShmTransport::dial(PeerId peer) {
  try {
    Fd socket = connect_unix(peers_[static_cast<size_t>(peer)].address);
    if (connection(peer) == nullptr) open_connection(peer, {}, RingPair::create());
    if (!socket) return;
    connection(peer)->socket = std::move(socket);
    send_hello(peer);
  } catch (const Error& error) {
    drop(peer, DisconnectCause::never_connected, Failure::from(error).text);
  }
}

void ShmTransport::tick(Time /*now*/) {
  // Backwards and by index, since a dial that fails removes its connection.
  for (size_t i = open_peers_.size(); i-- > 0;) {
    if (i < open_peers_.size() && !connection(open_peers_[i])->socket) dial(open_peers_[i]);
  }
}

bool ShmTransport::connected(PeerId peer) const {
  return connection(peer) != nullptr && connection(peer)->local_peer != nullptr;
}

std::shared_ptr<Mapping> ShmTransport::map(const std::string& address, const SharedBuffer& buffer) {
  loop_.assert_held();
  if (address == address_) return own_buffers_ ? own_buffers_->find(buffer) : nullptr;
  const PeerId owner = peer(address);
  if (!connected(owner)) return nullptr;
  return connection(owner)->local_peer->buffers().find(buffer);
}

void ShmTransport::accept_all() {
  while (Fd socket = accept_unix(listener_)) {
    const int fd = socket.get();
    poller_.watch(socket, [this, fd] { read_first_hello(fd); });
    unauthenticated_.emplace(fd, std::move(socket));
  }
}

// For an accepted socket. It is closed in silence unless its first packet is a valid hello.
void ShmTransport::read_first_hello(int fd) {
  Fd& socket = unauthenticated_.at(fd);
  std::optional<PeerId> opened;
  try {
    UnixPacket hello = receive_packet(socket);
    if (hello.status == UnixPacket::Status::none_yet) return;
    const PeerId dialler = peer(read_hello(hello, token_).address);
    Reader::require(connection(dialler) == nullptr);
    poller_.unwatch(socket);
    opened = dialler;
    open_connection(dialler, std::move(socket), RingPair::accept(std::move(hello.fds[kRingsFd])));
    on_hello(dialler, hello);
    send_hello(dialler);
  } catch (const Error& error) {
    poller_.unwatch(socket);
    if (opened) drop(*opened, DisconnectCause::never_connected, Failure::from(error).text);
  }
  unauthenticated_.erase(fd);
}

void ShmTransport::open_connection(PeerId peer, Fd socket, RingPair rings) {
  auto made = std::make_unique<Connection>(
      Connection{.socket = std::move(socket), .rings = std::move(rings)});
  open_peers_.push_back(peer);
  peers_[static_cast<size_t>(peer)].connection = std::move(made);
}

void ShmTransport::send_hello(PeerId peer) {
  Connection& to = *connection(peer);
  poller_.watch(to.socket, [this, peer] { read_socket(peer, /*process_ended=*/false); });
  std::vector<int> fds = {to.rings.file().get(), doorbell_.file().get(), poller_.wake_fd().get(),
                          arena_->file().get()};
  if (own_process_) fds.push_back(own_process_.get());
  // If the peer has already ended, read_socket() finds that out.
  send_packet(to.socket,
              Writer().put(kHelloMagic).put_text(token_).put_text(address_).put(peer).bytes(), fds);
  to.rings.drop_file();
}

void ShmTransport::on_hello(PeerId peer, UnixPacket& hello) {
  Connection& with = *connection(peer);
  with.own_number = read_hello(hello, token_).number;
  with.local_peer = std::make_shared<const LocalPeer>(
      SharedDoorbell(std::move(hello.fds[kDoorbellFd]), with.own_number.has_value()),
      std::move(hello.fds[kWakeFd]), std::move(hello.fds[kArenaFd]), peer_pid(with.socket.get()));
  arena_->notify_of_frees(with.local_peer);
  if (hello.fds.size() > kProcessFd) {
    with.process = std::move(hello.fds[kProcessFd]);
    poller_.watch(with.process, [this, peer] {
      if (is_readable(connection(peer)->process)) read_socket(peer, /*process_ended=*/true);
    });
  }
  with.is_polled = may_have_sent(peer);
  // Tell the peer of the messages that were put in the ring before its hello came.
  if (with.has_sent && with.own_number) with.local_peer->senders().set(*with.own_number);
  with.local_peer->notify(kUrgentTopic | kMessageTopic);
}

// Reads the peer's hello and windows from its socket. Returns whether the socket is still open.
bool ShmTransport::receive_packets(PeerId peer) {
  while (true) {
    UnixPacket packet = receive_packet(connection(peer)->socket);
    if (packet.status != UnixPacket::Status::received)
      return packet.status != UnixPacket::Status::closed;
    if (!connected(peer)) {
      on_hello(peer, packet);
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
      return drop(peer, DisconnectCause::never_connected,
                  "the process there closed the connection; it may have another PLAIT_SECRET");
    }
    // The peer has ended. Deliver its last messages before reporting that.
    if (connection(peer)->rings.is_touched()) read_ring(peer, SIZE_MAX);
    drop(peer, DisconnectCause::ended, "");
  } catch (const Error& error) {
    drop(peer, DisconnectCause::unreachable, Failure::from(error).text);
  }
}

void ShmTransport::close_connection(PeerId peer) {
  const std::unique_ptr<Connection> closed =
      std::move(peers_[static_cast<size_t>(peer)].connection);
  if (!closed) return;
  poller_.unwatch(closed->socket);
  poller_.unwatch(closed->process);
  if (!closed->backlog.empty()) --backlogged_count_;
  std::erase(open_peers_, peer);
}

void ShmTransport::drop(PeerId peer, DisconnectCause cause, const std::string& detail) {
  close_connection(peer);
  receiver_->on_lost(peer, cause, detail);
}

void ShmTransport::send(PeerId peer, ByteSpans message, Urgency urgency) {
  loop_.assert_held();
  Connection* const to = connection(peer);
  if (to == nullptr) return;
  const size_t size_bytes = total_bytes(message);
  RingWriter& writer = to->rings.writer();
  if (to->backlog.empty() && writer.has_room(size_bytes)) {
    writer.write(message, size_bytes);
  } else {
    if (to->backlog.empty()) ++backlogged_count_;
    writer.set_backlogged(true);
    to->backlog.push_back(concatenate(message));
    urgency = Urgency::urgent;  // The peer has to make room.
  }
  if (!std::exchange(to->has_sent, true) && to->local_peer && to->own_number) {
    to->local_peer->senders().set(*to->own_number);
  }
  if (!to->local_peer) return;
  to->local_peer->notify(urgency == Urgency::urgent ? kUrgentTopic | kMessageTopic : kMessageTopic);
}

bool ShmTransport::has_room(PeerId peer, size_t size_bytes) {
  Connection* const to = connection(peer);
  return to != nullptr && to->backlog.empty() && to->rings.writer().has_room(size_bytes);
}

bool ShmTransport::has_backlog(PeerId peer) const {
  return connected(peer) && may_have_sent(peer) && connection(peer)->rings.reader().is_backlogged();
}

bool ShmTransport::may_have_sent(PeerId peer) const {
  return !connection(peer)->own_number || doorbell_.senders().is_set(static_cast<uint32_t>(peer));
}

// Moves queued messages into the ring. Returns whether any fitted.
bool ShmTransport::flush_backlog(Connection& connection) {
  const size_t before = connection.backlog.size();
  if (before == 0) return false;
  RingWriter& writer = connection.rings.writer();
  while (!connection.backlog.empty() && writer.has_room(connection.backlog.front().size())) {
    const Bytes message = connection.backlog.front();
    writer.write({&message, 1}, message.size());
    connection.backlog.pop_front();
  }
  if (connection.backlog.size() == before) return false;
  if (connection.backlog.empty()) --backlogged_count_;
  writer.set_backlogged(!connection.backlog.empty());
  connection.local_peer->notify(kUrgentTopic | kMessageTopic);
  return true;
}

// Delivers messages, and returns whether there were any.
bool ShmTransport::read_ring(PeerId peer, size_t budget_bytes) {
  Connection& from = *connection(peer);
  RingReader& reader = from.rings.reader();
  size_t read_bytes = 0;
  while (read_bytes < budget_bytes) {
    const std::optional<Bytes> message = reader.next();
    if (!message) break;
    read_bytes += message->size() + 1;
    receiver_->on_message(peer, *message);
  }
  if (read_bytes == 0) return false;
  if (reader.release()) from.local_peer->notify_fenced(kMessageTopic);
  return true;
}

bool ShmTransport::poll() {
  if (own_buffers_) own_buffers_->drop_freed();
  if (doorbell_.senders().take_change()) {
    for (const PeerId peer : open_peers_) {
      if (connected(peer)) connection(peer)->is_polled = may_have_sent(peer);
    }
  }
  bool progressed = false;
  for (size_t i = 0; i < open_peers_.size(); ++i) {  // Messages may add connections.
    const PeerId peer = open_peers_[i];
    if (!connected(peer)) continue;
    Connection& with = *connection(peer);
    with.local_peer->buffers().drop_freed();
    try {
      if (with.is_polled) progressed |= read_ring(peer, kBytesPerPoll);
      if (backlogged_count_ != 0) progressed |= flush_backlog(with);
    } catch (const Error& error) {
      drop(peer, DisconnectCause::unreachable, Failure::from(error).text);
      return true;
    }
  }
  return progressed;
}

// The kinds of wake-up (base/doorbell.h) that the loop waits for on this transport's behalf: always
// urgent messages, and room in a ring while there is a backlog.
Topics ShmTransport::topics() const { return kUrgentTopic | (flushed() ? 0 : kMessageTopic); }

std::unique_ptr<Window> ShmTransport::open_window(const Fd& file, std::span<const PeerId> others,
                                                  size_t size_bytes) const {
  loop_.assert_held();
  std::vector<std::shared_ptr<const LocalPeer>> local_peers;
  local_peers.reserve(others.size());
  for (const PeerId other : others) {
    local_peers.push_back(connection(other) != nullptr ? connection(other)->local_peer : nullptr);
  }
  return std::make_unique<ShmWindow>(Mapping(file, size_bytes), arena_, std::move(local_peers));
}

std::unique_ptr<Window> ShmTransport::create_window(uint64_t key, std::span<const PeerId> others,
                                                    size_t size_bytes) {
  const Fd file = create_memory_file("plait-window", size_bytes);
  for (const PeerId other : others) {
    if (connected(other))
      send_packet(connection(other)->socket, bytes_of(key), std::array{file.get()});
  }
  return open_window(file, others, size_bytes);
}

std::unique_ptr<Window> ShmTransport::claim_window(uint64_t key, PeerId creator,
                                                   std::span<const PeerId> others,
                                                   size_t size_bytes) {
  // The loop's thread may not have read the socket yet.
  if (connected(creator)) receive_packets(creator);
  const auto arrived = arrived_windows_.extract(key);
  return arrived ? open_window(arrived.mapped(), others, size_bytes) : nullptr;
}

void ShmTransport::decline_window(uint64_t key) {
  if (arrived_windows_.erase(key) == 0) declined_windows_.insert(key);
}

}  // namespace plait
