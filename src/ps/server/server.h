#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ps/server/replica.h"

namespace plait::ps {

// One parameter server: its replicas of some partitions, and what it does when a node is lost. It
// never blocks, except on the files of a checkpoint. Its owner calls poll() whenever the Network
// has news, and until that returns false. It belongs to one thread at a time, so there is no lock.
class Server {
 public:
  struct Options {
    Trace* trace = nullptr;
    std::function<void(const std::string&)> warn = nullptr;
    ServerTuning tuning = {};
  };

  // Borrows `network`, `memory`, and what `shards` refers to. The partition in `shards` is unused.
  Server(Network& network, SharedMemory& memory, std::shared_ptr<const ShardMap> map,
         const ShardContext& shards, Options options);

  // Does a bounded amount of work, and returns whether there was any. Throws if the job cannot go
  // on here, having failed it, or for a fault of this server's own.
  bool poll();
  // After such a fault, in a job that has replicas: lets the others go on without this node. Throws
  // what poll() would.
  void leave(const std::string& reason);

  // The workers that have neither said goodbye nor been lost. Without any, the server is done.
  std::vector<size_t> open_workers() const;
  bool is_done() const { return ended_workers_ == has_ended_.size(); }
  // The barriers that have ended on all of its complete replicas.
  uint64_t barriers() const;
  std::optional<StateMachine::Wait> wait() const;
  // Whether this is the first server that is not lost. Only that one prints the job's warnings.
  bool is_first() const;
  const Peers& peers() const { return peers_; }
  // Null unless this server has a complete replica of that partition.
  StateMachine* state_of(size_t partition);

 private:
  void on_message(Message message);
  bool on_changes();
  void on_worker_lost(size_t worker, const Loss& loss);
  void warn_if_first(const std::string& text) const;
  bool is_complete() const;

  Network& network_;
  const Options options_;
  Peers peers_;
  const BufferPool buffers_;
  const ReplicaContext context_;
  std::map<size_t, Replica> replicas_;  // By partition.
  std::vector<bool> has_ended_;         // By worker.
  size_t ended_workers_ = 0;
};

}  // namespace plait::ps
