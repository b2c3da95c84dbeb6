#pragma once

#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "collective/key_resolution.h"
#include "collective/stall.h"

namespace plait {

// Puts a group's keyed calls into one order. Runs under the loop's lock.
//
// Each member tells the leader which keys it has ready. Once all have one, the leader tells all to
// go, and they run calls in that order, on a board of their own. So a call holds nothing until it
// is matched, and neither waits for nor delays the calls without a key.
class KeyedCalls {
 public:
  KeyedCalls(const Services& services, Channel& channel)
      : services_(services), channel_(channel), resolution_(channel, services.tuning.cached_keys) {}

  void submit(KeyedRequest request);

  void on_message(Rank member, MessageKind kind, Reader& body);
  bool poll(Workbench& bench);
  // Asks the leader whom the calls wait for.
  void tick();
  // Fails the group if a call needs a member that is gone.
  void check_peers(const Workbench& bench);
  void fail_all(const Failure& failure);

  // Nothing unless the operation is one of these calls.
  std::optional<WaitReport> describe(const Workbench& bench,
                                     const PendingOperation& operation) const;

  size_t pending() const { return waiting_.size() + matched_.size(); }
  bool has_unmatched() const { return !waiting_.empty(); }
  bool running() const { return !matched_.empty(); }
  bool started() const { return running_ && !running_->done(); }
  uint64_t resolutions() const { return resolution_.resolutions(); }

 private:
  using Requests = std::list<KeyedRequest>;

  // The leader's count of the calls that each member has ready under one key.
  struct Tally {
    std::vector<uint32_t> ready;
    int members_ready = 0;
  };

  void on_ready(Rank member, uint64_t key);
  void on_go(uint64_t key);
  std::vector<Rank> not_ready(uint64_t key) const;
  Stall stall(const Workbench& bench, const KeyedRequest& request) const;

  const Services& services_;
  Channel& channel_;
  KeyResolution resolution_;

  Requests waiting_;
  // For each key its waiting calls, oldest first.
  std::unordered_map<uint64_t, std::list<Requests::iterator>> waiting_by_key_;
  Requests matched_;
  std::optional<Routine<std::optional<Failure>>> running_;  // The first of matched_.

  std::unordered_map<uint64_t, Tally> tallies_;
  // The leader's latest word on whom a waiting key waits for.
  std::unordered_map<uint64_t, std::vector<Rank>> reported_missing_;
};

}  // namespace plait
