#pragma once

#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "group/key_resolution.h"
#include "group/stalled_call.h"

namespace plait {

// Matches a group's keyed collectives, which members name by a key and may issue in different
// orders, and runs them in one order. Callers hold the event loop's lock, which guards it.
//
// Each member tells the group's leader (its lowest rank) which keys it has ready. Once all have a
// key ready, the leader tells them to go, and they run the calls in the order of those messages, on
// a workspace (shared memory) of their own. So a call holds nothing until it is matched, and
// neither waits for nor delays the calls without a key.
class KeyedCalls {
 public:
  KeyedCalls(const GroupServices& services, Channel& channel)
      : services_(services), channel_(channel), resolution_(channel, services.tuning) {}

  void submit(KeyedRequest request);

  void on_message(MemberIndex member, MessageKind kind, Reader& body);
  // Advances the first matched call, and returns whether it made progress.
  bool poll(CollectiveContext& context);
  // Asks the leader whom the unmatched calls wait for.
  void tick();
  // Fails the group if a call needs a member that is gone. Call it only if some member is gone (has
  // died or left), and poll() has made no progress.
  void check_peers(const CollectiveContext& context);
  void fail_all(const Failure& failure);

  // What `operation` waits for, or nothing if it is not one of these calls.
  std::optional<WaitReport> describe(const CollectiveContext& context,
                                     const PendingOperation& operation) const;

  size_t pending() const { return waiting_.size() + matched_.size(); }
  bool has_unmatched() const { return !waiting_.empty(); }
  bool running() const { return !matched_.empty(); }
  // Whether the first matched call has begun its algorithm, and can go on from there.
  bool started() const { return running_ && !running_->done(); }
  uint64_t resolutions() const { return resolution_.resolutions(); }  // From any thread.

 private:
  using Requests = std::list<KeyedRequest>;

  // The leader's count of the calls that each member has ready under one key.
  struct ReadyCounts {
    std::vector<uint32_t> ready;  // By member.
    int members_ready = 0;        // How many of those counts are not zero.
  };

  void on_ready(MemberIndex member, uint64_t key);
  void on_go(uint64_t key);
  std::vector<Rank> not_ready(uint64_t key) const;
  StalledCall stall_of_unmatched(const KeyedRequest& request) const;
  StalledCall stall(const CollectiveContext& context, const KeyedRequest& request) const;

  const GroupServices& services_;
  Channel& channel_;
  KeyResolution resolution_;

  Requests waiting_;  // Unmatched, oldest first.
  // For each key's hash its waiting calls, oldest first.
  std::unordered_map<uint64_t, std::list<Requests::iterator>> waiting_by_key_;
  Requests matched_;                          // In the leader's order.
  std::optional<CollectiveRoutine> running_;  // The first of matched_.

  std::unordered_map<uint64_t, ReadyCounts> ready_counts_;  // Only the leader has any.
  // The leader's latest answer to which members have yet to issue a waiting key.
  std::unordered_map<uint64_t, std::vector<Rank>> reported_missing_;
};

}  // namespace plait
