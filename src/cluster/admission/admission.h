#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cluster/admission/gateway.h"
#include "cluster/groups/group_resolver.h"

namespace plait {

// Starts the job and forms its world group, the group of all ranks. Callers hold the event loop's
// lock, which guards it.
//
// Every process applies to the leader, which is rank 0, directly or through its host's Gateway. The
// leader checks the applications, and sends all ranks the roster, the list of all processes. Then
// the ranks of each host connect to one another, and the GroupResolver forms the group. The leader
// goes on listening afterwards, so that it can tell a restarted or duplicate process why it is
// refused.
class Admission final : private Messenger::AdmissionHandler,
                        private Loop::Pollable,
                        private PendingOperation::Owner {
 public:
  // Applies at `leader_address`, which may be a gateway's. Calls `on_formed` once, later, with the
  // world group or a failure. Borrows `messenger` and `resolver`.
  Admission(Messenger& messenger, GroupResolver& resolver, Process self,
            const std::string& leader_address, std::string world_name, Seconds timeout,
            OnFormed on_formed);
  ~Admission() override;

  // Calls `on_formed` with `failure`, unless it has been called already.
  void cancel(const Failure& failure);

 private:
  // The state only moves down this list, and may skip steps.
  enum class State : uint8_t {
    applying,    // Waits for the roster; the leader, for all applications.
    connecting,  // To the lower ranks of this host.
    resolving,   // The resolver forms the world group.
    refusing,    // The start has failed. The leader stays briefly, to tell latecomers why.
    done,
  };

  void on_admission_message(PeerId sender, MessageKind kind, Reader& body) override;
  void on_applicant_lost(PeerId peer, DisconnectCause cause, const std::string& detail) override;
  bool poll() override;
  void tick(Time now) override;
  Topics topics() const override { return state_ == State::done ? 0 : kMessageTopic; }
  WaitReport describe(const PendingOperation& operation) const override;
  void on_timeout(PendingOperation& operation) override;

  void apply();
  void on_refusal(PeerId sender, const Failure& failure);
  void on_roster_part(Reader& body);
  void adopt(std::vector<Process> roster);
  std::vector<Rank> lower_local_ranks() const;
  // Sends `failure` to this rank's applicants, and then cancels the start, at once or from tick().
  void fail(const Failure& failure);

  // The leader's side.
  void admit(Applicant applicant);
  // Empty if the applicant may join.
  std::optional<std::string> refusal_reason(const Process& applicant) const;
  void send_to_applicants(MessageKind kind, Bytes body);
  void refuse(PeerId peer, const Failure& failure);
  void send_roster();
  void send_absent();

  Messenger& messenger_;
  const Roster& roster_ = messenger_.roster();
  GroupResolver& resolver_;
  const Process self_;
  const std::string world_name_;
  const PeerId leader_;  // Where this rank applies: at the leader, or at a gateway.
  const bool is_leader_;
  OnFormed on_formed_;
  Gateway gateway_{messenger_, self_, leader_};

  State state_ = State::applying;
  // Until the resolver takes over.
  PendingOperation wait_{messenger_.loop().pending(), *this, PendingOperation::Kind::blocking};
  std::optional<std::string> connect_error_;  // Why the last try to reach the leader failed.
  ProcessId leader_rank_ = 0;  // The rank at `leader_`: 0, or a gateway's once that has answered.
  std::vector<Rank> absent_ = {0};     // The ranks that this one waits for.
  std::vector<Process> roster_parts_;  // The part of the roster that has arrived.
  uint64_t world_request_ = 0;         // From GroupResolver::form(); 0 before that.

  // The leader's side.
  std::map<ProcessId, Applicant> admitted_;
  int applications_ = 0;         // Refused ones count too.
  bool absent_changed_ = false;  // Since the last `absent` message.
  Failure failure_;
  Time refusing_until_;
};

}  // namespace plait
