// Hands a server's messages to its replicas, gives them turns, and decides whether the job outlives
// a lost worker. It belongs to one thread at a time, so there is no lock.

#include "ps/server/server.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace plait::ps {
namespace {

constexpr size_t kMaxPooledServerBytes = 32 << 20;

}  // namespace

Server::Server(Network& network, SharedMemory& memory, std::shared_ptr<const ShardMap> map,
               const ShardContext& shards, Options options)
    : network_(network),
      options_(std::move(options)),
      peers_(network, std::move(map)),
      buffers_(kMaxPooledServerBytes),
      context_{network, memory, peers_, buffers_, shards, options_.trace, options_.tuning},
      has_ended_(peers_.map().workers.size()) {
  const ShardMap& layout = peers_.map();
  for (size_t partition = 0; partition < layout.partitions(); ++partition) {
    const std::span<const uint32_t> holders = layout.holders(partition);
    for (size_t place = 0; place < holders.size(); ++place) {
      if (layout.servers[holders[place]] != network.self()) continue;
      replicas_.try_emplace(partition, context_, partition, place);
    }
  }
  // A replacement never hears of the workers that ended before it came.
  for (size_t worker = 0; worker < layout.workers.size(); ++worker) {
    const NodeId node = layout.workers[worker];
    if (!layout.has(node))
      on_worker_lost(worker, {node, true, false, network.blame(node, " died")});
  }
}

bool Server::poll() {
  bool progressed = false;
  do {
    while (std::optional<Message> message = peers_.receive()) on_message(std::move(*message));
  } while (on_changes());
  for (auto& [partition, replica] : replicas_) progressed |= replica.advance();
  const auto applies = [](auto& entry) { return entry.second.apply_deferred(); };
  return progressed || std::ranges::any_of(replicas_, applies);
}

void Server::leave(const std::string& reason) {
  const NodeId self = network_.self();
  peers_.lose(
      {self, /*proven=*/false, /*intended=*/false, network_.blame(self, " gave up: " + reason)});
}

void Server::on_message(Message message) {
  const Header& header = message.header;
  if (header.type == MessageType::ping) {
    Header pong{MessageType::pong, Role::worker};
    pong.request.value = is_complete() ? 1 : 0;
    network_.send_now(message.from, pong);
  } else if (header.type == MessageType::goodbye) {
    const std::optional<size_t> worker = peers_.map().worker_index(message.from);
    Reader::require(worker && !has_ended_[*worker]);
    has_ended_[*worker] = true;
    ++ended_workers_;
  } else {
    const auto found = replicas_.find(header.partition);
    Reader::require(found != replicas_.end());
    found->second.receive(std::move(message));
  }
}

bool Server::on_changes() {
  std::vector<Peers::LostNode> lost;
  if (!peers_.take_changes(lost)) return false;
  for (const auto& [loss, server, worker] : lost) {
    if (worker && !has_ended_[*worker]) on_worker_lost(*worker, loss);
    if (!server || loss.intended || peers_.policy().replicas == 1) continue;
    warn_if_first(str_format("server {}, {}; its rows have one copy fewer until it is replaced",
                             *server, loss.cause.text));
  }
  return true;
}

// A worker that has closed has done its part, even if it dies before its goodbye.
void Server::on_worker_lost(size_t worker, const Loss& loss) {
  has_ended_[worker] = true;
  ++ended_workers_;
  size_t left_out = 0;
  for (auto& [partition, replica] : replicas_) {
    replica.on_worker_lost(worker, loss.cause);
    const StateMachine* const state = replica.state();
    if (state == nullptr || !state->is_open(worker)) continue;
    size_t count = 0;
    for (size_t other = 0; other < has_ended_.size(); ++other) {
      if (state->is_left_out(other) || (has_ended_[other] && state->is_open(other))) ++count;
    }
    left_out = std::max(left_out, count);
  }
  if (left_out == 0) return;
  const size_t remaining = has_ended_.size() - left_out;
  const size_t needed = peers_.policy().min_workers;
  if (remaining >= needed) {
    return warn_if_first(
        str_format("worker {}, {}; the job goes on without it", worker, loss.cause.text));
  }
  Failure failure = loss.cause;
  failure.text = str_format("parameter server: worker {}, {}", worker, loss.cause.text);
  if (needed < has_ended_.size()) {
    failure.text += str_format("; that leaves {}, and min_workers is {}", remaining, needed);
  }
  network_.fail(failure);
  failure.raise();
}

bool Server::is_first() const {
  const auto is_left = [&](NodeId node) { return !peers_.is_lost(node); };
  return *std::ranges::find_if(peers_.map().servers, is_left) == network_.self();
}

void Server::warn_if_first(const std::string& text) const {
  if (options_.warn && is_first()) options_.warn("parameter server: " + text);
}

bool Server::is_complete() const {
  return std::ranges::all_of(replicas_, [](const auto& each) { return each.second.state(); });
}

std::vector<size_t> Server::open_workers() const {
  std::vector<size_t> open;
  for (size_t worker = 0; worker < has_ended_.size(); ++worker) {
    if (!has_ended_[worker]) open.push_back(worker);
  }
  return open;
}

uint64_t Server::barriers() const {
  std::optional<uint64_t> fewest;
  for (const auto& [partition, replica] : replicas_) {
    if (const StateMachine* const state = replica.state()) {
      fewest = std::min(fewest.value_or(UINT64_MAX), state->barriers());
    }
  }
  return fewest.value_or(0);
}

std::optional<StateMachine::Wait> Server::wait() const {
  for (const auto& [partition, replica] : replicas_) {
    if (replica.state() == nullptr) continue;
    if (std::optional<StateMachine::Wait> wait = replica.state()->wait()) return wait;
  }
  return std::nullopt;
}

StateMachine* Server::state_of(size_t partition) {
  const auto found = replicas_.find(partition);
  return found == replicas_.end() ? nullptr : found->second.state();
}

}  // namespace plait::ps
