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
#include "transport/shm/arena.h"
#include "transport/shm/mapped_buffers.h"
#include "transport/shm/neighbour.h"
#include "transport/shm/ring.h"
#include "transport/shm/unix_socket.h"
#include "transport/transport.h"

namespace plait {

// Between processes of one user on one host. Messages go through a ring each way. A Unix socket
// carries only descriptors, and a pidfd tells of the peer's end even if its children live on.
class ShmTransport final : public Transport, private Loop::Client {
 public:
  // Accepts the peers that know `token` on `listener`, whose name is `address`.
  ShmTransport(Loop& loop, Poller& poller, const SharedDoorbell& doorbell,
               std::shared_ptr<Arena> arena, Fd listener, std::string address, std::string token);
  ~ShmTransport() override { close(); }

  void set_receiver(Receiver& receiver) override { receiver_ = &receiver; }
  const std::string& address() const override { return address_; }
  PeerId peer(const std::string& address) override;
  void connect(PeerId peer) override;
  bool connected(PeerId peer) const override;
  void send(PeerId peer, Pieces message, Urgency urgency) override;
  bool has_room(PeerId peer, size_t size_bytes) override;
  bool has_backlog(PeerId peer) const override;
  bool flushed() const override { return backlogged_links_ == 0; }
  void close() override;
  std::unique_ptr<Window> create_window(uint64_t key, std::span<const PeerId> others,
                                        size_t size_bytes) override;
  std::unique_ptr<Window> claim_window(uint64_t key, PeerId creator, std::span<const PeerId> others,
                                       size_t size_bytes) override;
  void decline_window(uint64_t key) override;

  // The allocation that holds a buffer of the process at `address`, which may be this one. Null if
  // that is not connected.
  std::shared_ptr<Mapping> map(const std::string& address, const SharedBuffer& buffer);

 private:
  struct Link {
    Fd socket;
    Fd process;
    Fd unsent_rings;  // The rings' file, for as long as the peer's listen queue is full.
    Mapping rings;
    RingWriter writer;
    RingReader reader;
    std::shared_ptr<const Neighbour> neighbour;  // Null until it has said hello.
    std::deque<std::vector<std::byte>> backlog;
  };
  struct Peer {
    std::string address;
    std::unique_ptr<Link> link;
  };

  bool poll() override;
  void tick(Time now) override;
  Topics topics() const override;

  Link* link(PeerId peer) const { return peers_[static_cast<size_t>(peer)].link.get(); }
  void accept_all();
  void greet(int fd);
  void dial(PeerId peer);
  Link& open_link(PeerId peer, Fd socket, const Fd& rings, bool dialled);
  void say_hello(PeerId peer, const Fd& rings);
  void meet(PeerId peer, Packet& hello);
  bool receive_packets(PeerId peer);
  void read_socket(PeerId peer, bool process_ended);
  bool read_ring(PeerId peer, size_t budget_bytes);
  bool flush_backlog(Link& link);
  void drop_link(PeerId peer, Loss loss, const std::string& detail);
  std::unique_ptr<Window> open_window(const Fd& file, std::span<const PeerId> others,
                                      size_t size_bytes) const;

  Loop& loop_;
  Poller& poller_;
  const SharedDoorbell& doorbell_;
  std::shared_ptr<Arena> arena_;
  std::optional<MappedBuffers> own_buffers_{arena_->file()};  // Empty once closed.
  Fd listener_;
  Fd own_process_;
  const std::string address_;
  const std::string token_;
  Receiver* receiver_ = nullptr;

  std::deque<Peer> peers_;  // By PeerId.
  std::unordered_map<std::string, PeerId> ids_;
  std::vector<PeerId> linked_;
  std::atomic<size_t> backlogged_links_{0};
  std::map<int, Fd> strangers_;  // Accepted sockets that have not said hello.
  std::unordered_map<uint64_t, Fd> arrived_windows_;
  std::unordered_set<uint64_t> declined_windows_;
};

}  // namespace plait
