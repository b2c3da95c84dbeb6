#pragma once

#include <map>
#include <memory>
#include <vector>

#include "ps/net/network.h"

namespace plait::ps {

// What a Client or a Server knows of the other nodes: the shard map, and which nodes are lost. It
// belongs to its owner's thread.
//
// Nobody coordinates a failover. Each node takes a partition's chain to be the map's, less the lost
// nodes. Where there are replicas, a node that learns of a loss passes it on before it sends
// anything else. So a receiver never acts on a message while it still counts on a node that the
// sender has given up, and two sides that give up each other cannot both serve the same worker.
class Peers {
 public:
  // Borrows `network`.
  Peers(Network& network, std::shared_ptr<const ShardMap> map);

  const ShardMap& map() const { return *map_; }
  const Policy& policy() const { return map_->policy; }
  bool is_lost(NodeId node) const { return !map_->has(node) || losses_.contains(node); }
  bool is_on_this_host(NodeId node) const { return map_->share_host(node, network_.self()); }
  // The nodes that hold a partition or are being filled with it, from the head on.
  const std::vector<NodeId>& chain(size_t partition) const { return chains_[partition]; }
  // The PeerError for a partition that has no complete replica left.
  Failure no_copy_left(std::string_view context, size_t partition) const;

  // A node that has been lost, with the roles that it had.
  struct LostNode {
    Loss loss;
    std::optional<size_t> server;
    std::optional<size_t> worker;
  };
  // The next message from a node that is not lost. Other events are handled on the way. It returns
  // early, with nothing, if they have changed something: take_changes() is then true.
  // Throws if the job cannot go on here, having failed it.
  std::optional<Message> receive();
  // Whether the chains may have changed since the last call. Appends the nodes that were lost.
  bool take_changes(std::vector<LostNode>& lost);
  // Counts a node as lost, which may be this one.
  void lose(const Loss& loss);

 private:
  void adopt(std::shared_ptr<const ShardMap> map);
  void announce(const Loss& loss);
  void require_majority(const Loss& latest);
  void find_chains();

  Network& network_;
  std::shared_ptr<const ShardMap> map_;
  std::map<NodeId, Loss> losses_;                      // Of the nodes that the map has.
  std::vector<std::optional<Failure>> server_losses_;  // Each server's latest.
  std::vector<std::vector<NodeId>> chains_;
  std::vector<LostNode> newly_lost_;
  bool changed_ = false;
};

}  // namespace plait::ps
