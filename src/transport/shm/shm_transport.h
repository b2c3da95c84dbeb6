#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/loop.h"
#include "base/poller.h"
#include "shm/arena.h"
#include "shm/local_peer.h"
#include "shm/mapped_buffers.h"
#include "transport/shm/ring.h"
#include "transport/shm/unix_socket.h"
#include "transport/transport.h"

namespace plait {

// The transport between processes of one user on one host. Messages go through a ring buffer in
// shared memory, one for each direction, which is neither mapped nor polled before its first
// message. A Unix socket carries only descriptors: first a hello from
// each side, and later the memory files of windows (window.h). A pidfd reports the peer's end even
// if its children keep the socket open. Callers hold the event loop's lock, which guards
// everything, but flushed() reads an atomic without it.
class ShmTransport final : public Transport, private Loop::Pollable {
 public:
  // Accepts the peers that know `token` on `listener`, whose name is `address`. Peers wake this
  // process through `doorbell`, which is borrowed, and map its shared buffers from `arena`.
  ShmTransport(Loop& loop, Poller& poller, const SharedDoorbell& doorbell,
               std::shared_ptr<Arena> arena, Fd listener, std::string address, std::string token);
  ~ShmTransport() override { close(); }

  const std::string& address() const override { return address_; }
  PeerId peer(const std::string& address) override;
  void connect(PeerId peer) override;
  bool connected(PeerId peer) const override;
  void send(PeerId peer, ByteSpans message, Urgency urgency) override;
  bool has_room(PeerId peer, size_t size_bytes) override;
  bool has_backlog(PeerId peer) const override;
  bool flushed() const override { return backlogged_count_ == 0; }
  void close() override;
  std::unique_ptr<Window> create_window(uint64_t key, std::span<const PeerId> others,
                                        size_t size_bytes) override;
  std::unique_ptr<Window> claim_window(uint64_t key, PeerId creator, std::span<const PeerId> others,
                                       size_t size_bytes) override;
  void decline_window(uint64_t key) override;

  // Maps the whole Arena allocation that holds `buffer`. The buffer belongs to the process at
  // `address`, which may be this process.
  // Null if that process is not connected.
  std::shared_ptr<Mapping> map(const std::string& address, const SharedBuffer& buffer);

 private:
  struct Connection {
    Fd socket;        // Empty for as long as the peer's listen queue is full.
    Fd process = {};  // The peer's pidfd, if the kernel has those.
    RingPair rings;
    // What to set in the peer's SenderFlags. A peer before protocol version 4 has none, and sets
    // none.
    std::optional<uint32_t> own_number = std::nullopt;
    bool has_sent = false;
    bool is_polled = false;                                 // The peer may have sent something.
    std::shared_ptr<const LocalPeer> local_peer = nullptr;  // Null until the peer's hello has come.
    std::deque<std::vector<std::byte>> backlog = {};  // Messages for which the ring had no room.
  };
  struct Peer {
    std::string address;
    std::unique_ptr<Connection> connection;
  };

  bool poll() override;
  void tick(Time now) override;
  Topics topics() const override;

  Connection* connection(PeerId peer) const {
    return peers_[static_cast<size_t>(peer)].connection.get();
  }
  void accept_all();
  void read_first_hello(int fd);
  void dial(PeerId peer);
  void open_connection(PeerId peer, Fd socket, RingPair rings);
  void send_hello(PeerId peer);
  bool may_have_sent(PeerId peer) const;
  void on_hello(PeerId peer, UnixPacket& hello);
  bool receive_packets(PeerId peer);
  void read_socket(PeerId peer, bool process_ended);
  bool read_ring(PeerId peer, size_t budget_bytes);
  bool flush_backlog(Connection& connection);
  void close_connection(PeerId peer);
  void drop(PeerId peer, DisconnectCause cause, const std::string& detail);
  std::unique_ptr<Window> open_window(const Fd& file, std::span<const PeerId> others,
                                      size_t size_bytes) const;

  Loop& loop_;
  Poller& poller_;
  const SharedDoorbell& doorbell_;
  std::shared_ptr<Arena> arena_;
  std::optional<MappedBuffers> own_buffers_{arena_->file()};  // Empty once closed.
  Fd listener_;
  Fd own_process_;  // This process's pidfd, for peers.
  const std::string address_;
  const std::string token_;

  std::deque<Peer> peers_;                            // By PeerId.
  std::unordered_map<std::string, PeerId> ids_;       // By address.
  std::vector<PeerId> open_peers_;                    // Those that have a Connection.
  std::atomic<size_t> backlogged_count_{0};           // Connections whose backlog is not empty.
  std::map<int, Fd> unauthenticated_;                 // Accepted sockets whose hello has not come.
  std::unordered_map<uint64_t, Fd> arrived_windows_;  // By key, until they are claimed.
  std::unordered_set<uint64_t> declined_windows_;     // Declined before they arrived.
};

}  // namespace plait
