// How the actors of all ranks begin and end a step together.

#include <algorithm>
#include <set>
#include <utility>

#include "base/text.h"
#include "pipeline/actors.h"

namespace plait::pipeline {
namespace {

using Kind = Plan::Kind;

constexpr size_t kMaxReasonBytes = 16 << 10;
constexpr int kMaxListedWaits = 8;

}  // namespace

Actors::Actors(const Plan& plan) : Actors(plan, {0, {0}, nullptr}) {}

Actors::Actors(const Plan& plan, Seat seat)
    : plan_(plan), seat_(std::move(seat)), edges_(plan.edges.size()), lanes_(plan.lanes.size()) {
  std::set<uint32_t> remote_loops;
  for (uint32_t id = 0; id < plan.nodes.size(); ++id) {
    const Plan::Node& node = plan.nodes[id];
    Actor& actor = actors_.emplace_back(Actor{id, &node, 0});
    if (!is_local(id)) continue;
    // Spare room keeps the messages of different threads out of each other's cache lines.
    actor.inputs.reserve(node.inputs.size() + 2);
    actor.outputs.reserve(node.outputs.size() + 2);
    actor.inputs.resize(node.kind == Kind::loop ? 1 : node.inputs.size());
    actor.outputs.resize(node.outputs.size());
    if (node.kind == Kind::loop || node.body_of != kNoNode)
      lanes_[node.lane].self_contained = false;
    has_source_ |= node.kind == Kind::source;
    if (node.body_of != kNoNode && !is_local(node.body_of)) remote_loops.insert(node.body_of);
  }
  remote_loops_ = static_cast<int>(remote_loops.size());
  for (size_t edge = 0; edge < edges_.size(); ++edge) {
    const Plan::Edge& ends = plan.edges[edge];
    if (is_local(ends.from)) edges_[edge].producer = &actors_[ends.from];
    if (is_local(ends.to)) edges_[edge].consumer = &actors_[ends.to];
    const uint32_t from = plan.nodes[ends.from].lane;
    const uint32_t to = plan.nodes[ends.to].lane;
    if (is_local(ends.from) && is_local(ends.to)) {
      edges_[edge].by_mail = from != to;
    } else {
      lanes_[from].self_contained = lanes_[to].self_contained = false;
    }
  }
  for (size_t lane = 0; lane < lanes_.size(); ++lane) {
    for (const uint32_t id : plan.lanes[lane].nodes) {
      actors_[id].place = lanes_[lane].actors.size();
      lanes_[lane].actors.push_back(&actors_[id]);
    }
    lanes_[lane].stirred.resize((lanes_[lane].actors.size() + 63) / 64);
  }
}

bool Actors::is_local(uint32_t node) const {
  return seat_.post == nullptr || plan_.nodes[node].placement.rank == seat_.self;
}

void Actors::tell(Rank peer, Packet packet) { seat_.post->send(peer, std::move(packet)); }

void Actors::tell_all(const Packet& packet) {
  for (Rank peer = 0; peer < std::ssize(seat_.members); ++peer) {
    if (peer != seat_.self) tell(peer, packet);
  }
}

void Actors::begin(std::optional<int64_t> microbatches) {
  ++step_;
  microbatches_.reset();
  counts_.clear();
  failures_.clear();
  heard_last_.assign(seat_.members.size(), false);
  awaited_ = static_cast<int>(seat_.members.size()) - 1;
  unfinished_ = remote_loops_;
  stopped_ = said_last_ = false;
  for (Lane& lane : lanes_) read_mail(lane);  // Credits that the last step did not need.
  for (size_t edge = 0; edge < edges_.size(); ++edge) {
    edges_[edge].credits = plan_.edges[edge].buffer;
  }

  if (!microbatches) {
    if (has_source_) refuse("it has a source, and must give the number of micro-batches");
  } else if (*microbatches < 0 || *microbatches > kMaxMicrobatches) {
    refuse(concat("microbatches is ", *microbatches, ", but must be 0 to ", kMaxMicrobatches));
  } else {
    tell_all({Packet::Kind::count, 0, step_, *microbatches});
    learn_count(seat_.self, *microbatches);
  }
  say_last_if_due();
}

void Actors::learn_count(Rank rank, int64_t microbatches) {
  counts_[rank] = microbatches;
  if (microbatches_) {
    if (microbatches != *microbatches_) stopped_ = true;
    return;
  }
  if (stopped_) return;
  microbatches_ = microbatches;
  if (seat_.post != nullptr && (seat_.fixed_order || plan_.has(Kind::amplifier))) {
    if (!rehearsal_ || rehearsal_->microbatches != microbatches) {
      rehearsal_.emplace(plan_, microbatches);
    }
    if (!rehearsal_->deadlock.empty()) return refuse(rehearsal_->deadlock);
  }
  lay_out_step();
}

void Actors::lay_out_step() {
  for (Actor& actor : actors_) {
    const bool repeats = actor.node->body_of != kNoNode;
    actor.firing = {.step = step_, .microbatches = actor.node->firings(*microbatches_)};
    actor.total = repeats ? INT64_MAX : actor.firing.microbatches;
    actor.started = actor.ended = 0;
    if (!is_local(actor.id)) continue;
    stir(actor);
    if (!repeats && actor.total > 0) ++unfinished_;
    if (actor.node->kind == Kind::loop && actor.total == 0) announce_loop_over(actor.id);
  }
  for (size_t edge = 0; edge < edges_.size(); ++edge) {
    const Plan::Edge& ends = plan_.edges[edge];
    edges_[edge].owed = (ends.in_loop ? INT64_MAX : actors_[ends.from].total) - ends.buffer;
  }
  for (Lane& lane : lanes_) lane.fired = 0;
}

// Only the loop knows when its body has fired for the last time.
void Actors::announce_loop_over(uint32_t loop) {
  std::set<Rank> peers;
  for (uint32_t id = 0; id < plan_.nodes.size(); ++id) {
    const Plan::Node& node = plan_.nodes[id];
    if (node.body_of == loop && !is_local(id)) peers.insert(node.placement.rank);
  }
  for (const Rank peer : peers) tell(peer, {Packet::Kind::loop_over, loop, step_});
}

void Actors::receive(Rank peer, Packet packet) {
  Reader::require(packet.step == step_ && !heard_last_[peer]);
  const uint32_t subject = packet.subject;
  if (packet.kind == Packet::Kind::count) {
    Reader::require(packet.number >= 0 && packet.number <= kMaxMicrobatches);
    learn_count(peer, packet.number);
  } else if (packet.kind == Packet::Kind::message) {
    Reader::require(subject < edges_.size() && edges_[subject].consumer != nullptr &&
                    edges_[subject].producer == nullptr &&
                    std::cmp_less(edges_[subject].queue.size(), plan_.edges[subject].buffer));
    emit(subject, packet.message, packet.number, packet.iteration);
  } else if (packet.kind == Packet::Kind::credit) {
    Reader::require(subject < edges_.size() && edges_[subject].producer != nullptr &&
                    edges_[subject].consumer == nullptr && packet.number > 0 &&
                    packet.number <= plan_.edges[subject].buffer - edges_[subject].credits);
    return_credits(subject, packet.number);
  } else if (packet.kind == Packet::Kind::loop_over) {
    --unfinished_;
  } else {
    Reader::require(subject < actors_.size());
    heard_last_[peer] = true;
    --awaited_;
    if (packet.kind != Packet::Kind::done) {
      failures_.emplace(peer, std::move(packet));
      stopped_ = true;
    }
  }
  say_last_if_due();
}

void Actors::refuse(std::string reason) {
  failures_.emplace(seat_.self,
                    Packet{Packet::Kind::refused, 0, step_, 0, 0, {.note = std::move(reason)}});
  stopped_ = true;
}

void Actors::fail(Actor& actor, std::string_view reason) {
  Packet failure{Packet::Kind::node_failed, actor.id, step_, actor.firing.microbatch};
  failure.message.note = shorten(reason, kMaxReasonBytes);
  failures_.emplace(seat_.self, std::move(failure));
  stopped_ = true;
  rest(actor.node->lane);
}

void Actors::say_last_if_due() {
  if (said_last_ || running_ > 0) return;
  if (!stopped_ && (!microbatches_ || unfinished_ > 0)) return;
  said_last_ = true;
  const auto own = failures_.find(seat_.self);
  tell_all(own != failures_.end() ? own->second : Packet{Packet::Kind::done, 0, step_});
}

void Actors::end() {
  if (!stopped_) return;
  clear();
  std::map<int64_t, std::vector<Rank>> opinions;
  for (const auto& [rank, count] : counts_) opinions[count].push_back(seat_.members[rank]);
  if (opinions.size() > 1) {
    std::string text = concat("ranks disagree on the micro-batches of step ", step_);
    for (auto& [count, ranks] : opinions) {
      std::ranges::sort(ranks);
      text += concat("\n  ", describe_ranks(ranks), ": ", count);
    }
    throw MismatchError(text);
  }
  const auto& [member, failure] = *failures_.begin();
  const Rank rank = seat_.members[member];
  if (failure.kind == Packet::Kind::refused) {
    throw ArgumentError(concat("rank ", rank, " refused step ", step_, ": ", failure.message.note));
  }
  const std::string& name = plan_.nodes[failure.subject].name;
  throw NodeError(concat("node ", quote(name), " on rank ", rank, " failed at micro-batch ",
                         failure.number, " of step ", step_, ": ", failure.message.note),
                  rank, name);
}

Actors::Waits Actors::waits() const {
  std::set<Rank> awaited;
  std::string details;
  int listed = 0;
  for (uint32_t id = 0; id < actors_.size() && microbatches_ && !stopped_; ++id) {
    const auto found = is_local(id) ? obstacle(id) : std::nullopt;
    if (!found) continue;
    const Rank rank = seat_.members[plan_.nodes[found->node].placement.rank];
    if (!is_local(found->node)) awaited.insert(rank);
    if (listed++ < kMaxListedWaits) details += "\n  " + describe(id, *found);
  }
  if (awaited.empty() && (said_last_ || !microbatches_)) {
    for (Rank peer = 0; peer < std::ssize(seat_.members); ++peer) {
      if (peer != seat_.self && !heard_last_[peer]) awaited.insert(seat_.members[peer]);
    }
  }
  return {{awaited.begin(), awaited.end()}, std::move(details)};
}

}  // namespace plait::pipeline
