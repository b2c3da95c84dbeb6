#pragma once

#include <memory>
#include <optional>
#include <variant>

#include "ps/protocol.h"
#include "ps/shard_map.h"

// All that a Client or a Server knows of the world. No method blocks, and each object is used by
// one thread at a time.

namespace plait::ps {

// A message, the loss of a node, or the map of a job that has grown. A node's Loss comes after all
// of its messages that will ever come. A map comes before any message that was sent under it.
using Event = std::variant<Message, Loss, std::shared_ptr<const ShardMap>>;

// One role of one node: its reliable, ordered messages to and from the others.
class Network {
 public:
  virtual ~Network() = default;

  virtual NodeId self() const = 0;
  virtual std::optional<Event> receive() = 0;

  // Queues the message, and keeps `body` alive until it has left. It must not change meanwhile.
  virtual void send(NodeId to, const Header& header, const Buffer& body = {}) = 0;
  // For a short message, which may overtake earlier ones, but is overtaken by none.
  virtual void send_now(NodeId to, const Header& header, Bytes body = {}) = 0;
  // False while much is queued for that node, not counting requests.
  virtual bool has_room(NodeId to) const = 0;
  // A server has finished with a request, or with a message from the replica before it. Those leave
  // only while few earlier ones of their kind are waiting at the server.
  virtual void release(const Message& message) = 0;

  // Drops what is queued for that node, and all that it sends from now on. The other role of
  // this node gets the Loss, if it has not had one.
  virtual void forget(const Loss& loss) = 0;
  // A PeerError that blames the node: "rank 3 (host b, pid 912)", and then `what`.
  virtual Failure blame(NodeId node, std::string_view what) const = 0;
  // Ends the job, on all nodes or only on this one.
  virtual void fail(const Failure& failure) = 0;
  virtual void fail_here(const Failure& failure) = 0;
};

// Memory that the nodes of one host can share.
class SharedMemory {
 public:
  virtual ~SharedMemory() = default;

  // Memory that is freed is never handed out again, so a peer's late write harms nothing.
  virtual std::shared_ptr<void> allocate(size_t size_bytes) = 0;
  // Where memory from allocate() lies.
  virtual SharedBuffer locate(Bytes memory) = 0;
  // Maps the memory of a node on this host. The Buffer keeps the mapping alive. Returns nothing if
  // that node has ended.
  virtual std::optional<Buffer> map(NodeId owner, const SharedBuffer& shared,
                                    size_t size_bytes) = 0;
};

}  // namespace plait::ps
