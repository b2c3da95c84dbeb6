#pragma once

#include <vector>

#include "base/failure.h"
#include "cluster/messenger.h"

namespace plait {

// Applies to the leader for the other ranks of its site and passes the answers on, so that the
// leader holds one connection for each site.
class Gateway {
 public:
  Gateway(Messenger& messenger, const Process& self, PeerId leader)
      : messenger_(messenger), self_(self), leader_(leader) {}

  void on_application(PeerId sender, Process applicant);
  // For a new connection to the leader.
  void repeat_applications();

  void tell_absentees(const std::vector<Rank>& absent);
  void pass_roster_part(Bytes part);
  // With `latecomers_only`, spares those on the roster.
  void refuse(const Failure& failure, bool latecomers_only);

  // Null if `peer` has not applied here.
  const Process* applicant(PeerId peer) const;

 private:
  struct Applicant {
    Process process;
    PeerId peer;
  };

  void forward(const Process& applicant);

  Messenger& messenger_;
  const Process& self_;
  const PeerId leader_;
  std::vector<Applicant> applicants_;
  std::vector<Rank> absent_ = {0};
};

}  // namespace plait
