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
  // A message between sites takes `latency`, and up to `jitter` more. Within a site it is there at
  // once.
  Duration latency = std::chrono::microseconds(20);
  Duration jitter = std::chrono::microseconds(40);
  // How long it takes to notice a cut link.
  Duration keepalive = std::chrono::milliseconds(700);
  // has_room() says no beyond this many unread bytes.
  size_t room_bytes = 256 << 10;
  bool may_read_peers = true;
  // One message in so many is damaged on its way; 0 is none.
  int damage_odds = 0;

  // Only crossing between sites takes time, so elapsed time over `latency` counts rounds.
  static NetworkOptions in_rounds() {
    return {.wake_delay = {}, .latency = std::chrono::microseconds(1), .jitter = {}};
  }
};

// One process's, with other sites.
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

// Behaves as shared memory within a site, and as a RemoteTransport between sites. Connects on
// first use.
class SimTransport final : public Transport, private Loop::Client {
 public:
  SimTransport(Network& network, SimProcess& process, std::string address);

  void set_receiver(Receiver& receiver) override { receiver_ = &receiver; }
  const std::string& address() const override { return address_; }
  PeerId peer(const std::string& address) override;
  void connect(PeerId peer) override;
  bool connected(PeerId peer) const override;
  void send(PeerId peer, Pieces message, Urgency urgency) override;
  bool has_room(PeerId peer, size_t size_bytes) override;
  void end_with_reset(PeerId peer, bool on) override { reset_at_end_[peer] = on; }
  bool flushed() const override;
  void close() override;
  std::unique_ptr<Window> create_window(uint64_t key, std::span<const PeerId> others,
                                        size_t size_bytes) override;
  std::unique_ptr<Window> claim_window(uint64_t key, PeerId creator, std::span<const PeerId> others,
                                       size_t size_bytes) override;
  void decline_window(uint64_t key) override;

  SimProcess& process() const { return process_; }
  const Traffic& between_sites() const { return traffic_; }

  // As SIGKILL. Some of what is still on its way to other sites is lost.
  void crash();
  // The same, in place of the send after the next `sends`: so between two sends of one step.
  void crash_after_sends(int sends) { sends_until_crash_ = sends; }

 private:
  friend class Network;

  struct Packet {
    enum class Kind : uint8_t { hello, message, loss };

    Kind kind;
    std::vector<std::byte> bytes = {};
    Loss loss = Loss::ended;
    Time arrival = {};
  };
  // One end of a connection.
  struct Link {
    SimTransport& owner;
    PeerId peer;
    bool remote;
    Link* twin = nullptr;  // Null if nothing gets through.
    bool dialled = false;
    bool wanted = false;  // Its owner has asked for it, and so hears if it fails.
    bool connected = false;
    bool lost = false;
    bool listed = false;   // In ready_.
    bool starved = false;  // Waits for room at its twin.
    bool blocked = false;  // Nothing more that its twin sends will arrive.
    bool stalled = false;  // It is blocked behind a large packet, but hears of its twin's end.
    std::deque<Packet> inbox = {};
    size_t inbox_bytes = 0;
    std::vector<Packet> unsent = {};  // Until a link between sites is connected.

    bool readable(Time now) const { return !inbox.empty() && inbox.front().arrival <= now; }
  };

  bool poll() override;
  Topics topics() const override { return kUrgentTopic; }

  Link* find(PeerId peer) const;
  Link& use(PeerId peer);
  Link& add_link(PeerId peer, bool remote);
  void post(Link& to, Packet packet, Topics topics, Duration extra_delay = {});
  void receive(Link& link);
  void lose(Link& link, Loss loss, const std::string& detail);
  void hang_up(Link& link, Loss loss);
  void block(Link& link);
  void fail_after(Link& link, Loss loss, Duration delay);
  Duration time_to_notice() const;
  void sever(Link& link, Cut cut);
  std::unique_ptr<Window> open_window(std::shared_ptr<std::byte> memory,
                                      std::span<const PeerId> others);

  Network& network_;
  SimProcess& process_;
  const std::string address_;
  const PeerId id_;
  Receiver* receiver_ = nullptr;
  bool closed_ = false;
  std::optional<int> sends_until_crash_;

  std::deque<Link> all_links_;
  std::unordered_map<PeerId, Link*> links_;  // The latest to each peer.
  std::vector<Link*> ready_;
  std::unordered_map<PeerId, bool> reset_at_end_;
  std::unordered_map<uint64_t, std::shared_ptr<std::byte>> arrived_windows_;
  std::unordered_set<uint64_t> declined_windows_;
  Traffic traffic_;
};

// All the processes of a simulation, and what lies between them.
class Network {
 public:
  Network(Timeline& timeline, NetworkOptions options) : timeline_(timeline), options_(options) {}

  Timeline& timeline() const { return timeline_; }
  const NetworkOptions& options() const { return options_; }

  // Starts a process that listens at `address`. Traces call it `id`.
  SimTransport& start(int id, uint64_t site, const std::string& address);

  // It lasts. Both notice within about `keepalive` of the first packet that is lost.
  void cut(SimTransport& a, SimTransport& b, Cut cut = Cut::silent);

  // Breaches of the transport's contract by its users, and messages that a receiver refused.
  const std::vector<std::string>& complaints() const { return complaints_; }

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
  std::vector<std::string> complaints_;
};

}  // namespace plait::sim
