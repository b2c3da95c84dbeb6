#pragma once

#include <array>
#include <atomic>
#include <map>
#include <set>
#include <unordered_map>

#include "cluster/keyed_mailbox.h"
#include "ps/protocol.h"
#include "transport/byte_stream.h"

namespace plait::ps {

// Carries a parameter-server job's messages, of any size, between the ranks of one runtime. When
// the job grows it gets a new runtime and so a new Link, its next "generation".
//
// There are three streams, or "lanes", to each peer. Requests, and what a replica passes on to the
// next, each wait for a window, so that they cannot fill a slow server's memory. All else flows
// freely, since the requests bound it.
//
// The event loop's lock guards it. The public methods take that lock themselves, unless they say
// otherwise.
class Link final : private GroupMailbox, private Loop::Pollable {
 public:
  enum Lane : uint8_t { kRequests, kLog, kOthers, kLanes };
  static Lane lane_of(MessageType type);

  // Called under the loop's lock.
  class Receiver {
   public:
    virtual ~Receiver() = default;
    virtual void on_message(uint32_t generation, Message message) = 0;
    virtual void on_loss(uint32_t generation, Loss loss) = 0;
    // That node's later messages are in the next generation.
    virtual void on_end(uint32_t generation, NodeId node) = 0;
    // The queue to that node has become long, or short again.
    virtual void on_congestion(uint32_t generation, NodeId node, bool congested) = 0;
    virtual void on_failure(NodeId node, Failure failure) = 0;
    // A message to that role has found no memory. Nothing more comes from its sender.
    virtual void on_out_of_memory(Role role) = 0;
    virtual void on_round(uint64_t round) = 0;
  };

  struct Options {
    uint64_t key = 0;  // Equal on all ranks, and used once in `mailbox`.
    uint32_t generation = 0;
    std::vector<NodeId> nodes = {};         // By rank. kNoNode for a rank that is not in the job.
    std::shared_ptr<void> owner = nullptr;  // Keeps the mailbox alive.
    size_t window_bytes = 4 << 20;
    size_t congested_bytes = 1 << 20;
    Fragmentation fragmentation = {};  // At most a quarter of the window at a time.
  };

  Link(KeyedMailbox& mailbox, Options options);
  ~Link() override;

  // Receives from now on. Borrows `receiver`.
  void start(Receiver& receiver);
  // Receives and sends nothing more. From generation 1 on it tells the peers. In generation 0 they
  // learn it from the job's group.
  void stop() noexcept;

  // These need no lock.
  Loop& loop() const { return mailbox_.messenger().loop(); }
  const Roster& roster() const { return mailbox_.messenger().roster(); }
  uint32_t generation() const { return options_.generation; }
  const std::shared_ptr<void>& owner() const { return options_.owner; }
  NodeId node_of(ProcessId rank) const { return options_.nodes[rank]; }
  std::optional<ProcessId> rank_of(NodeId node) const;
  // Whether end() has been called, and all messages have left.
  bool has_ended() const { return has_ended_.load(); }

  // Both return false, having sent nothing, after end().
  bool send(NodeId to, Header header, const Buffer& body);
  bool send_now(NodeId to, Header header, Bytes body);
  // To all other nodes.
  void send_failure(const Failure& failure);
  void send_round(uint64_t round);
  // Widens that node's window.
  void release(NodeId node, Lane lane, size_t size_bytes);
  size_t release_bytes() const { return options_.window_bytes / 8; }
  void forget(NodeId node);
  // Sends what is queued, and then tells every node that no more will come.
  void end();

  // Needs the loop's lock. For a departure that the roster does not know, such as from a group.
  void lose(ProcessId rank, const Departure& departure);

  // While one exists, a message wakes a thread that waits on the loop.
  class WakeOnMessage {
   public:
    explicit WakeOnMessage(Link& link);
    WakeOnMessage(const WakeOnMessage&) = delete;
    WakeOnMessage& operator=(const WakeOnMessage&) = delete;
    ~WakeOnMessage() { --link_.waiting_threads_; }

   private:
    Link& link_;
  };

 private:
  enum class Frame : uint8_t { first, more, whole, grant, end, failure, round, leave };
  struct FrameHead {
    uint64_t key;
    Frame frame;
    Lane lane = kOthers;
    std::array<uint8_t, 6> unused = {};
  };
  struct Outgoing {
    Header header;
    Buffer body;
    bool started = false;
  };
  // One lane, in both directions.
  struct Stream {
    StreamSender<Outgoing> sender = StreamSender<Outgoing>();
    StreamReceiver<Message> receiver = StreamReceiver<Message>();
    // Positions in what is received: what the server has finished with, the end of the latest
    // message, and the latest grant.
    uint64_t released = 0, announced = 0, granted = 0;

    uint64_t queued_bytes() const { return sender.pushed() - sender.sent(); }
  };
  struct Peer {
    std::array<Stream, kLanes> lanes;
    bool congested = false;
    bool forgotten = false;
  };

  void on_message(ProcessId sender, MessageKind kind, Reader& body) override;
  void on_departures(std::span<const Rank> ranks) override;
  bool poll() override;
  Topics topics() const override;

  Peer& peer(ProcessId rank);
  void send_frame(ProcessId to, Frame frame, Urgency urgency, Bytes body = {});
  void send_with_header(ProcessId to, Frame frame, Lane lane, const Header& header, Bytes body);
  void broadcast(Frame frame, Bytes body);
  bool pump(ProcessId to);
  bool begin_message(ProcessId sender, Lane lane, Reader& body);
  void grant_if_due(ProcessId to, Lane lane);
  void drop(ProcessId rank);

  const Options options_;  // First, so that its owner is released last.
  KeyedMailbox& mailbox_;
  std::map<NodeId, ProcessId> ranks_;
  const BufferPool buffers_;
  Receiver* receiver_ = nullptr;
  std::unordered_map<Rank, Peer> peers_;
  std::set<Rank> sending_;  // The peers for which something is queued.
  bool ending_ = false;
  std::atomic<bool> has_ended_{false};
  std::atomic<int> waiting_threads_{0};
};

}  // namespace plait::ps
