#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/loop.h"
#include "cluster/failure_log.h"
#include "cluster/outpost.h"
#include "cluster/process.h"
#include "cluster/protocol.h"
#include "cluster/sites.h"
#include "transport/transport.h"

namespace plait {

// Why a rank can no longer take part.
struct Departure {
  enum class Kind : uint8_t { died, left_job, left_group, unreachable };

  Kind kind;
  std::string detail = {};

  bool intended() const { return kind == Kind::left_job || kind == Kind::left_group; }
};

// Messages between ranks of the world, sorted by group, and the record of who is gone.
// Everything in this layer runs under the loop's lock.
class Messenger final : private Transport::Receiver, private Loop::Client {
 public:
  class Mailbox {
   public:
    virtual ~Mailbox() = default;
    // Throws Error if the message is malformed; the transport then drops its sender.
    virtual void on_message(Rank sender, MessageKind kind, Reader& body) = 0;
    // Several may go together, as those of a host do.
    virtual void on_departures(std::span<const Rank> /*ranks*/) {}
  };

  // Gets what comes from processes that are not, or not yet, on the roster.
  class Doorman {
   public:
    virtual ~Doorman() = default;
    virtual void on_admission_message(PeerId sender, MessageKind kind, Reader& body) = 0;
    virtual void on_applicant_lost(PeerId peer, Loss loss, const std::string& detail) = 0;
  };

  Messenger(Loop& loop, Transport& transport, Rank rank);
  ~Messenger() override;

  Loop& loop() const { return loop_; }
  Transport& transport() const { return transport_; }
  Rank rank() const { return rank_; }

  void set_doorman(Doorman* doorman) { doorman_ = doorman; }
  void set_roster(std::vector<Process> roster);
  // Empty until the job has formed.
  const std::vector<Process>& roster() const { return roster_; }
  const Sites& sites() const { return sites_; }
  // Every rank has the roster now, and takes connections.
  void on_world_formed();
  PeerId peer(Rank rank) const { return peers_[rank]; }
  std::optional<Rank> rank_of(PeerId peer) const;
  // Throws unless all are ranks of the world.
  void require_ranks(const std::vector<Rank>& ranks) const;

  // Null while the process lives.
  const Departure* departure(Rank rank) const;
  // Whether it has a departure(), or has said goodbye.
  bool is_out(Rank rank) const { return said_goodbye_[rank] || departure(rank) != nullptr; }
  // Whether it has died or is unreachable.
  bool is_lost(Rank rank) const;
  bool is_unreachable(Rank rank) const;
  FailureLog& failures() { return failures_; }
  const FailureLog& failures() const { return failures_; }
  // "rank 3 (host b, pid 912) died".
  std::string describe(Rank rank, const Departure& departure) const;
  // Those ranks with their hosts and pids, or the first few of many.
  std::string describe(std::span<const Rank> ranks) const;

  // A rank may send to itself. Between sites, this and has_room() connect on first use.
  void send(Rank to, GroupId group, MessageKind kind, Urgency urgency, Bytes head = {},
            Bytes body = {});
  void send_to_peer(PeerId to, MessageKind kind, Bytes body);
  bool has_room(Rank to, size_t body_bytes);
  // See Transport::end_with_reset(). Calls nest.
  void end_with_reset(Rank rank, bool on) { outpost_->end_with_reset(rank, on); }
  // Counts the messages that the transport has delivered.
  uint64_t received() const { return received_; }
  // Sends to all those ranks but this one, after all that was sent to them before, and connects to
  // none for it. Later messages may overtake it. For rare news: it may pass through every rank.
  void tell(std::span<const Rank> ranks, GroupId group, MessageKind kind, Bytes body = {});
  // Sends a message about no group to all ranks over the grapevine alone, so that it reaches each
  // before any notice of this rank's end. Needs several sites.
  void publish(MessageKind kind, Bytes body) { outpost_->publish({kNoGroup, kind}, body); }
  // Tells all that the end of this process is intended.
  void say_goodbye();
  // Whether the goodbye will reach all without this process. Needs no lock.
  bool may_go() const { return !outpost_ || outpost_->may_go(); }
  // Whether any rank has died or is unreachable.
  bool has_losses() const;

  void attach(GroupId group, Mailbox& mailbox) { mailboxes_[group] = &mailbox; }
  void detach(GroupId group) { mailboxes_.erase(group); }
  Mailbox* mailbox(GroupId group) const;
  // Those with a mailbox. A copy, since mailboxes may come and go while the caller goes through it.
  std::vector<GroupId> groups() const;

  // Other members may learn of a group first and write to it. While a group is expected, messages
  // without a mailbox are kept for deliver_early(); otherwise they are for closed groups.
  void expect_groups(bool expect);
  void deliver_early(GroupId group);

 private:
  friend class Outpost;

  struct Letter {
    Rank sender;
    Envelope envelope;
    std::vector<std::byte> body;
  };

  void on_message(PeerId peer, Bytes message) override;
  void on_lost(PeerId peer, Loss loss, const std::string& detail) override;
  bool poll() override;
  Topics topics() const override { return to_self_.empty() ? 0 : kLocalTopic; }
  PeerId tcp_peer(Rank rank) { return transport_.peer(roster_[rank].network_address); }
  bool is_on_fabric(Rank rank) const;
  void deliver(Rank sender, const Envelope& envelope, Bytes body);
  void record_departures(std::span<const Rank> ranks, const Departure& departure);

  Loop& loop_;
  Transport& transport_;
  const Rank rank_;
  Doorman* doorman_ = nullptr;

  std::vector<Process> roster_;
  Sites sites_;
  std::vector<PeerId> peers_;  // By rank.
  std::vector<Rank> ranks_;    // By PeerId; -1 if not on the roster.
  std::unordered_map<PeerId, Departure> departures_;
  // The TCP peers of ranks whose messages go over a fabric. They only tell of a process's end.
  std::unordered_map<PeerId, Rank> ranks_beside_fabric_;
  std::vector<bool> said_goodbye_;  // By rank.
  std::optional<Outpost> outpost_;  // With several sites.
  FailureLog failures_{*this};
  uint64_t received_ = 0;

  std::unordered_map<GroupId, Mailbox*> mailboxes_;
  bool expecting_groups_ = false;
  std::vector<std::pair<PeerId, std::vector<std::byte>>> before_roster_;
  std::vector<Letter> early_;
  std::deque<Letter> to_self_;
};

}  // namespace plait
