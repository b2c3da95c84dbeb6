#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <set>

#include "plait/mutex.h"
#include "ps/net/link.h"
#include "ps/net/network.h"

namespace plait::ps {

// One process's connection to its parameter-server job: an inbox for each role, and the job's
// failure. It joins the generations of Links into one Network. A peer's messages on a new Link are
// held until that peer has ended the old one, so their order stays.
//
// Any thread may call it. `mutex_` guards its state, and is taken under an event loop's lock, never
// the other way round. Links call it under their loop's lock.
class Node final : private Link::Receiver {
 public:
  // Starts `link`. If `fail_all` is set, fail() calls it instead of sending the failure itself.
  Node(NodeId self, std::shared_ptr<const ShardMap> map, const std::shared_ptr<Link>& link,
       std::function<void(const Failure&)> fail_all = nullptr);
  ~Node() override { stop(); }

  NodeId self() const { return self_; }
  // A role's Network is for one thread at a time.
  Network& network(Role role) { return inbox(role); }
  // Whether that role has an event or new room to send, or the job has failed. Only reads atomics.
  bool has_news(Role role) const { return inbox(role).has_news.load() || failed_.load(); }

  // The latest generation. A thread that waits for news turns the loop of this Link.
  std::shared_ptr<Link> link() const;
  std::shared_ptr<const ShardMap> map() const;
  bool is_lost(NodeId node) const;

  // Goes on in the next generation, and gives each role the map.
  void move_to(const std::shared_ptr<Link>& link, const std::shared_ptr<const ShardMap>& map);
  // Releases the Links of earlier generations that have carried their last message.
  void release_old_links();
  // Receives and sends nothing more, and drops what has not been read.
  void stop() noexcept;

  // See Link::send_round(). The highest number that any node has sent.
  uint64_t requested_round() const { return requested_round_.load(); }

  void fail(const Failure& failure);
  void fail_here(const Failure& failure);
  // Null until the job has failed. It never changes afterwards.
  const Failure* failure() const { return failed_.load() ? &failure_ : nullptr; }

 private:
  class Inbox final : public Network {
   public:
    explicit Inbox(Node& node) : node_(node) {}

    NodeId self() const override { return node_.self_; }
    std::optional<Event> receive() override;
    void send(NodeId to, const Header& header, const Buffer& body) override;
    void send_now(NodeId to, const Header& header, Bytes body) override;
    bool has_room(NodeId to) const override;
    void release(const Message& message) override;
    void forget(const Loss& loss) override;
    Failure blame(NodeId node, std::string_view what) const override;
    void fail(const Failure& failure) override { node_.fail(failure); }
    void fail_here(const Failure& failure) override { node_.fail_here(failure); }

    bool is_open = false;           // Whether the node has this role. Immutable.
    std::deque<Event> events;       // Guarded by the node's mutex.
    bool is_out_of_memory = false;  // Likewise. receive() then throws.
    std::atomic<bool> has_news{false};

   private:
    Node& node_;
    // Released bytes that the Link has not been told of yet, since telling it takes the loop's
    // lock.
    std::map<std::pair<NodeId, Link::Lane>, size_t> unreleased_;
  };

  // What a Link has delivered. An empty `event` means that the peer has ended that generation.
  struct Delivery {
    uint32_t generation;
    std::optional<Event> event;
  };
  struct Peer {
    uint32_t generation = 0;  // That of the Link from which its messages are now taken.
    std::deque<Delivery> held = {};
  };

  void on_message(uint32_t generation, Message message) override;
  void on_loss(uint32_t generation, Loss loss) override;
  void on_end(uint32_t generation, NodeId node) override;
  void on_congestion(uint32_t generation, NodeId node, bool congested) override;
  void on_failure(NodeId node, Failure failure) override;
  void on_out_of_memory(Role role) override;
  void on_round(uint64_t round) override;

  Inbox& inbox(Role role) { return role == Role::worker ? worker_ : server_; }
  const Inbox& inbox(Role role) const { return role == Role::worker ? worker_ : server_; }
  void deliver(NodeId node, Delivery delivery) PLAIT_REQUIRES(mutex_);
  void replay(NodeId node) PLAIT_REQUIRES(mutex_);
  void post(Event event) PLAIT_REQUIRES(mutex_);
  void wake() const PLAIT_REQUIRES(mutex_);
  void send_to_self(const Header& header, const Buffer& body);
  std::vector<std::shared_ptr<Link>> links() const;
  void forget(NodeId node);

  const NodeId self_;
  const std::function<void(const Failure&)> fail_all_;
  const BufferPool buffers_{/*max_idle_bytes=*/0};
  Inbox worker_{*this};
  Inbox server_{*this};

  mutable Mutex mutex_;
  std::vector<std::shared_ptr<Link>> links_ PLAIT_GUARDED_BY(mutex_);  // The oldest first.
  std::shared_ptr<const ShardMap> map_ PLAIT_GUARDED_BY(mutex_);
  std::map<NodeId, Peer> peers_ PLAIT_GUARDED_BY(mutex_);  // The other nodes that are not lost.
  std::set<std::pair<NodeId, uint32_t>> congested_ PLAIT_GUARDED_BY(mutex_);  // With a generation.
  std::atomic<uint64_t> requested_round_{0};
  Failure failure_;  // Written once, under mutex_, before failed_ is set.
  std::atomic<bool> failed_{false};
};

}  // namespace plait::ps
