#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/wait.h"
#include "pipeline/actor.h"
#include "pipeline/fifo.h"
#include "pipeline/inbox.h"
#include "pipeline/packet.h"

namespace plait::pipeline {

// Decides which of this rank's nodes fires next on each thread, and moves messages and credits
// along the edges. A node may fire when each input has a message and each output has a credit (a
// free place in that edge's buffer). It never blocks, and runs no action itself. A step is one run
// of the graph over all its micro-batches.
//
// It has no lock: callers take turns, under Driver's mutex, except where a function says otherwise.
// Threads pass messages and credits to each other only through their inboxes, so threads with
// short firings share no lock. A `thread` is an index into Plan::threads.
class ActorScheduler {
 public:
  static constexpr uint32_t kNoEdge = UINT32_MAX;

  // Borrows `plan`, `sender` and `wakeup`. Without a `sender` the nodes of all ranks count as
  // local, as a DryRun needs. `wakeup` is notified when an empty inbox gets an entry.
  explicit ActorScheduler(const Plan& plan, MemberIndex self = 0, PacketSender* sender = nullptr,
                          EventCount* wakeup = nullptr);

  // Refills the credits for a new step. Packets may arrive from now on, but nothing fires yet.
  void reset(uint64_t step);
  // Lets the nodes fire. With a `fixed_order`, which it borrows, priorities are ignored.
  void schedule(int64_t microbatches, const FiringOrders* fixed_order = nullptr);
  // Nothing more fires in this step, because it has failed.
  void stop() { stopped_ = true; }
  // Releases all messages that a failed step has left. No firing may be running.
  void clear();

  // From other ranks. The first two throw Error for a packet that does not fit the edge.
  void receive_message(Packet& packet);
  void receive_credits(const Packet& packet);
  void on_remote_loop_over() { --unfinished_; }

  // Takes the inputs and credits of the thread's next node, or returns null if none can fire. The
  // thread then counts as running until end_run().
  Actor* start(uint32_t thread);
  // After a firing: passes its outputs on, and returns the credits of its inputs.
  void finish(Actor& actor);
  void end_run(uint32_t thread);

  // A thread may call these three for its own nodes without the lock.
  // Whether the actor will fire again, and its thread has no part of a loop and no edge to another
  // rank.
  bool can_continue_unlocked(const Actor& actor) const;
  // If so, this does the work of finish() and returns what the next start() would. The thread stays
  // running, even if that is null.
  Actor* continue_unlocked(Actor& actor);
  // Whether other threads have left messages or credits in the thread's inbox.
  bool has_handoffs(uint32_t thread) const { return !threads_[thread].inbox.empty(); }

  bool is_local(uint32_t node) const;
  // The count that schedule() was given in this step.
  const std::optional<int64_t>& microbatches() const { return microbatches_; }
  bool stopped() const { return stopped_.load(std::memory_order_relaxed); }
  bool is_firing() const { return running_ > 0; }
  bool all_finished() const { return microbatches_ && unfinished_ <= 0; }
  // For WaitGraph: the edge that keeps a node from firing, or kNoEdge if none is known to.
  uint32_t blocked_on(uint32_t node) const;
  int64_t messages_needed(uint32_t node) const { return messages_per_input(actors_[node]); }

 private:
  struct QueuedMessage {
    Message message;
    int64_t microbatch = 0;
    int64_t iteration = 0;

    // Moves from `from`. `message` must be empty before.
    void assign(Message& from, int64_t of_microbatch, int64_t of_iteration);
  };
  // Credits for an edge, or else a message, from the thread at the edge's other end.
  struct Handoff {
    uint32_t edge = 0;
    int64_t credits = 0;
    QueuedMessage queued;
  };
  // Only the consumer's thread uses the queue, and only the producer's thread the credits.
  struct EdgeState {
    Actor* producer = nullptr;  // Each of these two is null if it is on another rank.
    Actor* consumer = nullptr;
    bool crosses_threads = false;
    alignas(kFalseSharingBytes) Fifo<QueuedMessage> queue = {};
    int64_t credits_owed = 0;  // How many more a remote producer needs in this step.
    alignas(kFalseSharingBytes) int64_t credits = 0;
  };
  struct alignas(kFalseSharingBytes) PaddedWord {
    uint64_t bits = 0;
  };
  struct ThreadState {
    std::vector<Actor*> actors;          // The highest priority first.
    std::vector<PaddedWord> candidates;  // A bit for each actor that may have become able to fire.
    size_t fired = 0;                    // Its position in the fixed order.
    size_t awaiting_handoff = 0;         // How many of its actors have `awaits_handoff` set.
    bool self_contained = true;          // It has no part of a loop and no edge to another rank.
    bool running = false;
    Inbox<Handoff> inbox;
  };

  int64_t messages_per_input(const Actor& actor) const;
  uint32_t blocking_edge(const Actor& actor) const;
  uint32_t blocking_edge_of_loop(const Actor& actor) const;
  void mark_candidate(Actor& actor);
  Actor* choose(uint32_t index);
  Actor* choose_by_priority(ThreadState& thread);
  Actor* take_next(uint32_t thread);
  void take_inputs(Actor& actor);
  void take_loop_input(Actor& actor);

  void pass_on(Actor& actor);
  void finish_loop(Actor& actor);
  void announce_loop_over(uint32_t loop);
  void emit(uint32_t edge, Message& message, int64_t microbatch, int64_t iteration);
  void enqueue(uint32_t edge, Message& message, int64_t microbatch, int64_t iteration);
  void return_credits(uint32_t edge, int64_t count);
  void add_credits(EdgeState& edge, int64_t count);
  template <typename Add>
  void hand_off(uint32_t node, Add add);
  void drain_inbox(ThreadState& thread);
  void send_to_rank_of(uint32_t node, Packet::Kind kind, uint32_t edge, int64_t number,
                       int64_t iteration = 0, Message* message = nullptr);

  const Plan& plan_;
  const MemberIndex self_;
  PacketSender* const sender_;
  EventCount* const wakeup_;
  std::vector<Actor> actors_;  // One for each node, also those of other ranks.
  std::vector<EdgeState> edges_;
  std::vector<ThreadState> threads_;
  int remote_loops_ = 0;  // Loop nodes of other ranks that have a part of their bodies here.

  uint64_t step_ = 0;
  std::optional<int64_t> microbatches_;
  const FiringOrders* fixed_order_ = nullptr;
  // Running threads read the members above without the lock, so these two get their own cache line.
  // `unfinished_` counts the local nodes outside loop bodies, and the `remote_loops_`, that have
  // yet to finish the step.
  alignas(kFalseSharingBytes) int unfinished_ = 0;
  int running_ = 0;  // Threads between start() and end_run().
  alignas(kFalseSharingBytes) std::atomic<bool> stopped_{false};  // It orders no other memory.
};

}  // namespace plait::pipeline
