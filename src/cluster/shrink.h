#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cluster/channel.h"
#include "cluster/resolver.h"

namespace plait {

// Lets a group's survivors agree on who they are. It has no leader, since any member may die
// meanwhile, and costs each survivor a few small messages to every other.
//
// Each tells all whom it still counts. That view only ever narrows: by departures, by the others'
// views, and at a deadline by who has answered. Whoever hears its own view from all in it, and
// finds that they are a quorum, announces the new group. A member that hears a view without itself
// leaves, and so stops counting.
//
// A quorum is a majority of the members that may still go on. An exact half is one too if it has
// the lowest of them and has excluded the rest by name.
//
// Two members of one host may leave each other out at once. So each first writes its view into the
// other's ring, and tells the rest only once it has then found its own rings empty. At most one of
// them gets that far. It has thereby fenced the other, which no longer counts if it was excluded by
// name.
class Shrink final : private Loop::Client, private PendingOperation::Owner {
 public:
  Shrink(Channel& channel, Resolver& resolver);

  // Calls `on_formed` once, later, with a group called `name`. One at a time.
  void start(const std::vector<Rank>& exclude, std::string name, Seconds timeout,
             OnFormed on_formed);
  // The shrink that has been started needs no quorum.
  void force() { forced_ = true; }
  bool running() const { return running_; }
  void cancel(const Failure& failure);

  void on_survivors(Rank member, Reader& body);

 private:
  // A member's standing only ever rises. The values travel between ranks.
  enum class Standing : uint8_t { counted, left_out, excluded, fenced };
  using View = std::vector<Standing>;

  bool poll() override;
  void tick(Time now) override;
  Topics topics() const override { return running_ ? kMessageTopic : 0; }
  WaitReport describe(const PendingOperation& operation) const override;
  void on_timeout(PendingOperation& operation) override;

  static uint64_t hash_counted(const View& view);
  uint64_t ticket() const;
  void raise(Rank member, Standing standing);
  std::optional<Failure> break_group(const std::vector<Rank>& exclude);
  void on_end(const Formed& outcome);
  bool warn_neighbours();
  void tell_view();
  void check_deadline(Time now);
  void fence();
  bool may_live(Rank member) const;
  bool is_near(Rank member) const;
  std::vector<Rank> counted(bool agreeing) const;
  // The members that are not among `present`, and may still go on.
  std::vector<Rank> rivals(const std::vector<Rank>& present) const;
  bool is_quorum(const std::vector<Rank>& present) const;
  Failure exclusion(Rank by, Rank member) const;

  Channel& channel_;
  Resolver& resolver_;
  View view_;
  View told_view_;
  std::vector<uint64_t> heard_;  // The hash of each member's latest view, this member's too.
  std::optional<Failure> left_out_;

  View warned_view_;                  // As of the last warn_neighbours().
  std::vector<Rank> fencing_;         // They have this member's view in their rings.
  std::optional<uint64_t> received_;  // Messenger::received(), until a turn has not changed it.

  bool running_ = false;
  bool forced_ = false;
  Seconds timeout_{};
  PendingOperation wait_;
  Time told_at_;
};

}  // namespace plait
