#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/loop.h"
#include "cluster/liveness/failure_detector.h"
#include "cluster/liveness/failure_log.h"
#include "cluster/mailboxes.h"
#include "cluster/roster.h"

namespace plait {

// The wire form of a value that has a write(Writer&), as the body of a message.
Writer to_wire(const auto& value) {
  Writer writer;
  value.write(writer);
  return writer;
}

// Sends messages to the job's ranks, and dispatches what the transport receives by its kind. It
// owns the parts that every protocol of a rank shares: the roster (the list of all ranks), the
// groups' mailboxes, the failure detector and the failure log. Callers hold the event loop's lock,
// which guards the messenger and those parts.
class Messenger final : private Transport::Receiver {
 public:
  // Gets the messages and disconnections of processes that are not, or not yet, on the roster.
  class AdmissionHandler {
   public:
    virtual ~AdmissionHandler() = default;
    virtual void on_admission_message(PeerId sender, MessageKind kind, Reader& body) = 0;
    virtual void on_applicant_lost(PeerId peer, DisconnectCause cause,
                                   const std::string& detail) = 0;
  };

  // Borrows `loop` and `transport`, and becomes the transport's receiver. `rank` is this process.
  Messenger(Loop& loop, Transport& transport, ProcessId rank);

  Loop& loop() const { return loop_; }
  Transport& transport() const { return transport_; }
  ProcessId rank() const { return rank_; }
  const Roster& roster() const { return roster_; }
  Mailboxes& mailboxes() { return mailboxes_; }
  const Mailboxes& mailboxes() const { return mailboxes_; }
  FailureDetector& failure_detector() { return failure_detector_; }
  const FailureDetector& failure_detector() const { return failure_detector_; }
  FailureLog& failure_log() { return failure_log_; }

  // Borrows `handler`, which may be null.
  void set_admission_handler(AdmissionHandler* handler) { admission_handler_ = handler; }
  // Call it once, when Admission has collected all processes. Before that, only send_to_peer() can
  // reach another process.
  void set_roster(std::vector<Process> processes);

  // Copies `head` and `body`, which arrive joined as the body of one message. A rank may send to
  // itself. Between hosts, this and has_room() connect on first use.
  void send(ProcessId to, GroupId group, MessageKind kind, Urgency urgency, Bytes head = {},
            Bytes body = {});
  // Whether a message with a body of that size would leave at once; see Transport::has_room().
  bool has_room(ProcessId to, size_t body_bytes);
  // As Transport::round_trip(). It opens no connection.
  Duration round_trip(ProcessId to) const;
  // Sends a message about no group straight to the transport, bypassing the failure detector.
  void send_to_peer(PeerId to, MessageKind kind, Bytes body);
  // Sends to all those ranks but this one, and opens no connection: a rank that is not connected to
  // this one gets the message by gossip (liveness/gossip.h). The message arrives after all that was
  // sent to that rank before, but later messages may overtake it. For rare events only, since
  // gossip passes through every rank.
  void multicast(std::span<const Rank> ranks, GroupId group, MessageKind kind, Bytes body = {});

  // Hands a message, which came directly or by gossip, to the failure log or to its group.
  void deliver(ProcessId sender, const Envelope& envelope, Bytes body);
  // Counts the messages that the transport has delivered.
  uint64_t received() const { return received_; }

 private:
  void on_message(PeerId peer, Bytes message) override;
  void on_lost(PeerId peer, DisconnectCause cause, const std::string& detail) override;

  Loop& loop_;
  Transport& transport_;
  const ProcessId rank_;
  AdmissionHandler* admission_handler_ = nullptr;
  Roster roster_{rank_};
  Mailboxes mailboxes_{loop_};
  FailureDetector failure_detector_{*this, roster_};
  FailureLog failure_log_{*this, roster_};
  uint64_t received_ = 0;
  // Messages from ranks that had the roster before this one.
  std::vector<std::pair<PeerId, std::vector<std::byte>>> before_roster_;
};

}  // namespace plait
