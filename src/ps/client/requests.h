#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "ps/net/peers.h"
#include "ps/shared_batches.h"

namespace plait::ps {

// One request, from its sending until its reply.
struct Exchange {
  Header header;
  BatchBuffer body = {};  // Only a push's may be shared.
  bool answered = false;
  bool started = false;  // See MessageType::started.
  Reply reply = {};

  // For a pull. `offsets` has where each Part's weights start, and then their end. `rows` has those
  // of the parts that have arrived.
  std::vector<size_t> offsets = {};
  std::optional<BatchBuffer> destination = std::nullopt;
  std::vector<Buffer> rows = {};
};

// Sizes that tests make small. A plain value.
struct ClientTuning {
  size_t max_private_bytes = BufferPool::kSmallBytes;  // See SharedBatches.
  size_t part_bytes = 240 << 10;
  // A server executes a request in one piece, so a batch beyond this is cut into several.
  size_t request_bytes = 16 << 20;
  // Back-pressure: the limits on what a worker has sent, and no reply has covered yet.
  size_t max_sent_bytes = 64 << 20;
  size_t max_sent_requests = 1024;
};

// A worker's requests that are under way. It numbers them, keeps them until a reply shows that
// every replica has them, and sends them again when a server is lost. It never blocks, and belongs
// to the Client's thread.
//
// A method that finds that the job cannot go on fails it, and throws.
class Requests {
 public:
  // Borrows `network`, `memory` and `buffers`.
  Requests(Network& network, SharedMemory& memory, std::shared_ptr<const ShardMap> map,
           const BufferPool& buffers, const ClientTuning& tuning);
  ~Requests();

  const Peers& peers() const { return peers_; }
  SharedBatches& batches() { return batches_; }

  // `exchange->header` names the partition and the request.
  void submit(const std::shared_ptr<Exchange>& exchange);
  // Takes in what has arrived.
  void poll();
  // Tells all servers that no more requests will come.
  void say_goodbye();

  // Whether `size_bytes` more may be sent, or nothing is under way.
  bool has_room(size_t size_bytes) const;
  bool has_uncovered(size_t partition) const { return !queues_[partition].uncovered.empty(); }
  // Counts the losses of servers.
  uint64_t failovers() const { return failovers_; }

  // For a worker that has long waited for `partition`: pings the servers, and leaves out one of the
  // partition's that has been silent for `limit`, if complete replicas can stand in for it.
  void probe(size_t partition, Time now, Seconds limit);
  // The server that holds up the partition, as far as is known.
  NodeId suspect(size_t partition) const;

  const char* call = "";  // The user's current call, for errors.
  // Set when a request is sent or an event is read. If memory runs out after that, this worker and
  // the servers may disagree on what comes next.
  bool is_exchanging = false;

 private:
  struct Queue {
    uint64_t last_id = 0;
    uint64_t covered = 0;
    uint32_t attempt = 0;
    // Both by ascending id. `unanswered` are covered, and still need a reply of their own.
    std::deque<std::shared_ptr<Exchange>> unanswered;
    std::deque<std::shared_ptr<Exchange>> uncovered;
  };
  // What the pings have shown of a server.
  struct Liveness {
    Time pinged_at = kNever;  // Of the ping that has no answer yet.
    bool is_complete = false;
  };

  void transmit(Exchange& exchange);
  void on_message(const Message& message);
  void cover(Queue& queue, uint64_t id);
  void take_rows(Exchange& pull, const Message& message);
  bool on_changes();
  void send_again(size_t partition);
  bool can_do_without(NodeId node) const;

  Network& network_;
  const ClientTuning tuning_;
  Peers peers_;
  SharedBatches batches_;
  const uint32_t worker_;
  std::vector<Queue> queues_;  // By partition.
  size_t uncovered_bytes_ = 0;
  size_t uncovered_requests_ = 0;
  uint64_t failovers_ = 0;
  bool has_said_goodbye_ = false;
  std::map<NodeId, Liveness> liveness_;
};

}  // namespace plait::ps
