#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/remote.h"
#include "transport/tcp/frames.h"
#include "transport/tcp/keepalive.h"
#include "transport/tcp/switchboard.h"

namespace plait {

// One kernel TCP connection for each pair that talks, over IPv4 or IPv6. Large messages go from the
// caller's memory to the kernel; small ones of one turn of the loop leave together.
//
// A process that ends with unread data resets the connection, and so can a firewall. A second
// connection, the monitor, tells them apart: it carries nothing, so a process's end closes it in
// order. A process that drops a peer and lives on resets both.
class TcpTransport final : public RemoteTransport,
                           private Loop::Client,
                           private Switchboard::Owner {
 public:
  // Needs a poller that has started.
  TcpTransport(Loop& loop, Poller& poller, const RemoteOptions& options, TcpListener listener);
  ~TcpTransport() override { close(); }

  // For a listener that was opened for later. Learning a peer's address does the same.
  void listen();

  void set_receiver(Receiver& receiver) override { receiver_ = &receiver; }
  const std::string& address() const override { return address_; }
  PeerId peer(const std::string& address) override;
  void connect(PeerId peer) override;
  bool connected(PeerId peer) const override { return link(peer).state == State::connected; }
  void send(PeerId peer, Pieces message, Urgency urgency) override;
  bool has_room(PeerId peer, size_t size_bytes) override;
  void end_with_reset(PeerId peer, bool on) override;
  bool flushed() const override;
  void close() override;

 private:
  // After a reset, a link's `socket` is its monitor, whose end it awaits.
  enum class State : uint8_t { idle, connecting, connected, reset, lost };
  struct Link {
    Endpoint endpoint;
    State state = State::idle;
    Fd socket = {};
    Fd monitor = {};
    Time reset_at = {};
    DeliveryCheck delivery = {};
    FrameReader reader = {};
    FrameWriter writer = {};
    bool ends_with_reset = false;
    bool gathering = false;  // It is in gathering_.
    bool blocked = false;    // The kernel has no room for its queue.
  };

  bool poll() override;
  void flush() override;
  Topics topics() const override;

  bool has_met(uint64_t id) const override;
  void on_connected(uint64_t id, Fd socket) override;
  void on_not_connected(uint64_t id, Loss loss, const std::string& detail) override;
  bool wants_monitors() const override { return true; }
  void on_monitor(uint64_t id, Fd socket) override;

  Link& link(PeerId peer) { return links_[static_cast<size_t>(peer)]; }
  const Link& link(PeerId peer) const { return links_[static_cast<size_t>(peer)]; }
  PeerId peer_with_id(uint64_t id);
  void watch(PeerId peer, int operation);
  void note_room(PeerId peer);
  bool read(PeerId peer);
  void on_reset(PeerId peer);
  void check_hosts();
  void drop(PeerId peer, Loss loss, const std::string& detail);
  bool all_delivered() const;

  Loop& loop_;
  Poller& poller_;
  const RemoteOptions options_;
  const std::string address_;
  Receiver* receiver_ = nullptr;
  Fd epoll_;
  Fd host_timer_;
  std::optional<Switchboard> switchboard_;  // Until closed.

  std::deque<Link> links_;  // By PeerId.
  std::unordered_map<uint64_t, PeerId> ids_;
  std::vector<PeerId> connected_;
  std::vector<PeerId> gathering_;
  size_t blocked_links_ = 0;
  FrameReader::Spares spares_;

  // Acknowledgements are no events, so poll() looks for them, but only when flushed() has asked.
  std::atomic<bool> flushed_{true};
  mutable std::atomic<bool> flush_awaited_{false};
};

}  // namespace plait
