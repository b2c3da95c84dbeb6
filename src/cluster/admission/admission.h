#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cluster/gateway.h"
#include "cluster/messenger.h"
#include "cluster/process.h"
#include "cluster/resolver.h"

namespace plait {

// Forms the world. Every process applies to the leader, itself or through its site's gateway. The
// leader checks them and sends all the roster. Then the ranks of each site connect to one another,
// and the resolver forms the group.
// The leader stays at the door afterwards, to turn restarted processes away by name.
class Admission final : private Messenger::Doorman,
                        private Loop::Client,
                        private PendingOperation::Owner {
 public:
  // Applies at `leader_address`, which may be a gateway's. Calls `on_formed` once, later.
  Admission(Messenger& messenger, Resolver& resolver, Process self,
            const std::string& leader_address, Seconds timeout, OnFormed on_formed);
  ~Admission() override;

  // Ends the wait with `failure`, if it still runs.
  void cancel(const Failure& failure);

 private:
  enum class State : uint8_t { applying, connecting, resolving, refusing, done };
  struct Applicant {
    Process process;
    PeerId peer;
  };

  void on_admission_message(PeerId sender, MessageKind kind, Reader& body) override;
  void on_applicant_lost(PeerId peer, Loss loss, const std::string& detail) override;
  bool poll() override;
  void tick(Time now) override;
  Topics topics() const override { return state_ == State::done ? 0 : kMessageTopic; }
  WaitReport describe(const PendingOperation& operation) const override;
  void on_timeout(PendingOperation& operation) override;

  void apply();
  void on_refusal(PeerId sender, const Failure& failure);
  void on_roster_part(Reader& body);
  void adopt(std::vector<Process> roster);
  std::vector<Rank> lower_neighbours() const;
  void fail(const Failure& failure);

  // The leader's side.
  void admit(Applicant applicant);
  std::optional<std::string> objection(const Process& applicant) const;
  void tell_applicants(MessageKind kind, Bytes body);
  void refuse(PeerId peer, const Failure& failure);
  void send_roster();
  void report_absentees();

  Messenger& messenger_;
  Resolver& resolver_;
  const Process self_;
  const PeerId leader_;
  const bool is_leader_;
  OnFormed on_formed_;
  Gateway gateway_;

  State state_ = State::applying;
  PendingOperation wait_;                   // Until the resolver takes over.
  std::optional<std::string> unreachable_;  // Why the last try to reach the leader failed.
  Rank leader_rank_ = 0;                    // Or the gateway's, once that has told.
  std::vector<Rank> absent_ = {0};
  std::vector<Process> roster_parts_;
  uint64_t ticket_ = 0;

  std::map<Rank, Applicant> admitted_;
  int applications_ = 0;
  bool absent_changed_ = false;
  Failure failure_;
  Time refusing_until_;
};

}  // namespace plait
