// Puts what the Links of all generations deliver into one order, in the inboxes of a process's
// worker and server. `mutex_` guards the Node. No method calls a Link, or releases one, while it
// holds that mutex, since Links take their event loop's lock.

#include "ps/net/node.h"

#include <algorithm>

#include "base/text.h"

namespace plait::ps {

Node::Node(NodeId self, std::shared_ptr<const ShardMap> map, const std::shared_ptr<Link>& link,
           std::function<void(const Failure&)> fail_all)
    : self_(self), fail_all_(std::move(fail_all)), links_{link}, map_(std::move(map)) {
  worker_.is_open = map_->worker_index(self).has_value();
  server_.is_open = map_->server_index(self).has_value();
  for (const auto& [node, host] : map_->hosts) {
    if (node != self) peers_[node].generation = link->generation();
  }
  try {
    link->start(*this);
  } catch (...) {
    link->stop();
    throw;
  }
}

std::shared_ptr<Link> Node::link() const {
  const ScopedLock lock(mutex_);
  return links_.back();
}

std::vector<std::shared_ptr<Link>> Node::links() const {
  const ScopedLock lock(mutex_);
  return links_;
}

std::shared_ptr<const ShardMap> Node::map() const {
  const ScopedLock lock(mutex_);
  return map_;
}

bool Node::is_lost(NodeId node) const {
  const ScopedLock lock(mutex_);
  return node != self_ && !peers_.contains(node);
}

void Node::move_to(const std::shared_ptr<Link>& link, const std::shared_ptr<const ShardMap>& map) {
  const std::shared_ptr<Link> old = this->link();
  const std::shared_ptr<const ShardMap> old_map = this->map();
  for (const auto& [node, host] : old_map->hosts) {
    if (!map->has(node)) forget(node);
  }
  {
    const ScopedLock lock(mutex_);
    for (const auto& [node, host] : map->hosts) {
      if (!old_map->has(node)) peers_[node].generation = link->generation();
    }
  }
  link->start(*this);  // Its messages are held until it is in `links_`.
  {
    const ScopedLock lock(mutex_);
    links_.push_back(link);
    map_ = map;
    post(map);
    for (const auto& [node, host] : map->hosts) replay(node);
    wake();
  }
  old->end();  // This also wakes the threads that wait on its loop.
}

void Node::release_old_links() {
  std::vector<std::shared_ptr<Link>> released;
  const ScopedLock lock(mutex_);  // Declared second, and so unlocked first.
  const auto is_read = [&](const auto& peer) PLAIT_REQUIRES(mutex_) {
    return peer.second.generation == links_.front()->generation();
  };
  while (links_.size() > 1 && links_.front()->has_ended() &&
         std::ranges::none_of(peers_, is_read)) {
    released.push_back(std::move(links_.front()));
    links_.erase(links_.begin());
  }
}

// Allocates nothing, since it also runs after a lack of memory.
void Node::stop() noexcept {
  for (size_t i = 0;; ++i) {
    std::shared_ptr<Link> link;
    {
      const ScopedLock lock(mutex_);
      if (i == links_.size()) break;
      link = links_[i];
    }
    link->stop();
  }
  const ScopedLock lock(mutex_);
  peers_.clear();
  worker_.events.clear();
  server_.events.clear();
}

void Node::wake() const { links_.back()->loop().wakeup().notify(kLocalTopic); }

void Node::post(Event event) {
  const auto add = [](Inbox& inbox, Event added) {
    if (!inbox.is_open) return;
    inbox.events.push_back(std::move(added));
    inbox.has_news = true;
  };
  if (const auto* const message = std::get_if<Message>(&event)) {
    Inbox& to = inbox(message->header.to);
    return add(to, std::move(event));
  }
  add(worker_, event);
  add(server_, std::move(event));
}

// Posts what has been held of the generation that is now read from that node.
void Node::replay(NodeId node) {
  const auto found = peers_.find(node);
  if (found == peers_.end()) return;
  for (Delivery& delivery : std::exchange(found->second.held, {})) {
    deliver(node, std::move(delivery));
  }
}

void Node::deliver(NodeId node, Delivery delivery) {
  const auto found = peers_.find(node);
  if (found == peers_.end()) return;
  Peer& peer = found->second;
  const uint32_t latest = links_.back()->generation();
  if (delivery.generation > std::min(peer.generation, latest)) {
    return peer.held.push_back(std::move(delivery));
  }
  // A peer closes an old runtime once both have moved on, which is no loss. If it has really gone,
  // the next Link says so, after the messages that it has sent there.
  if (delivery.generation < peer.generation) return;
  if (!delivery.event) {
    ++peer.generation;
    return replay(node);
  }
  if (std::holds_alternative<Loss>(*delivery.event)) peers_.erase(found);
  post(std::move(*delivery.event));
}

void Node::on_message(uint32_t generation, Message message) {
  const ScopedLock lock(mutex_);
  const NodeId from = message.from;
  message.generation = generation;
  deliver(from, {generation, std::move(message)});
  if (generation != links_.back()->generation()) wake();
}

void Node::on_loss(uint32_t generation, Loss loss) {
  const ScopedLock lock(mutex_);
  const NodeId node = loss.node;
  deliver(node, {generation, std::move(loss)});
  wake();
}

void Node::on_end(uint32_t generation, NodeId node) {
  const ScopedLock lock(mutex_);
  deliver(node, {generation, std::nullopt});
  wake();
}

void Node::on_congestion(uint32_t generation, NodeId node, bool congested) {
  const ScopedLock lock(mutex_);
  if (congested) {
    congested_.emplace(node, generation);
    return;
  }
  congested_.erase({node, generation});
  server_.has_news = true;
  wake();
}

void Node::on_failure(NodeId node, Failure failure) {
  if (!is_lost(node)) fail_here(failure);
}

void Node::on_out_of_memory(Role role) {
  const ScopedLock lock(mutex_);
  inbox(role).is_out_of_memory = true;
  inbox(role).has_news = true;
  wake();
}

void Node::on_round(uint64_t round) {
  const ScopedLock lock(mutex_);
  requested_round_ = std::max(requested_round_.load(), round);
}

void Node::fail_here(const Failure& failure) {
  const ScopedLock lock(mutex_);
  if (failed_.load()) return;
  failure_ = failure;
  failed_ = true;
  wake();
}

void Node::fail(const Failure& failure) {
  if (failed_.load()) return;
  if (fail_all_) return fail_all_(failure);
  fail_here(failure);
  const bool blames = failure.kind == Failure::Kind::peer || failure.kind == Failure::Kind::timeout;
  link()->send_failure(blames ? failure : worker_.blame(self_, " gave up: " + failure.text));
}

void Node::forget(NodeId node) {
  {
    const ScopedLock lock(mutex_);
    peers_.erase(node);
  }
  for (const std::shared_ptr<Link>& link : links()) link->forget(node);
}

void Node::send_to_self(const Header& header, const Buffer& body) {
  const ScopedLock lock(mutex_);
  post(Message{self_, header, body});
  wake();
}

std::optional<Event> Node::Inbox::receive() {
  if (!has_news.load()) return std::nullopt;
  const ScopedLock lock(node_.mutex_);
  if (is_out_of_memory) throw std::bad_alloc();
  has_news = events.size() > 1;
  if (events.empty()) return std::nullopt;
  std::optional<Event> event = std::move(events.front());
  events.pop_front();
  return event;
}

// A Link refuses a message only after move_to() has added the next Link, so a retry uses that one.
void Node::Inbox::send(NodeId to, const Header& header, const Buffer& body) {
  if (to == self()) return node_.send_to_self(header, body);
  while (!node_.link()->send(to, header, body)) {
  }
}

void Node::Inbox::send_now(NodeId to, const Header& header, Bytes body) {
  if (to == self()) return node_.send_to_self(header, node_.buffers_.copy(body));
  while (!node_.link()->send_now(to, header, body)) {
  }
}

// No Link reports the loss of a forgotten node, so this posts the Loss to both roles. The calling
// role knows of it already, and ignores it.
void Node::Inbox::forget(const Loss& loss) {
  {
    const ScopedLock lock(node_.mutex_);
    if (node_.peers_.erase(loss.node) != 0) node_.post(loss);
    node_.wake();
  }
  node_.forget(loss.node);
}

bool Node::Inbox::has_room(NodeId to) const {
  const ScopedLock lock(node_.mutex_);
  const auto found = node_.congested_.lower_bound({to, 0});
  return found == node_.congested_.end() || found->first != to;
}

// An earlier generation's messages have no window any more, and must not widen the new one.
void Node::Inbox::release(const Message& message) {
  const std::shared_ptr<Link> link = node_.link();
  if (message.from == self() || message.generation != link->generation()) return;
  const Link::Lane lane = Link::lane_of(message.header.type);
  size_t& size_bytes = unreleased_[{message.from, lane}];
  size_bytes += std::max<size_t>(message.body.size_bytes(), 1);
  if (size_bytes < link->release_bytes()) return;
  link->release(message.from, lane, std::exchange(size_bytes, 0));
}

Failure Node::Inbox::blame(NodeId node, std::string_view what) const {
  const std::shared_ptr<Link> link = node_.link();
  const std::optional<ProcessId> rank = link->rank_of(node);
  if (!rank) return {Failure::Kind::peer, str_format("a rank of the job{}", what)};
  return {Failure::Kind::peer, link->roster()[*rank].describe().append(what), {*rank}};
}

}  // namespace plait::ps
