#pragma once

#include <array>
#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/failure.h"
#include "cluster/messenger.h"

namespace plait {

// The ranks on which an instruction (a task of the context's Engine) has failed, and the name and
// error text of that instruction on the lowest of them.
struct SyncReport {
  static constexpr size_t kMaxTextBytes = 16 << 10;

  std::vector<Rank> failed;  // Ascending.
  // These two are from failed[0].
  std::string instruction;
  std::string text;

  void merge(const SyncReport& other);
};

// The protocol behind Context::cluster_sync(): a barrier of all ranks that spreads their failures,
// and from which a rank can withdraw. It shares nothing with the world's collectives. The event
// loop's lock guards it, and callers hold that lock unless a function says otherwise.
//
// Ranks tell rank 0 that they have arrived, and once all have, it sends each a release with the
// merged report. As soon as only one rank is missing, rank 0 releases that one early, so the last
// to arrive waits for no answer. If another rank then withdraws, the early release is revoked.
// Should the revocation come too late, the sync counts as passed, and the ranks that withdrew find
// their release at their next call.
class ClusterSync final : private GroupMailbox, private Loop::Pollable {
 public:
  struct Outcome {
    std::optional<Failure> failure;  // The barrier itself failed: a rank is gone, or cancel().
    SyncReport report;
  };

  // How long rank 0 may take to say who is late, before it counts as late itself.
  static constexpr Duration kAnswerTime = std::chrono::milliseconds(500);

  explicit ClusterSync(Messenger& messenger);
  ~ClusterSync() override;

  // Arrives at the barrier. Must not be called again before ended() or abandon().
  void begin(SyncReport own);
  // Asks rank 0 who is late. With `withdraw`, rank 0 also takes the arrival back.
  void ask(bool withdraw);
  // Repeats the question every kAnswerTime. late() keeps the earlier answer until the next is due.
  void ask_again();
  // Takes the arrival back without waiting for an answer.
  void abandon();
  // Whether abandon() has ever been called.
  bool was_abandoned() const { return was_abandoned_; }
  // Fails this sync and all later ones, on this rank.
  void cancel(const Failure& failure);

  // Whether the sync has ended, and whether rank 0 has answered the last ask(). These two need no
  // lock. Once the sync has ended, neither does outcome(), which is valid until the next begin().
  bool ended() const { return ended_.load(std::memory_order_acquire); }
  bool answered() const { return answered_.load(std::memory_order_acquire); }
  const Outcome& outcome() const { return outcome_; }
  // The ranks that rank 0 has named as late, or rank 0 itself if it has not answered.
  const std::vector<Rank>& late() const { return late_; }

 private:
  enum class State : uint8_t { idle, arriving, waiting, withdrawing };
  // The first three go to rank 0, and the others come from it. `late` answers `ask`, and
  // `withdrawn` answers `withdraw`.
  enum class Kind : uint32_t { arrive, ask, withdraw, release, revoke, late, withdrawn, failed };
  static constexpr uint32_t kKindCount = 8;
  struct Header {
    uint64_t number;  // Of the sync.
    Kind kind;
    uint32_t revocations = 0;  // In `arrive`: how many the sender has seen in this sync.

    bool is_question() const { return kind == Kind::ask || kind == Kind::withdraw; }
  };
  // What rank 0 has said about one sync.
  struct Slot {
    std::optional<SyncReport> release;
    uint32_t revocations = 0;
  };

  void on_message(ProcessId sender, MessageKind kind, Reader& body) override;
  void on_departures(std::span<const Rank> ranks) override;
  bool poll() override;
  Topics topics() const override { return state_ == State::idle ? 0 : kMessageTopic; }

  void send(ProcessId to, Header header, Bytes body = {});
  void receive(ProcessId sender, Header header, Reader& body);
  void end_if_decided();
  Failure blame(std::vector<Rank> gone) const;

  // Rank 0's side.
  void on_arrival(ProcessId rank, Header header, SyncReport report);
  void on_question(ProcessId rank, Header header);
  void check_arrivals();
  void release_all(bool tell_released_early);
  SyncReport merged_reports() const;

  Messenger& messenger_;

  State state_ = State::idle;
  uint64_t number_ = 0;  // How many syncs this rank has passed.
  // By the parity of a sync's number: the next release may come before this one is taken.
  std::array<Slot, 2> slots_;
  std::optional<Failure> failure_;  // Once set, all syncs fail.
  Outcome outcome_;
  std::vector<Rank> late_;
  Time asked_at_;
  bool was_abandoned_ = false;
  // Set with release order, for the waiting thread.
  std::atomic<bool> ended_{false};
  std::atomic<bool> answered_{false};

  // Rank 0's side.
  uint64_t round_ = 0;            // The number of the sync whose arrivals it collects.
  std::vector<uint8_t> arrived_;  // By rank.
  size_t arrived_count_ = 0;
  std::map<Rank, SyncReport> reports_;
  std::optional<Rank> released_early_;
  std::map<Rank, uint32_t> revocations_;  // How many each rank was sent in this round.
  std::vector<Rank> gone_;                // Dead or left, ascending. Every rank keeps this list.
};

}  // namespace plait
