#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pipeline/actor_scheduler.h"
#include "pipeline/dry_run.h"

namespace plait::pipeline {

// How the ranks of a pipeline begin and end a step (one run of the graph) together. Ranks that know
// the step's number of micro-batches tell all others. When a rank's nodes have finished, or the
// step has failed, it sends every peer one last packet, and the step is over for it once it has
// every peer's last packet. So no packet outlives its step, and all ranks judge the step by the
// same facts.
//
// It never blocks and has no lock: callers take turns, under Driver's mutex.
class StepProtocol {
 public:
  struct Options {
    MemberIndex self;
    std::vector<Rank> members;  // Each member's rank in the job, for error messages.
    PacketSender& sender;
    bool fixed_order = false;
    EventCount* wakeup = nullptr;  // For the ActorScheduler.
  };
  struct Waits {
    std::vector<Rank> ranks;  // The ranks of the job that this rank waits for.
    std::string nodes;        // Which node waits for which, each on a new line.
  };

  // Borrows `plan`, and the options' `sender` and `wakeup`.
  StepProtocol(const Plan& plan, Options options);

  // For starting firings. They end through end_run().
  ActorScheduler& scheduler() { return scheduler_; }

  // The previous step must be over. A rank without a source node may leave out `microbatches`.
  void begin(std::optional<int64_t> microbatches);
  // Throws Error if the packet is malformed. Whatever a peer sends after its last packet of this
  // step must be held back until the next begin().
  void receive(MemberIndex peer, Packet packet);
  // Ends what ActorScheduler::start() began. `fired` is the actor whose firing is still to be
  // finished, or null, and `error` is the text of what its action threw.
  void end_run(uint32_t thread, Actor* fired, std::optional<std::string> error);

  // Whether the peer's last packet of this step is still to come. False for this member itself.
  bool awaits(MemberIndex peer) const { return !received_last_[peer]; }
  bool sent_last() const { return sent_last_; }
  bool over() const { return sent_last_ && awaited_peers_ == 0; }
  // Once over: if the step has failed, releases its messages and throws its error, which is the
  // same on every rank.
  void end();

  uint64_t step() const { return step_; }
  Waits waits() const;

 private:
  void on_count(MemberIndex member, int64_t microbatches);
  void on_failure(MemberIndex member, Packet failure);
  void refuse(std::string reason);
  std::optional<std::string> check_outputs(const Actor& actor) const;
  void send_to_all(const Packet& packet);
  void send_last_if_due();

  const Plan& plan_;
  const Options options_;
  const bool has_source_;  // Among this rank's nodes.
  ActorScheduler scheduler_;
  std::optional<DryRun> dry_run_;  // Kept for further steps with as many micro-batches.

  uint64_t step_ = UINT64_MAX;
  std::map<Rank, int64_t> counts_;   // By member: the number of micro-batches that it announced.
  std::map<Rank, Packet> failures_;  // By member: its last packet, if that was not `done`.
  std::vector<bool> received_last_;  // By member.
  int awaited_peers_ = 0;            // Those whose last packet has not come.
  bool sent_last_ = false;
};

}  // namespace plait::pipeline
