#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cluster/liveness/gossip.h"
#include "cluster/roster.h"

namespace plait {

class Messenger;

// Decides that a rank has died, has left or is unreachable, records that departure in the roster,
// and informs the groups. Callers hold the event loop's lock, which guards it; only may_exit()
// needs no lock.
//
// On one host all ranks are connected, so the end of a connection says all. Between hosts most
// pairs of ranks never connect, so each rank gossips the departures that it sees: it floods a
// notice to all ranks (see Gossip). The rules are:
//
// - A gossiped notice never overtakes a direct message. The ranks that the notice's author is in
//   contact with get a copy on that connection, and ignore the notice. A rank that is connected to
//   a dead one waits for the end of that connection.
// - Only the orderly end of a connection proves a death. A firewall can cause a reset or a refusal,
//   so those make a rank unreachable, unless a notice of its death comes in time. Each rank keeps a
//   TCP connection to a rank of another host, its witness, which publishes that notice even if the
//   rank's whole host is killed.
// - An unreachable rank may still run, so it is fenced: its messages are dropped from then on.
// - A host that can send but no longer receive finds all others unreachable, and must not make them
//   fail. So each finding that a remote rank is unreachable starts a new epoch on the finder's
//   host, whose ranks then hold their messages to each remote rank until that rank has answered a
//   ping of this epoch. A host that others have found unreachable does the same, and names its
//   accusers in the ping, so that the receiver fences it before any later message arrives.
class FailureDetector final : private Gossip::Delegate, private Loop::Pollable {
 public:
  // Only stores the references, so `messenger` may still be under construction.
  FailureDetector(Messenger& messenger, Roster& roster) : messenger_(messenger), roster_(roster) {}
  ~FailureDetector() override;

  // Call it once the roster is set, if the job has several hosts. Until then the rules for one host
  // apply.
  void start_between_hosts();
  // Every rank has the roster now, and accepts connections.
  void on_world_formed();

  // Call it before each message to `rank`: it connects or pings if need be. If it returns false,
  // give the message to hold() instead of the transport.
  bool prepare_send(ProcessId rank) {
    if (!gossip_) return true;
    if (!contacts_[rank].dialled) connect(rank);
    return !contacts_[rank].muted && (contacts_[rank].answered_epoch == epoch_ || ping(rank));
  }
  // Copies the message, and sends it once `rank` has answered the ping. Drops it if `rank` is muted
  // (see Contact).
  void hold(ProcessId rank, ByteSpans message);
  // Call it for each message from `rank`. False if that rank is fenced.
  bool accept_from(ProcessId rank) {
    if (!gossip_) return true;
    contacts_[rank].heard = true;
    return !contacts_[rank].fenced;
  }
  // Whether a message to `rank` would use a connection that exists, or has been asked for.
  bool is_in_contact(ProcessId rank) const {
    return roster_.is_local(rank) || contacts_[rank].dialled || contacts_[rank].heard;
  }

  // For the kinds of MessageHandler::failure_detector.
  void on_message(ProcessId sender, MessageKind kind, Reader& body);
  // For every connection that ends, also before the roster is set.
  void on_disconnect(PeerId peer, DisconnectCause cause, const std::string& detail);

  // Gossips a message, so that it reaches every rank before any notice of this rank's end. See
  // Notice for `sent_directly`. Does nothing on one host.
  void publish(Envelope envelope, Bytes body, const std::vector<uint8_t>& sent_directly = {}) {
    if (gossip_) gossip_->publish(envelope, body, sent_directly);
  }
  // See Transport::end_with_reset(). Calls nest: each `on` needs its own call with false. `rank`
  // must be on another host.
  void end_with_reset(ProcessId rank, bool on);
  // Tells all ranks that the end of this process is intended.
  void say_goodbye();
  // Whether the goodbye will reach all ranks even if this process exits now. Needs no lock.
  bool may_exit() const { return !gossip_ || (gossip_->handed_over() && !holding_); }

 private:
  // How a rank was lost, as a `lost` notice says it. The values are on the wire.
  enum class LossKind : uint8_t { died, unreachable, host_unreachable };
  // What this rank knows of its connection to another.
  struct Contact {
    bool dialled = false;       // A connection was asked for, so the transport will report its end.
    bool heard = false;         // It has written to this rank, and will say goodbye the same way.
    bool disconnected = false;  // The transport has reported the connection's end.
    bool reported_dead = false;  // A notice says that it has died.
    bool proven_dead = false;    // It is on a fabric, and its TCP connection has ended in order.
    bool fenced = false;         // It counts as unreachable, though its messages may still arrive.
    // The rank had departed before the first message to it. It gets no messages at all, so that it
    // cannot get a goodbye without the messages that came before.
    bool muted = false;
    uint32_t resets = 0;          // The calls of end_with_reset() that have not been undone.
    uint32_t pinged_epoch = 0;    // Of the last ping to it.
    uint32_t answered_epoch = 0;  // Of the last ping that it has answered.
  };
  // A rank whose connection has ended. `loss` stands unless a notice explains the end by
  // `deadline`.
  struct Suspect {
    Time deadline;
    LossKind loss;
    std::string detail;
  };

  void send_gossip(ProcessId to, MessageKind kind, Bytes body) override;
  void on_notice(const Notice& notice) override;
  bool poll() override { return false; }
  void tick(Time now) override;
  Topics topics() const override { return suspects_.empty() && !witness_gone_ ? 0 : kMessageTopic; }

  // Connections.

  // Whether messages to `rank` go over a fabric, a network that UCX drives, instead of over TCP.
  bool is_on_fabric(ProcessId rank) const;
  PeerId tcp_peer(ProcessId rank) const;
  void connect(ProcessId rank);
  void choose_witness();

  // Epochs, and the messages that wait for a pong.
  void start_epoch();
  // Pings `rank`, at most once an epoch. Returns true if it needs no ping, so messages may go now.
  bool ping(ProcessId rank);
  void on_ping(ProcessId sender, Reader& body);
  void on_pong(ProcessId sender, uint32_t epoch);
  void update_holding();

  // What other ranks have found.
  void on_goodbye_notice(const Notice& notice);
  void on_lost_notice(ProcessId author, Reader& body);
  void on_reported_loss(ProcessId author, ProcessId rank, LossKind loss, const std::string& detail);

  // What this rank finds.
  void classify_disconnect(ProcessId rank, DisconnectCause cause, const std::string& detail);
  void on_fabric_process_ended(ProcessId rank);
  void suspect(ProcessId rank, Duration grace, LossKind loss, const std::string& detail);
  void report(ProcessId rank, LossKind loss, const std::string& detail = {});

  // Recording departures.
  void apply(ProcessId rank, LossKind loss, const std::string& detail);
  void depart(ProcessId rank, const Departure& departure);
  void fence_host_of(ProcessId rank, const std::string& detail);
  void record(std::span<const Rank> ranks, const Departure& departure);

  Messenger& messenger_;
  Roster& roster_;

  // All the rest is used only with several hosts.
  std::optional<Gossip> gossip_;
  std::vector<Contact> contacts_;  // By rank.
  // The TCP peers of the ranks whose messages go over a fabric. They only report a process's end.
  std::map<PeerId, ProcessId> fabric_ranks_;
  std::map<ProcessId, Suspect> suspects_;
  std::optional<ProcessId> witness_;
  bool witness_gone_ = false;

  uint32_t epoch_ = 0;
  std::vector<Rank> accusers_;  // One rank of each host that has found this host unreachable.
  std::map<ProcessId, std::vector<std::vector<std::byte>>> held_;  // Messages, by receiver.
  std::atomic<bool> holding_{false};  // A message is held for a rank that has not departed.
};

}  // namespace plait
