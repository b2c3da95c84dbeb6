// Fires a pipeline's nodes: picks each thread's next node, and moves messages and credits (free
// places in an edge's buffer) along the edges. Callers hold Driver's mutex, except in
// continue_unlocked(), which touches only the calling thread's own nodes and other threads'
// inboxes. An inbox has its own lock.
//
// The path from one firing to the next is hot, so the rare cases are kept out of line.

#include "pipeline/actor_scheduler.h"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "base/doorbell.h"

namespace plait::pipeline {
namespace {

using Kind = Plan::Kind;

// `to` must be empty, and `from` is left empty. Skipping unused parts makes this cheaper than a
// move assignment.
void move_message(Message& from, Message& to) {
  if (!from.arrays.empty()) to.arrays.swap(from.arrays);
  if (!from.note.empty()) to.note.swap(from.note);
  to.object.swap(from.object);
}

}  // namespace

void ActorScheduler::QueuedMessage::assign(Message& from, int64_t of_microbatch,
                                           int64_t of_iteration) {
  move_message(from, message);
  microbatch = of_microbatch;
  iteration = of_iteration;
}

ActorScheduler::ActorScheduler(const Plan& plan, MemberIndex self, PacketSender* sender,
                               EventCount* wakeup)
    : plan_(plan),
      self_(self),
      sender_(sender),
      wakeup_(wakeup),
      edges_(plan.edges.size()),
      threads_(plan.threads.size()) {
  std::set<uint32_t> remote_loops;
  for (uint32_t id = 0; id < plan.nodes.size(); ++id) {
    const Plan::Node& node = plan.nodes[id];
    Actor& actor = actors_.emplace_back(Actor{id, &node});
    if (!is_local(id)) continue;
    // Spare capacity keeps the messages of different threads out of each other's cache lines.
    actor.inputs.reserve(node.inputs.size() + 2);
    actor.outputs.reserve(node.outputs.size() + 2);
    actor.inputs.resize(node.kind == Kind::loop ? 1 : node.inputs.size());
    actor.outputs.resize(node.outputs.size());
    const bool in_body = node.body_of != kNoNode;
    if (node.kind == Kind::loop || in_body) threads_[node.thread_index].self_contained = false;
    if (in_body && !is_local(node.body_of)) remote_loops.insert(node.body_of);
  }
  remote_loops_ = static_cast<int>(remote_loops.size());
  for (size_t edge = 0; edge < edges_.size(); ++edge) {
    const Plan::Edge& ends = plan.edges[edge];
    if (is_local(ends.from)) edges_[edge].producer = &actors_[ends.from];
    if (is_local(ends.to)) edges_[edge].consumer = &actors_[ends.to];
    const uint32_t from = plan.nodes[ends.from].thread_index;
    const uint32_t to = plan.nodes[ends.to].thread_index;
    if (is_local(ends.from) && is_local(ends.to)) {
      edges_[edge].crosses_threads = from != to;
    } else {
      threads_[from].self_contained = threads_[to].self_contained = false;
    }
  }
  for (size_t index = 0; index < threads_.size(); ++index) {
    ThreadState& thread = threads_[index];
    for (const uint32_t id : plan.threads[index].nodes) {
      actors_[id].priority_index = thread.actors.size();
      thread.actors.push_back(&actors_[id]);
    }
    thread.candidates.resize(divide_up(thread.actors.size(), 64));
  }
}

bool ActorScheduler::is_local(uint32_t node) const {
  return sender_ == nullptr || plan_.nodes[node].placement.rank == self_;
}

void ActorScheduler::reset(uint64_t step) {
  step_ = step;
  microbatches_.reset();
  unfinished_ = remote_loops_;
  stopped_ = false;
  for (ThreadState& thread : threads_) drain_inbox(thread);  // Credits left from the last step.
  for (size_t edge = 0; edge < edges_.size(); ++edge) {
    edges_[edge].credits = plan_.edges[edge].buffer;
  }
}

void ActorScheduler::schedule(int64_t microbatches, const FiringOrders* fixed_order) {
  microbatches_ = microbatches;
  fixed_order_ = fixed_order;
  for (Actor& actor : actors_) {
    const bool in_body = actor.node->body_of != kNoNode;
    actor.firing = {.step = step_, .microbatches = actor.node->firings(microbatches)};
    actor.total = in_body ? INT64_MAX : actor.firing.microbatches;
    actor.started = actor.ended = 0;
    if (!is_local(actor.id)) continue;
    mark_candidate(actor);
    if (!in_body && actor.total > 0) ++unfinished_;
    if (actor.node->kind == Kind::loop && actor.total == 0) announce_loop_over(actor.id);
  }
  for (size_t edge = 0; edge < edges_.size(); ++edge) {
    const Plan::Edge& ends = plan_.edges[edge];
    edges_[edge].credits_owed = (ends.in_loop ? INT64_MAX : actors_[ends.from].total) - ends.buffer;
  }
  for (ThreadState& thread : threads_) thread.fired = 0;
}

void ActorScheduler::clear() {
  for (ThreadState& thread : threads_) drain_inbox(thread);
  for (EdgeState& edge : edges_) {
    while (edge.queue.size() > 0) clear_message(edge.queue.pop().message);
  }
  for (Actor& actor : actors_) {
    for (Message& output : actor.outputs) clear_message(output);
    actor.reorder_buffer.clear();
  }
}

// Choosing a node, and taking its inputs.

// How many messages the actor's next firing takes from each input. Only an amplifier, a node that
// fires once for `every` messages, takes several.
int64_t ActorScheduler::messages_per_input(const Actor& actor) const {
  if (actor.takes_one) [[likely]]
    return 1;
  const Plan::Node& node = *actor.node;
  if (node.kind == Kind::loop) return 1;
  const int64_t messages = plan_.nodes[plan_.edges[node.inputs[0]].from].firings(*microbatches_);
  return std::min(node.every, messages - actor.started * node.every);
}

// An input that lacks messages or an output that lacks a credit. kNoEdge if the actor can fire.
uint32_t ActorScheduler::blocking_edge(const Actor& actor) const {
  if (!actor.takes_one && actor.node->kind == Kind::loop) return blocking_edge_of_loop(actor);
  const size_t needed = messages_per_input(actor);
  for (const uint32_t edge : actor.node->inputs) {
    if (edges_[edge].queue.size() < needed) return edge;
  }
  for (const uint32_t edge : actor.node->outputs) {
    if (edges_[edge].credits == 0) return edge;
  }
  return kNoEdge;
}

// Two rules keep a loop from deadlocking. A micro-batch enters only if the back edge could hold all
// that are in the body, so the body always drains. And a micro-batch takes its credits for the exit
// edges as it enters, so it can always leave.
[[gnu::noinline]] uint32_t ActorScheduler::blocking_edge_of_loop(const Actor& actor) const {
  const uint32_t entry = actor.node->inputs[0];
  const uint32_t back = actor.node->inputs[1];
  const bool entering = edges_[back].queue.size() == 0;
  if (entering) {
    const int64_t in_body = actor.started - actor.ended - std::ssize(actor.reorder_buffer);
    if (actor.started == actor.total || in_body == plan_.edges[back].buffer) return back;
    if (edges_[entry].queue.size() == 0) return in_body > 0 ? back : entry;
  }
  for (const uint32_t edge : actor.node->outputs) {
    if (edges_[edge].credits == 0 && (entering || plan_.edges[edge].in_loop)) return edge;
  }
  return kNoEdge;
}

uint32_t ActorScheduler::blocked_on(uint32_t node) const {
  if (!microbatches_ || stopped() || !is_local(node)) return kNoEdge;
  // A running thread may be changing its nodes without the lock, so they must not be read.
  const ThreadState& thread = threads_[plan_.nodes[node].thread_index];
  if (thread.running && thread.self_contained) return kNoEdge;
  const Actor& actor = actors_[node];
  const int64_t done = actor.node->kind == Kind::loop ? actor.ended : actor.started;
  return done == actor.total || actor.node->body_of != kNoNode ? kNoEdge : blocking_edge(actor);
}

void ActorScheduler::mark_candidate(Actor& actor) {
  ThreadState& thread = threads_[actor.node->thread_index];
  thread.candidates[actor.priority_index / 64].bits |= uint64_t{1} << (actor.priority_index % 64);
  if (!actor.awaits_handoff) return;
  actor.awaits_handoff = false;
  --thread.awaiting_handoff;
}

Actor* ActorScheduler::choose(uint32_t index) {
  ThreadState& thread = threads_[index];
  if (fixed_order_ != nullptr || !thread.self_contained) drain_inbox(thread);
  if (fixed_order_ != nullptr) {
    const std::vector<uint32_t>& order = (*fixed_order_)[index];
    if (thread.fired == order.size()) return nullptr;
    Actor& next = actors_[order[thread.fired]];
    if (next.ended >= next.total || blocking_edge(next) != kNoEdge) return nullptr;
    ++thread.fired;
    return &next;
  }
  // Handoffs that cannot change the choice stay in the inbox. Taking many at once is cheaper for
  // both threads.
  for (bool drained = false;; drained = true) {
    Actor* const actor = choose_by_priority(thread);
    const bool is_final = drained || (actor != nullptr && thread.awaiting_handoff == 0);
    if (is_final || thread.inbox.empty()) return actor;
    drain_inbox(thread);
  }
}

Actor* ActorScheduler::choose_by_priority(ThreadState& thread) {
  for (size_t word = 0; word < thread.candidates.size(); ++word) {
    for (uint64_t& bits = thread.candidates[word].bits; bits != 0; bits &= bits - 1) {
      Actor& actor = *thread.actors[word * 64 + std::countr_zero(bits)];
      if (actor.ended == actor.total) continue;
      const uint32_t edge = blocking_edge(actor);
      if (edge == kNoEdge) return &actor;
      if (!edges_[edge].crosses_threads) continue;
      actor.awaits_handoff = true;
      ++thread.awaiting_handoff;
    }
  }
  return nullptr;
}

Actor* ActorScheduler::start(uint32_t thread) {
  Actor* const actor = microbatches_ ? take_next(thread) : nullptr;
  if (actor == nullptr) return nullptr;
  threads_[thread].running = true;
  ++running_;
  return actor;
}

void ActorScheduler::end_run(uint32_t thread) {
  threads_[thread].running = false;
  --running_;
}

bool ActorScheduler::can_continue_unlocked(const Actor& actor) const {
  return threads_[actor.node->thread_index].self_contained && actor.ended + 1 < actor.total;
}

[[gnu::flatten]] Actor* ActorScheduler::continue_unlocked(Actor& actor) {
  pass_on(actor);
  return take_next(actor.node->thread_index);
}

Actor* ActorScheduler::take_next(uint32_t thread) {
  if (stopped()) {
    drain_inbox(threads_[thread]);  // A thread does not sleep while its inbox has entries.
    return nullptr;
  }
  Actor* const actor = choose(thread);
  if (actor == nullptr) return nullptr;
  actor->node->kind == Kind::loop ? take_loop_input(*actor) : take_inputs(*actor);
  actor->firing.inputs = actor->inputs;
  actor->firing.outputs = actor->outputs;
  actor->firing.leave_loop = false;
  return actor;
}

void ActorScheduler::take_inputs(Actor& actor) {
  const Plan::Node& node = *actor.node;
  const int64_t count = messages_per_input(actor);
  if (!actor.takes_one) [[unlikely]]
    actor.inputs.resize(count * node.inputs.size());
  actor.firing.microbatch = actor.started++;
  auto input = actor.inputs.begin();
  for (const uint32_t edge : node.inputs) {
    for (int64_t i = 0; i < count; ++i) {
      QueuedMessage& queued = edges_[edge].queue.pop();
      move_message(queued.message, *input++);
      if (node.body_of == kNoNode) continue;
      actor.firing.microbatch = queued.microbatch;
      actor.firing.iteration = queued.iteration;
    }
  }
  for (const uint32_t edge : node.outputs) --edges_[edge].credits;
}

// A micro-batch that comes back from the body goes before one that would enter.
[[gnu::noinline]] void ActorScheduler::take_loop_input(Actor& actor) {
  const Plan::Node& node = *actor.node;
  const bool entering = edges_[node.inputs[1]].queue.size() == 0;
  QueuedMessage& queued = edges_[node.inputs[entering ? 0 : 1]].queue.pop();
  move_message(queued.message, actor.inputs[0]);
  actor.firing.microbatch = entering ? actor.started++ : queued.microbatch;
  actor.firing.iteration = entering ? 0 : queued.iteration + 1;
  for (const uint32_t edge : node.outputs) {
    if (entering || plan_.edges[edge].in_loop) --edges_[edge].credits;
  }
}

// Ending a firing.

void ActorScheduler::finish(Actor& actor) {
  if (stopped()) return;
  actor.node->kind == Kind::loop ? finish_loop(actor) : pass_on(actor);
  if (actor.ended == actor.total) --unfinished_;
}

void ActorScheduler::pass_on(Actor& actor) {
  const Plan::Node& node = *actor.node;
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    emit(node.outputs[i], actor.outputs[i], actor.firing.microbatch, actor.firing.iteration);
  }
  const int64_t count = actor.takes_one ? 1 : actor.inputs.size() / node.inputs.size();
  for (const uint32_t edge : node.inputs) return_credits(edge, count);
  ++actor.ended;
}

// A loop node sends either into its body or out of the loop, and micro-batches leave in order.
void ActorScheduler::finish_loop(Actor& actor) {
  const Plan::Node& node = *actor.node;
  const Firing& firing = actor.firing;
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const uint32_t edge = node.outputs[i];
    const bool into_body = plan_.edges[edge].in_loop;
    if (into_body == firing.leave_loop) clear_message(actor.outputs[i]);
    if (!into_body) continue;
    if (firing.leave_loop) {
      ++edges_[edge].credits;
    } else {
      emit(edge, actor.outputs[i], firing.microbatch, firing.iteration);
    }
  }
  return_credits(node.inputs[firing.iteration == 0 ? 0 : 1], 1);
  if (!firing.leave_loop) return;

  actor.reorder_buffer[firing.microbatch] =
      std::exchange(actor.outputs, std::vector<Message>(node.outputs.size()));
  while (auto next = actor.reorder_buffer.extract(actor.ended)) {
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const uint32_t edge = node.outputs[i];
      if (!plan_.edges[edge].in_loop) emit(edge, next.mapped()[i], actor.ended, /*iteration=*/0);
    }
    ++actor.ended;
  }
  if (actor.ended == actor.total) announce_loop_over(actor.id);
}

// Only the loop node knows when its body has fired for the last time, so it tells the body's ranks.
void ActorScheduler::announce_loop_over(uint32_t loop) {
  std::set<Rank> peers;
  for (uint32_t id = 0; id < plan_.nodes.size(); ++id) {
    const Plan::Node& node = plan_.nodes[id];
    if (node.body_of == loop && !is_local(id)) peers.insert(node.placement.rank);
  }
  for (const MemberIndex peer : peers) sender_->send(peer, {Packet::Kind::loop_over, loop, step_});
}

// Moving messages and credits: within a thread, to another thread, or to another rank.

[[gnu::noinline]] void ActorScheduler::send_to_rank_of(uint32_t node, Packet::Kind kind,
                                                       uint32_t edge, int64_t number,
                                                       int64_t iteration, Message* message) {
  sender_->send(plan_.nodes[node].placement.rank,
                {kind, edge, step_, number, iteration,
                 message != nullptr ? std::exchange(*message, {}) : Message()});
}

void ActorScheduler::receive_message(Packet& packet) {
  const uint32_t edge = packet.subject;
  Reader::require(edge < edges_.size() && edges_[edge].consumer != nullptr &&
                  edges_[edge].producer == nullptr &&
                  std::cmp_less(edges_[edge].queue.size(), plan_.edges[edge].buffer));
  enqueue(edge, packet.message, packet.number, packet.iteration);
}

void ActorScheduler::receive_credits(const Packet& packet) {
  const uint32_t edge = packet.subject;
  Reader::require(edge < edges_.size() && edges_[edge].producer != nullptr &&
                  edges_[edge].consumer == nullptr && packet.number > 0 &&
                  packet.number <= plan_.edges[edge].buffer - edges_[edge].credits);
  add_credits(edges_[edge], packet.number);
}

// Lets `add` put a Handoff into the inbox of the thread that runs `node`.
template <typename Add>
[[gnu::noinline]] void ActorScheduler::hand_off(uint32_t node, Add add) {
  const bool was_empty = threads_[plan_.nodes[node].thread_index].inbox.put(add);
  if (was_empty && wakeup_ != nullptr) wakeup_->notify(kLocalTopic);
}

[[gnu::noinline]] void ActorScheduler::drain_inbox(ThreadState& thread) {
  thread.inbox.take([&](Handoff& handoff) {
    if (handoff.credits != 0) return add_credits(edges_[handoff.edge], handoff.credits);
    QueuedMessage& queued = handoff.queued;
    enqueue(handoff.edge, queued.message, queued.microbatch, queued.iteration);
  });
}

void ActorScheduler::emit(uint32_t edge, Message& message, int64_t microbatch, int64_t iteration) {
  const EdgeState& state = edges_[edge];
  if (state.consumer == nullptr) {
    return send_to_rank_of(plan_.edges[edge].to, Packet::Kind::message, edge, microbatch, iteration,
                           &message);
  }
  if (!state.crosses_threads) return enqueue(edge, message, microbatch, iteration);
  hand_off(plan_.edges[edge].to, [&](std::vector<Handoff>& waiting) {
    Handoff& handoff = waiting.emplace_back();
    handoff.edge = edge;
    handoff.queued.assign(message, microbatch, iteration);
  });
}

void ActorScheduler::enqueue(uint32_t edge, Message& message, int64_t microbatch,
                             int64_t iteration) {
  EdgeState& state = edges_[edge];
  state.queue.push().assign(message, microbatch, iteration);
  if (state.queue.size() == 1 || !state.consumer->takes_one) mark_candidate(*state.consumer);
}

void ActorScheduler::return_credits(uint32_t edge, int64_t count) {
  EdgeState& state = edges_[edge];
  if (state.crosses_threads) {
    hand_off(plan_.edges[edge].from, [&](std::vector<Handoff>& waiting) {
      if (waiting.empty() || waiting.back().edge != edge) waiting.emplace_back().edge = edge;
      waiting.back().credits += count;
    });
  } else if (state.producer != nullptr) {
    add_credits(state, count);
  } else if (state.credits_owed > 0) {
    state.credits_owed -= count;
    send_to_rank_of(plan_.edges[edge].from, Packet::Kind::credit, edge, count);
  }
}

void ActorScheduler::add_credits(EdgeState& edge, int64_t count) {
  if (std::exchange(edge.credits, edge.credits + count) == 0) mark_candidate(*edge.producer);
}

}  // namespace plait::pipeline
