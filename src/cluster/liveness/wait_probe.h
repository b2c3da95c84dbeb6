#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/pending_operations.h"
#include "cluster/messenger.h"

namespace plait {

// Follows a chain of waits across ranks and groups, so that a warning or a timeout names the rank
// at its end. Runs under the loop's lock.
//
// A rank that is asked answers from its registry of pending operations, and only if a thread of its
// program is blocked on other ranks, or has a future that is. The asker then asks those. A rank
// that gives no answer is in its own code, stopped or gone, and so is a root cause.
class WaitProbe final : private Messenger::Mailbox, private PendingOperations::Peers {
 public:
  explicit WaitProbe(Messenger& messenger);
  ~WaitProbe() override;

  // Nobody is asked before the job has formed.
  void on_world_formed() { world_formed_ = true; }

 private:
  struct Answer {
    Time received;
    Seconds waited;
    std::vector<Rank> missing;
    std::string title;
  };

  void on_message(Rank sender, MessageKind kind, Reader& body) override;
  std::string describe(std::span<const Rank> ranks) const override;
  void probe(std::span<const Rank> ranks) override;
  std::optional<PendingOperations::RootCause> root_cause(std::span<const Rank> missing,
                                                         Seconds waited) const override;
  // Returns how many it has asked.
  size_t ask(std::vector<Rank> ranks, size_t limit);
  void answer(Rank asker);

  Messenger& messenger_;
  bool world_formed_ = false;
  std::map<Rank, Time> asked_at_;
  Time probed_at_;
  size_t follow_ups_ = 0;  // Questions that answers have led to, since then.
  std::map<Rank, Answer> answers_;
};

}  // namespace plait
