#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/wait.h"
#include "pipeline/fifo.h"
#include "pipeline/inbox.h"
#include "pipeline/packet.h"
#include "pipeline/plan.h"
#include "pipeline/rehearsal.h"

namespace plait::pipeline {

// A node's state in a step. From start() to finish(), `firing` and its messages belong to the
// thread that runs it.
struct alignas(kApartBytes) Actor {
  uint32_t id;
  const Plan::Node* node;
  uint32_t place;  // In its lane's order of preference.
  bool takes_one = node->every == 1 && node->kind != Plan::Kind::loop;  // Of each input.

  Firing firing = {};
  std::vector<Message> inputs = {};
  std::vector<Message> outputs = {};

  int64_t total = 0;    // Firings in this step; for a loop, micro-batches.
  int64_t started = 0;  // Of those.
  int64_t ended = 0;
  bool was_quick = false;    // Its last firing, as its driver judges.
  bool awaits_mail = false;  // An edge to or from another lane keeps it from firing.
  // For a loop: the outputs of micro-batches that have left and wait for earlier ones.
  std::map<int64_t, std::vector<Message>> parked = {};

  // Runs the node's action and drops the inputs. Returns the text of what it threw, if it did.
  std::optional<std::string> fire();
};

// One rank's actors: which may fire, what they tell other ranks, and how the step has ended.
// It never blocks and runs no action. One thread at a time may call it, but see carry_on().
//
// A step ends on a rank once it has heard the last packet of every other. So no packet outlives
// its step, and all ranks judge the step by the same facts.
class Actors {
 public:
  struct Seat {
    Rank self;
    std::vector<Rank> members;  // Each rank's number in the world, for messages.
    Post* post;
    bool fixed_order = false;
    Bell* bell = nullptr;  // Rung when a lane gets mail.
  };
  // The edge that keeps a node from firing, and the node at its other end.
  struct Obstacle {
    uint32_t edge;
    uint32_t node;
  };
  struct Waits {
    std::vector<Rank> ranks;  // The others that this rank waits for, in the world.
    std::string nodes;        // Which node waits for which, each on a new line.
  };

  Actors(const Plan& plan, Seat seat);
  // For rehearsals: has the nodes of all ranks.
  explicit Actors(const Plan& plan);

  // The previous step must be over.
  void begin(std::optional<int64_t> microbatches);
  // Throws Error if the packet makes no sense. A peer's packets after its last of this step must
  // wait for the next begin().
  void receive(Rank peer, Packet packet);

  // Takes the inputs and credits of the lane's next node. Null if none can fire.
  Actor* start(uint32_t lane);
  void finish(Actor& actor);
  void fail(Actor& actor, std::string_view reason);
  // The lane's thread has stopped firing.
  void rest(uint32_t lane);

  // These three may be called by the thread that runs a lane, at the same time as anything else.
  // Lanes reach one another by mail, so that threads with small firings share no lock.

  // Whether the lane has no loop and no edge to another rank, and it is not the actor's last
  // firing.
  bool can_carry_on(const Actor& actor) const;
  // finish() and then start(). If it returns null, rest() must follow.
  Actor* carry_on(Actor& actor);
  bool has_mail(uint32_t lane) const { return !lanes_[lane].inbox.empty(); }

  bool over() const { return said_last_ && awaited_ == 0; }
  // Once over: drops what a failed step has left, and throws its error, the same on every rank.
  void end();
  // Drops all messages, after a step that cannot end. No firing may be running.
  void clear();

  uint64_t step() const { return step_; }
  bool is_firing() const { return running_ > 0; }
  Waits waits() const;
  // Nothing for a node that has finished or can fire.
  std::optional<Obstacle> obstacle(uint32_t node) const;
  std::string describe(uint32_t node, Obstacle obstacle) const;

 private:
  struct Letter {
    Message message;
    int64_t microbatch = 0;
    int64_t iteration = 0;
  };
  // A message or credits for an edge, from the lane at its other end.
  struct Mail {
    uint32_t edge = 0;
    int64_t credits = 0;
    Letter letter;
  };
  // The consumer's lane keeps the queue, and the producer's the credits.
  struct EdgeState {
    Actor* producer = nullptr;  // Null if on another rank.
    Actor* consumer = nullptr;
    bool by_mail = false;
    alignas(kApartBytes) Fifo<Letter> queue = {};
    int64_t owed = 0;  // Credits that a remote producer will still need.
    alignas(kApartBytes) int64_t credits = 0;
  };
  struct alignas(kApartBytes) Stirred {
    uint64_t bits = 0;
  };
  struct Lane {
    std::vector<Actor*> actors;
    std::vector<Stirred> stirred;  // A bit for each actor that may have become ready.
    size_t fired = 0;
    size_t awaiting_mail = 0;  // How many of its actors are.
    bool self_contained = true;
    bool running = false;
    Inbox<Mail> inbox;
  };
  static constexpr uint32_t kNoEdge = UINT32_MAX;

  bool is_local(uint32_t node) const;
  void tell(Rank peer, Packet packet);
  void tell_all(const Packet& packet);
  void learn_count(Rank rank, int64_t microbatches);
  void lay_out_step();
  void refuse(std::string reason);
  void say_last_if_due();

  int64_t group_size(const Actor& actor) const;
  uint32_t blocking_edge(const Actor& actor) const;
  uint32_t blocking_edge_of_loop(const Actor& actor) const;
  bool can_fire(const Actor& actor) const;
  Actor* choose(uint32_t lane);
  Actor* choose_by_priority(Lane& lane);
  Actor* take_next(uint32_t lane);
  void stir(Actor& actor);
  template <typename Add>
  void mail(uint32_t node, Add add);
  void tell_other_end(uint32_t node, Packet::Kind kind, uint32_t edge, int64_t number,
                      int64_t iteration = 0, Message* message = nullptr);
  void read_mail(Lane& lane);
  void enqueue(uint32_t edge, Message& message, int64_t microbatch, int64_t iteration);
  void add_credits(EdgeState& edge, int64_t count);
  void pass_on(Actor& actor);
  void take_inputs(Actor& actor);
  void take_loop_input(Actor& actor);
  void emit(uint32_t edge, Message& message, int64_t microbatch, int64_t iteration);
  void return_credits(uint32_t edge, int64_t count);
  void finish_loop(Actor& actor);
  void announce_loop_over(uint32_t loop);

  const Plan& plan_;
  const Seat seat_;
  std::vector<Actor> actors_;  // One for each node, also those of other ranks.
  std::vector<EdgeState> edges_;
  std::vector<Lane> lanes_;
  int remote_loops_ = 0;  // Loops on other ranks with a part of their bodies here.
  bool has_source_ = false;
  std::optional<Rehearsal> rehearsal_;

  uint64_t step_ = UINT64_MAX;
  std::optional<int64_t> microbatches_;
  std::map<Rank, int64_t> counts_;   // What the ranks that gave one said.
  std::map<Rank, Packet> failures_;  // The last packets that were not `done`.
  std::vector<bool> heard_last_;
  int awaited_ = 0;     // Peers whose last packet has not come.
  int unfinished_ = 0;  // This rank's nodes outside bodies, and remote loops.
  int running_ = 0;
  bool said_last_ = false;
  // The step has failed, so nothing more fires. It orders nothing.
  alignas(kApartBytes) std::atomic<bool> stopped_{false};
};

}  // namespace plait::pipeline
