// Keeps one role's view of the job's nodes up to date, and spreads the losses that it learns of. It
// belongs to its owner's thread, so there is no lock.

#include "ps/net/peers.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace plait::ps {

Peers::Peers(Network& network, std::shared_ptr<const ShardMap> map)
    : network_(network), map_(std::move(map)), server_losses_(map_->servers.size()) {
  find_chains();
}

void Peers::find_chains() {
  chains_.clear();
  for (size_t partition = 0; partition < map_->partitions(); ++partition) {
    std::erase_if(chains_.emplace_back(map_->chain(partition)),
                  [&](NodeId node) { return is_lost(node); });
  }
}

std::optional<Message> Peers::receive() {
  while (!changed_) {
    std::optional<Event> event = network_.receive();
    if (!event) break;
    if (auto* const message = std::get_if<Message>(&*event)) {
      if (is_lost(message->from)) continue;
      if (message->header.type != MessageType::lost) return std::move(*message);
      Reader body(message->body.bytes());
      lose(Loss::read(body));
    } else if (const auto* const loss = std::get_if<Loss>(&*event)) {
      lose(*loss);
    } else {
      adopt(std::get<std::shared_ptr<const ShardMap>>(std::move(*event)));
    }
  }
  return std::nullopt;
}

bool Peers::take_changes(std::vector<LostNode>& lost) {
  for (LostNode& each : std::exchange(newly_lost_, {})) lost.push_back(std::move(each));
  return std::exchange(changed_, false);
}

// The nodes that are not in the new map are lost. A majority has agreed on that, so
// require_majority() no longer counts them.
void Peers::adopt(std::shared_ptr<const ShardMap> map) {
  for (const auto& [node, host] : map_->hosts) {
    if (!map->has(node)) lose({node, true, false, network_.blame(node, " has left it")});
  }
  map_ = std::move(map);
  std::erase_if(losses_, [&](const auto& entry) { return !map_->has(entry.first); });
  find_chains();
  changed_ = true;
}

void Peers::lose(const Loss& loss) {
  if (is_lost(loss.node)) return;
  if (loss.node == network_.self()) {
    announce(loss);
    const Failure failure{
        Failure::Kind::peer,
        "parameter server: the job goes on without this rank: " + loss.cause.text};
    network_.fail_here(failure);
    failure.raise();
  }
  const std::optional<size_t> server = map_->server_index(loss.node);
  if (policy().replicas > 1 && (server || !loss.proven)) announce(loss);
  losses_.emplace(loss.node, loss);
  network_.forget(loss);
  newly_lost_.push_back({loss, server, map_->worker_index(loss.node)});
  changed_ = true;
  if (server) {
    server_losses_[*server] = loss.cause;
    find_chains();
  }
  require_majority(loss);
}

// The servers are always told. A worker sees a proven loss by itself, but a server tells it too, so
// that the worker knows of the loss before it gets a reply from the new tail.
void Peers::announce(const Loss& loss) {
  Writer body;
  loss.write(body);
  const auto tell = [&](const std::vector<NodeId>& nodes, Role role) {
    for (const NodeId node : nodes) {
      if (is_lost(node) || (loss.proven && node == loss.node)) continue;
      network_.send_now(node, {MessageType::lost, role}, body.bytes());
    }
  };
  tell(map_->servers, Role::server);
  if (!loss.proven || map_->server_index(network_.self())) tell(map_->workers, Role::worker);
}

// If workers may be left out, both sides of a cut network could go on. So a side needs most of the
// nodes that may still run, or half of them with the lowest.
void Peers::require_majority(const Loss& latest) {
  if (map_->needs_all_workers()) return;
  size_t reached = 0;
  size_t unreached = 0;
  std::optional<bool> reaches_lowest;
  for (const auto& [node, host] : map_->hosts) {
    const auto loss = losses_.find(node);
    if (loss != losses_.end() && loss->second.proven) continue;
    ++(loss == losses_.end() ? reached : unreached);
    if (!reaches_lowest) reaches_lowest = loss == losses_.end();
  }
  if (reached > unreached || (reached == unreached && reaches_lowest == true)) return;
  const Failure failure{
      Failure::Kind::peer,
      str_format("parameter server: {}; this rank reaches only {} of the {} that may still run",
                 latest.cause.text, reached, reached + unreached),
      latest.cause.ranks};
  network_.fail_here(failure);
  failure.raise();
}

Failure Peers::no_copy_left(std::string_view context, size_t partition) const {
  Failure failure{Failure::Kind::peer, std::string(context)};
  const char* separator = ": ";
  for (const uint32_t server : map_->holders(partition)) {
    const std::optional<Failure>& cause = server_losses_[server];
    if (!cause) continue;
    failure.text +=
        str_format("{}server {}, {}", std::exchange(separator, ", and "), server, cause->text);
    failure.ranks.insert(failure.ranks.end(), cause->ranks.begin(), cause->ranks.end());
  }
  if (policy().replicas > 1) {
    failure.text +=
        str_format("; every copy of 1/{} of the rows is lost, so start again from a checkpoint",
                   map_->partitions());
  }
  return failure;
}

}  // namespace plait::ps
