// Sends a worker's requests, matches the replies, and repeats the requests after a failover. It
// belongs to the Client's thread, so there is no lock.
//
// A partition executes a worker's requests in order. So a reply "covers" all earlier ones: every
// replica has them.

#include "ps/client/requests.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace plait::ps {

Requests::Requests(Network& network, SharedMemory& memory, std::shared_ptr<const ShardMap> map,
                   const BufferPool& buffers, const ClientTuning& tuning)
    : network_(network),
      tuning_(tuning),
      peers_(network, std::move(map)),
      batches_(memory, peers_, buffers, tuning.max_private_bytes),
      worker_(peers_.map().worker_index(network.self()).value_or(0)),
      queues_(peers_.map().partitions()) {}

// If the job can go on without this worker, its servers may still read the pushes that it has lent.
Requests::~Requests() {
  if (has_said_goodbye_ || peers_.map().needs_all_workers()) return;
  try {
    for (const Queue& queue : queues_) {
      for (const std::shared_ptr<Exchange>& exchange : queue.uncovered) {
        if (exchange->body.shared) batches_.keep_while_lent(exchange->body.rows);
      }
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it keeps those that it can.
  }
  batches_.abandon();
}

bool Requests::has_room(size_t size_bytes) const {
  return uncovered_requests_ == 0 || (uncovered_bytes_ + size_bytes <= tuning_.max_sent_bytes &&
                                      uncovered_requests_ < tuning_.max_sent_requests);
}

void Requests::submit(const std::shared_ptr<Exchange>& exchange) {
  is_exchanging = true;
  Queue& queue = queues_[exchange->header.partition];
  exchange->header.worker = worker_;
  exchange->header.id = ++queue.last_id;
  queue.uncovered.push_back(exchange);
  ++uncovered_requests_;
  uncovered_bytes_ += exchange->body.rows.size_bytes();
  if (exchange->body.shared) batches_.lent_bytes += exchange->body.rows.size_bytes();
  transmit(*exchange);
}

void Requests::transmit(Exchange& exchange) {
  Header header = exchange.header;
  const std::vector<NodeId>& chain = peers_.chain(header.partition);
  if (chain.empty()) {
    const Failure failure =
        peers_.no_copy_left(str_format("parameter server: {}", call), header.partition);
    network_.fail(failure);
    failure.raise();
  }
  const Queue& queue = queues_[header.partition];
  header.attempt = queue.attempt;
  header.covered = queue.covered;
  header.oldest = (queue.unanswered.empty() ? queue.uncovered : queue.unanswered)[0]->header.id;
  const bool lends = exchange.body.shared && peers_.is_on_this_host(chain.front());
  if (lends || exchange.destination) {
    const BatchBuffer& memory = lends ? exchange.body : *exchange.destination;
    header.shared = memory.shared;
    header.shared_bytes = memory.rows.size_bytes();
  }
  network_.send(chain.front(), header, lends ? Buffer() : exchange.body.rows);
}

void Requests::say_goodbye() {
  has_said_goodbye_ = true;
  for (const NodeId server : peers_.map().servers) {
    if (!peers_.is_lost(server)) network_.send_now(server, {MessageType::goodbye, Role::server});
  }
}

void Requests::poll() {
  const bool was_exchanging = std::exchange(is_exchanging, true);
  do {
    while (const std::optional<Message> message = peers_.receive()) on_message(*message);
  } while (on_changes());
  is_exchanging = was_exchanging;
}

void Requests::on_message(const Message& message) {
  const Header& header = message.header;
  if (header.type == MessageType::pong) {
    liveness_[message.from] = {kNever, header.request.value != 0};
    return;
  }
  Reader::require(header.partition < queues_.size());
  Queue& queue = queues_[header.partition];
  if (header.attempt != queue.attempt) return;
  cover(queue, header.id);
  const auto id_of = [](const std::shared_ptr<Exchange>& each) { return each->header.id; };
  const auto found = std::ranges::lower_bound(queue.unanswered, header.id, {}, id_of);
  if (found == queue.unanswered.end() || id_of(*found) != header.id) return;  // Answered twice.
  Exchange& exchange = **found;
  if (header.type == MessageType::started) {
    exchange.started = true;
  } else if (header.type == MessageType::rows || header.type == MessageType::last_rows) {
    take_rows(exchange, message);
    exchange.answered = header.type == MessageType::last_rows;
  } else {
    Reader::require(header.type == MessageType::reply);
    Reader body(message.body.bytes());
    exchange.reply = body.rest().empty() ? Reply{header.request.value} : Reply::read(body);
    exchange.answered = true;
  }
  if (exchange.answered) queue.unanswered.erase(found);
}

void Requests::cover(Queue& queue, uint64_t id) {
  for (; queue.covered < id; ++queue.covered) {
    Reader::require(!queue.uncovered.empty());
    const std::shared_ptr<Exchange> exchange = std::move(queue.uncovered.front());
    queue.uncovered.pop_front();
    --uncovered_requests_;
    uncovered_bytes_ -= exchange->body.rows.size_bytes();
    if (exchange->body.shared) batches_.keep_while_lent(exchange->body.rows);
    if (has_reply(exchange->header.request.command)) queue.unanswered.push_back(exchange);
  }
}

// The weights are in the message, or else in the pull's shared memory. Parts that came before a
// failover are kept.
void Requests::take_rows(Exchange& pull, const Message& message) {
  const size_t first = message.header.request.value;
  const size_t end = first + message.header.request.count;
  Reader::require(first <= pull.rows.size() && first <= end && end < pull.offsets.size());
  const size_t size_bytes = pull.offsets[end] - pull.offsets[first];
  const bool in_place = message.body.size_bytes() == 0 && pull.destination;
  Reader::require(in_place || message.body.size_bytes() == size_bytes);
  const Buffer rows =
      in_place ? pull.destination->rows.slice(pull.offsets[first], size_bytes) : message.body;
  for (size_t part = pull.rows.size(); part < end; ++part) {
    pull.rows.push_back(rows.slice(pull.offsets[part] - pull.offsets[first],
                                   pull.offsets[part + 1] - pull.offsets[part]));
  }
}

bool Requests::on_changes() {
  std::vector<Peers::LostNode> lost;
  if (!peers_.take_changes(lost)) return false;
  for (const Peers::LostNode& each : lost) {
    if (!each.server) continue;
    ++failovers_;
    liveness_.erase(each.loss.node);
    batches_.retire_buffers();
    for (size_t partition = 0; partition < queues_.size(); ++partition) {
      if (std::ranges::count(peers_.map().holders(partition), *each.server) != 0) {
        send_again(partition);
      }
    }
  }
  return true;
}

// Replies to the earlier attempt are ignored from here on. A pull gets new memory, since a server
// may still write to the old.
void Requests::send_again(size_t partition) {
  Queue& queue = queues_[partition];
  ++queue.attempt;
  for (const auto* const exchanges : {&queue.unanswered, &queue.uncovered}) {
    for (const std::shared_ptr<Exchange>& exchange : *exchanges) {
      if (exchange->destination) {
        exchange->destination = batches_.for_pull(partition, exchange->offsets.back());
      }
      transmit(*exchange);
    }
  }
}

// Whether each partition on that server has another complete replica, which has answered its ping.
bool Requests::can_do_without(NodeId node) const {
  const ShardMap& map = peers_.map();
  if (node == network_.self()) return false;
  if (map.worker_index(node) && map.needs_all_workers()) return false;
  const auto stands_in = [&](NodeId other) {
    const auto found = liveness_.find(other);
    return other != node && found != liveness_.end() && found->second.pinged_at == kNever &&
           found->second.is_complete;
  };
  for (size_t partition = 0; partition < queues_.size(); ++partition) {
    const std::vector<NodeId>& chain = peers_.chain(partition);
    if (std::ranges::count(chain, node) != 0 && std::ranges::none_of(chain, stands_in))
      return false;
  }
  return true;
}

void Requests::probe(size_t partition, Time now, Seconds limit) {
  const NodeId node = suspect(partition);
  const Time since = liveness_[node].pinged_at;
  if (since != kNever && now - since >= limit && can_do_without(node)) {
    const std::string what = str_format(" has not answered for {:.3g} s", limit.count());
    peers_.lose({node, /*proven=*/false, /*intended=*/false, network_.blame(node, what)});
    return poll();
  }
  for (const NodeId server : peers_.map().servers) {
    if (peers_.is_lost(server) || liveness_[server].pinged_at != kNever) continue;
    liveness_[server].pinged_at = now;
    network_.send_now(server, {MessageType::ping, Role::server});
  }
}

// The replica with the oldest unanswered ping, or else the head of the chain.
NodeId Requests::suspect(size_t partition) const {
  const std::vector<NodeId>& chain = peers_.chain(partition);
  if (chain.empty()) return kNoNode;
  return std::ranges::min(chain, {}, [&](NodeId node) {
    const auto found = liveness_.find(node);
    return found == liveness_.end() ? kNever : found->second.pinged_at;
  });
}

}  // namespace plait::ps
