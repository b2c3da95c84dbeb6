#pragma once

#include <map>
#include <string>
#include <vector>

#include "cluster/messenger.h"

namespace plait {

// Follows a chain of waits across ranks and groups, so that a warning or a timeout names the rank
// at its end. Callers hold the event loop's lock, which guards it.
//
// A rank that is asked answers from its registry of pending operations, and only if a thread of its
// program is blocked on other ranks, or has a future that is. The asker then asks the ranks that
// the answer names. A rank that gives no answer is in its own code, stopped or gone, and so is a
// root cause.
class WaitProbe final : private GroupMailbox, private PendingOperations::Peers {
 public:
  explicit WaitProbe(Messenger& messenger);
  ~WaitProbe() override;

  // Nobody is asked before the job has formed.
  void on_world_formed() { world_formed_ = true; }

 private:
  struct Answer {
    Time received;
    Seconds waited;             // How long the sender had waited when it answered.
    std::vector<Rank> missing;  // The ranks that it waits for.
    std::string title;          // WaitReport::title() of its wait.
  };

  void on_message(ProcessId sender, MessageKind kind, Reader& body) override;
  std::string describe(std::span<const Rank> ranks) const override;
  void probe(std::span<const Rank> ranks) override;
  std::optional<PendingOperations::RootCause> root_cause(std::span<const Rank> missing,
                                                         Seconds waited) const override;
  // Asks at most `limit` of those ranks, the least recently asked first. Returns how many,
  // including those that got no message since they have departed or their queue is full.
  size_t ask(std::vector<Rank> ranks, size_t limit);
  void answer(ProcessId asker);

  Messenger& messenger_;
  bool world_formed_ = false;
  std::map<ProcessId, Time> asked_at_;
  Time probed_at_;         // When the latest probe began.
  size_t follow_ups_ = 0;  // Questions that answers have led to in that probe.
  std::map<ProcessId, Answer> answers_;
};

}  // namespace plait
