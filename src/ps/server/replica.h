#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "ps/net/peers.h"
#include "ps/server/fill.h"
#include "ps/server/state_machine.h"

namespace plait::ps {

// Sizes that tests make small. A plain value.
struct ServerTuning {
  // A server applies deferred updates and fills a replica in portions of this size. A request that
  // arrives meanwhile waits for at most one portion.
  size_t portion_bytes = 512 << 10;
};

// What the replicas of one server have in common. They borrow all of it.
struct ReplicaContext {
  Network& network;
  SharedMemory& memory;
  const Peers& peers;
  const BufferPool& buffers;
  ShardContext shards;
  Trace* trace;
  ServerTuning tuning;
};

// One server's place in the chain of one partition (see protocol.h). It takes the workers' requests
// if it is the head, and else the entries of the replica before it. It passes them on to the next,
// and fills that if it is new. It belongs to the Server's thread, so there is no lock.
class Replica final : private StateMachine::Output {
 public:
  // `place` is this server's position among the partition's holders.
  Replica(const ReplicaContext& context, size_t partition, size_t place);

  // Queues a message for this partition, from a node that is not lost.
  void receive(Message message);
  // A worker has ended without a goodbye, and the job goes on. `cause` says how.
  void on_worker_lost(size_t worker, const Failure& cause);
  // Does a bounded amount of work: a request of each worker or one entry, and a portion of a fill.
  // Returns whether there was any. Throws if the job cannot go on, having failed it.
  bool advance();
  // For a server with nothing else to do. Returns whether there was a deferred update.
  bool apply_deferred();

  // Null until the replica is complete.
  StateMachine* state() { return is_complete_ ? &*state_ : nullptr; }
  const StateMachine* state() const { return is_complete_ ? &*state_ : nullptr; }

 private:
  // What this replica does about the next one.
  enum class Downstream : uint8_t {
    none,      // It is the tail, and fills no other.
    filling,   // It is the tail, and `next_` gets its entries and rows.
    complete,  // `next_` is complete, and gets its entries.
    unknown,   // The next one has been lost. The one after it has not said what it has.
  };
  struct KeptEntry {
    StateMachine::Entry entry;
    bool is_repeat;
  };
  struct Successor {
    bool is_complete;
    uint64_t index;
  };

  bool is_tail() const override {
    return is_complete_ && (downstream_ == Downstream::none || downstream_ == Downstream::filling);
  }
  void send_to_worker(Header header, const Buffer& body) override;

  void reset_state();
  NodeId neighbour(ptrdiff_t distance) const;
  void update_neighbours();
  void resume_log(uint64_t index);
  bool take_requests();
  bool take_from_previous();
  bool map_memory(StateMachine::Entry& entry);
  void run(const StateMachine::Entry& entry);
  void forward(const StateMachine::Entry& entry);
  void keep(const StateMachine::Entry& entry, bool is_repeat);
  bool fill();
  void send_snapshot(MessageType type);
  void send_records(const Records& records);
  void restore(const Message& snapshot);
  void set_ignores_limits(bool ignores);

  const ReplicaContext& context_;
  const uint32_t partition_;
  const size_t place_;
  std::optional<StateMachine> state_;  // Empty until a fill has begun.
  bool is_complete_;
  uint64_t index_ = 0;  // Of the latest entry.

  NodeId previous_;  // kNoNode for the head.
  std::deque<Message> from_previous_;
  std::vector<std::deque<Message>> requests_;  // By worker.
  std::map<size_t, Failure> lost_workers_;
  bool is_stuck_ = false;  // A dead worker's push cannot be read, so the job is about to fail.

  NodeId next_;
  Downstream downstream_;
  std::map<NodeId, Successor> successors_;  // What the `follow` messages have said.
  std::optional<Fill> fill_;
  // Entries that the tail may lack. Kept only where a replica can be lost from between two others.
  std::deque<KeptEntry> log_;
};

}  // namespace plait::ps
