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

// The failed instructions of some ranks.
struct SyncReport {
  static constexpr size_t kMaxTextBytes = 16 << 10;

  std::vector<Rank> failed;  // Ascending.
  // Of the first of them.
  std::string instruction;
  std::string text;

  void merge(const SyncReport& other);
};

// A barrier of the world that carries failures and can be withdrawn from. It shares nothing with
// the world's collectives. Runs under the loop's lock.
//
// Ranks tell rank 0 that they have arrived, and it tells all once all have. As soon as only one is
// missing it sends that one its verdict in advance, so the last to arrive waits for no answer. If
// another rank then withdraws, that verdict is revoked. Should the revocation come too late, the
// sync counts as passed, and those that withdrew find its verdict at their next call.
class ClusterSync final : private Messenger::Mailbox, private Loop::Client {
 public:
  struct Outcome {
    std::optional<Failure> failure;
    SyncReport report;
  };

  // How long rank 0 may take to say who is late, before it counts as late itself.
  static constexpr Duration kAnswerTime = std::chrono::milliseconds(500);

  explicit ClusterSync(Messenger& messenger);
  ~ClusterSync() override;

  // Arrives. Not again before ended() or abandon().
  void begin(SyncReport own);
  // Asks who is late. With `withdraw`, the answer also takes the arrival back.
  void ask(bool withdraw);
  // Keeps late() up to date. The earlier answer stands while rank 0 has time for the next.
  void ask_again();
  // Takes the arrival back without waiting for an answer.
  void abandon();
  bool was_abandoned() const { return was_abandoned_; }
  // Fails this sync and all later ones, on this rank.
  void cancel(const Failure& failure);

  // These two need no lock. Once it has ended, neither does outcome().
  bool ended() const { return ended_.load(std::memory_order_acquire); }
  bool answered() const { return answered_.load(std::memory_order_acquire); }
  const Outcome& outcome() const { return outcome_; }
  // Rank 0 itself, unless it has answered.
  const std::vector<Rank>& late() const { return late_; }

 private:
  enum class State : uint8_t { idle, arriving, waiting, withdrawing };
  enum class Step : uint32_t { arrive, ask, withdraw, verdict, revoke, late, withdrawn, broken };
  struct Head {
    uint64_t number;
    Step step;
    uint32_t revocations = 0;  // Of this sync, that an arriving rank has seen.
  };
  struct Slot {
    std::optional<SyncReport> verdict;
    uint32_t revocations = 0;
  };

  void on_message(Rank sender, MessageKind kind, Reader& body) override;
  void on_departures(std::span<const Rank> ranks) override;
  bool poll() override;
  Topics topics() const override { return state_ == State::idle ? 0 : kMessageTopic; }

  void send(Rank to, Head head, Bytes body = {});
  void receive(Rank sender, Head head, Reader& body);
  void end_if_decided();
  Failure blame(std::vector<Rank> gone) const;

  // Rank 0's side.
  void on_arrival(Rank rank, Head head, SyncReport report);
  void on_question(Rank rank, Head head);
  void review();
  void pass(bool tell_invited);
  SyncReport merged_reports() const;

  Messenger& messenger_;

  State state_ = State::idle;
  uint64_t number_ = 0;  // How many syncs this rank has passed.
  // By the parity of a sync's number: the next verdict may come before this one is taken.
  std::array<Slot, 2> slots_;
  std::optional<Failure> broken_;
  Outcome outcome_;
  std::vector<Rank> late_;
  Time asked_at_;
  bool was_abandoned_ = false;
  // Release: the waiting thread acquires them.
  std::atomic<bool> ended_{false};
  std::atomic<bool> answered_{false};

  uint64_t round_ = 0;  // The sync that rank 0 is collecting.
  std::vector<uint8_t> present_;
  size_t present_count_ = 0;
  std::map<Rank, SyncReport> reports_;
  std::optional<Rank> invited_;  // It has its verdict in advance.
  std::map<Rank, uint32_t> revocations_;
  std::vector<Rank> gone_;
};

}  // namespace plait
