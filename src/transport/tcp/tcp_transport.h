#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/remote_transport.h"
#include "transport/tcp/connector.h"
#include "transport/tcp/frames.h"
#include "transport/tcp/keepalive.h"

namespace plait {

// The transport between hosts over kernel TCP, with one connection for each pair that talks. Large
// messages go straight from the caller's memory to the kernel, unless TLS is on; the small ones of
// one turn of the loop are batched. Callers hold the event loop's lock, which guards everything,
// but flushed() uses two atomics without it.
//
// A process that ends with unread data resets its connection, and so can a firewall. A second
// connection, the monitor, tells the two apart: it carries no data, so the end of a process closes
// it in order, unless end_with_reset() is on. A process that drops a peer and lives on resets both
// connections.
class TcpTransport final : public RemoteTransport,
                           private Loop::Pollable,
                           private Connector::Owner {
 public:
  // Needs a poller that has started.
  TcpTransport(Loop& loop, Poller& poller, const RemoteOptions& options, TcpListener listener);
  ~TcpTransport() override { close(); }

  // Starts to accept on a listener that was opened as deferred. peer() calls this too.
  void listen();

  const std::string& address() const override { return address_; }
  PeerId peer(const std::string& address) override;
  void connect(PeerId peer) override;
  bool connected(PeerId peer) const override { return connection(peer).state == State::connected; }
  void send(PeerId peer, ByteSpans message, Urgency urgency) override;
  bool has_room(PeerId peer, size_t size_bytes) override;
  Duration round_trip(PeerId peer) const override { return connection(peer).round_trip; }
  void end_with_reset(PeerId peer, bool on) override;
  bool flushed() const override;
  void close() override;

 private:
  // In the state `reset`, the data connection is gone and `socket` is the monitor. How the monitor
  // ends decides what is reported. The code compares states by their order.
  enum class State : uint8_t { idle, connecting, connected, reset, lost };
  struct Connection {
    Endpoint endpoint;
    State state = State::idle;
    Fd socket = {};
    std::unique_ptr<TlsSession> tls = {};
    Fd monitor = {};
    Time reset_at = {};
    Duration round_trip = {};  // As of the latest check_hosts().
    DeliveryCheck delivery = {};
    FrameReader reader = {};
    FrameWriter writer = {};
    bool ends_with_reset = false;
    bool batching = false;  // The peer is in batching_.
    bool blocked = false;   // The kernel has no room for the writer's queue.
  };

  bool poll() override;
  void flush() override;
  Topics topics() const override;

  bool was_connected(uint64_t id) const override;
  void on_connected(uint64_t id, AuthenticatedSocket socket) override;
  void on_dial_failed(uint64_t id, DisconnectCause cause, const std::string& detail) override;
  bool wants_monitors() const override { return true; }
  void on_monitor(uint64_t id, Fd socket) override;

  Connection& connection(PeerId peer) { return connections_[static_cast<size_t>(peer)]; }
  const Connection& connection(PeerId peer) const {
    return connections_[static_cast<size_t>(peer)];
  }
  PeerId peer_with_id(uint64_t id);
  void watch(PeerId peer, int operation);
  void update_blocked(PeerId peer);
  bool read(PeerId peer);
  void deliver(PeerId peer, size_t size_bytes);
  void decrypt_and_deliver(PeerId peer, Bytes records);
  void on_closed(PeerId peer, int error);
  void check_hosts();
  void drop(PeerId peer, DisconnectCause cause, const std::string& detail);
  bool all_delivered() const;

  Loop& loop_;
  Poller& poller_;
  const RemoteOptions options_;
  const std::string address_;
  Fd epoll_;                            // Watches each connection's `socket`.
  Fd host_timer_;                       // For check_hosts().
  std::optional<Connector> connector_;  // Until closed.

  std::deque<Connection> connections_;        // By PeerId.
  std::unordered_map<uint64_t, PeerId> ids_;  // By Endpoint::id.
  std::vector<PeerId> connected_;             // In the state `connected` or `reset`.
  std::vector<PeerId> batching_;              // Those with small messages for the next flush().
  size_t blocked_count_ = 0;
  FrameReader::SpareBuffers spares_;
  std::vector<std::byte> records_;  // For what any connection with TLS reads.

  // flushed_ becomes true once the peers' hosts have acknowledged all data. A TCP acknowledgement
  // wakes nobody, so poll() has to look for it. That costs system calls, so it looks only after
  // flushed() has set flush_awaited_.
  std::atomic<bool> flushed_{true};
  mutable std::atomic<bool> flush_awaited_{false};
};

}  // namespace plait
