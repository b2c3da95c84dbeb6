#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "simulator/process.h"
#include "transport/transport.h"

namespace plait::sim {

struct NetworkOptions {
  Duration wake_delay = std::chrono::microseconds(10);
  // A message between hosts takes `latency`, and up to `jitter` more. Within a host it is there at
  // once.
  Duration latency = std::chrono::microseconds(20);
  Duration jitter = std::chrono::microseconds(40);
  // How long it takes to notice a cut connection.
  Duration keepalive = std::chrono::milliseconds(700);
  // has_room() is false beyond this many unread bytes.
  size_t room_bytes = 256 << 10;
  bool may_read_peers = true;
  // One message in so many is damaged on its way; 0 is none.
  int damage_odds = 0;

  // Only crossing between hosts takes time, so elapsed time over `latency` counts rounds.
  static NetworkOptions in_rounds() {
    return {.wake_delay = {}, .latency = std::chrono::microseconds(1), .jitter = {}};
  }
};

// What one process has exchanged with other hosts.
struct Traffic {
  uint64_t messages_sent = 0;
  uint64_t messages_received = 0;
  uint64_t bytes_sent = 0;
  uint64_t connections = 0;
};

// How the network between two processes fails.
enum class Cut : uint8_t {
  silent,         // Nothing passes.
  one_way,        // The first receives nothing from the second.
  resets,         // A firewall answers every packet with a reset.
  large_packets,  // The first receives no large message, nor what is sent after one.
};

class Network;

// Behaves as shared memory within a host, and as a RemoteTransport between hosts. Connects on
// first use.
class SimTransport final : public Transport, private Loop::Pollable {
 public:
  SimTransport(Network& network, SimProcess& process, std::string address);

  const std::string& address() const override { return address_; }
  PeerId peer(const std::string& address) override;
  void connect(PeerId peer) override;
  bool connected(PeerId peer) const override;
  void send(PeerId peer, ByteSpans message, Urgency urgency) override;
  bool has_room(PeerId peer, size_t size_bytes) override;
  Duration round_trip(PeerId peer) const override;
  void end_with_reset(PeerId peer, bool on) override { reset_at_end_[peer] = on; }
  bool flushed() const override;
  void close() override;
  std::unique_ptr<Window> create_window(uint64_t key, std::span<const PeerId> others,
                                        size_t size_bytes) override;
  std::unique_ptr<Window> claim_window(uint64_t key, PeerId creator, std::span<const PeerId> others,
                                       size_t size_bytes) override;
  void decline_window(uint64_t key) override;

  SimProcess& process() const { return process_; }
  const Traffic& between_hosts() const { return traffic_; }

  // As SIGKILL. Some of what is still on its way to other hosts is lost.
  void crash();
  // Crashes after `sends` more messages, just before the next. That may be in the middle of a step.
  void crash_after_sends(int sends) { sends_until_crash_ = sends; }

 private:
  friend class Network;

  struct Packet {
    enum class Kind : uint8_t { hello, message, disconnect };

    Kind kind;
    std::vector<std::byte> bytes = {};
    DisconnectCause cause = DisconnectCause::ended;
    Time arrival = {};
  };
  // One end of a connection.
  struct Connection {
    SimTransport& owner;
    PeerId peer;
    bool remote;
    Connection* far_end = nullptr;  // Null if nothing gets through.
    bool dialled = false;
    bool wanted = false;  // Its owner has asked for it, and so is told if it fails.
    bool connected = false;
    bool lost = false;
    bool listed = false;      // In ready_.
    bool wants_room = false;  // Its owner waits for room in the far end's inbox.
    bool blocked = false;     // Nothing more that the far end sends will arrive.
    bool stalled = false;     // It is blocked behind a large packet, but sees the far end close.
    std::deque<Packet> inbox = {};
    size_t inbox_bytes = 0;
    std::vector<Packet> unsent = {};  // Until a connection between hosts is established.

    bool readable(Time now) const { return !inbox.empty() && inbox.front().arrival <= now; }
  };

  bool poll() override;
  Topics topics() const override { return kUrgentTopic; }

  Connection* find(PeerId peer) const;
  Connection& use(PeerId peer);
  Connection& add_connection(PeerId peer, bool remote);
  void post(Connection& to, Packet packet, Topics topics, Duration extra_delay = {});
  void receive(Connection& connection);
  void lose(Connection& connection, DisconnectCause cause, const std::string& detail);
  void disconnect(Connection& connection, DisconnectCause cause);
  void block(Connection& connection);
  void fail_after(Connection& connection, DisconnectCause cause, Duration delay);
  Duration time_to_notice() const;
  void apply_cut(Connection& connection, Cut cut);
  std::unique_ptr<Window> open_window(std::shared_ptr<std::byte> memory,
                                      std::span<const PeerId> others);

  Network& network_;
  SimProcess& process_;
  const std::string address_;
  const PeerId id_;
  bool closed_ = false;
  std::optional<int> sends_until_crash_;

  std::deque<Connection> all_connections_;
  std::unordered_map<PeerId, Connection*> connections_;  // The latest to each peer.
  std::vector<Connection*> ready_;
  std::unordered_map<PeerId, bool> reset_at_end_;
  std::unordered_map<uint64_t, std::shared_ptr<std::byte>> arrived_windows_;
  std::unordered_set<uint64_t> declined_windows_;
  Traffic traffic_;
};

// All the processes of a simulation, and the network between them. One thread runs it all.
class Network {
 public:
  Network(Timeline& timeline, NetworkOptions options) : timeline_(timeline), options_(options) {}

  Timeline& timeline() const { return timeline_; }
  const NetworkOptions& options() const { return options_; }

  // Starts a process that listens at `address`. Traces call it `id`.
  SimTransport& start(int id, uint64_t host, const std::string& address);

  // The cut is permanent. Both ends notice within about `keepalive` of the first packet that is
  // lost.
  void cut(SimTransport& a, SimTransport& b, Cut cut = Cut::silent);

  // Violations of the transport's contract by its users, and messages that a receiver refused.
  const std::vector<std::string>& violations() const { return violations_; }

 private:
  friend class SimTransport;

  PeerId id_of(const std::string& address);
  // What stops packets on their way from `sender` to `receiver`.
  std::optional<Cut> cut_before(PeerId receiver, PeerId sender) const;
  SimTransport* at(PeerId id) const { return listeners_[static_cast<size_t>(id)]; }

  Timeline& timeline_;
  const NetworkOptions options_;
  std::deque<SimProcess> processes_;
  std::deque<SimTransport> transports_;
  std::unordered_map<std::string, PeerId> ids_;
  std::vector<SimTransport*> listeners_;           // By PeerId.
  std::map<std::pair<PeerId, PeerId>, Cut> cuts_;  // By receiver and sender.
  std::vector<std::string> violations_;
};

}  // namespace plait::sim
