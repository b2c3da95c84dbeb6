#pragma once

#include <vector>

#include "cluster/messenger.h"

namespace plait {

// A process that has asked to join the job, and the connection on which it has asked.
struct Applicant {
  Process process;
  PeerId peer;
};

// While the job starts, relays the applications of the other ranks of this host to the job's leader
// (rank 0), and the leader's answers back. So the leader needs only one connection for each host.
// Part of Admission; callers hold the event loop's lock, which guards it.
class Gateway {
 public:
  // Borrows `messenger` and `self`.
  Gateway(Messenger& messenger, const Process& self, PeerId leader)
      : messenger_(messenger), self_(self), leader_(leader) {}

  void on_application(PeerId sender, Process applicant);
  // Sends all applications again, on a new connection to the leader.
  void repeat_applications();

  // The leader has said which ranks have yet to apply.
  void relay_absent(const std::vector<Rank>& absent);
  void send_to_applicants(MessageKind kind, Bytes body);
  // Sends `failure` to the applicants, and forgets them. `latecomers_only` spares those that are on
  // the roster, the list of the processes that the job has admitted.
  void refuse(const Failure& failure, bool latecomers_only);

  // Null if `peer` has not applied here. Valid until the next on_application() or refuse().
  const Process* applicant(PeerId peer) const;

 private:
  Messenger& messenger_;
  const Process& self_;
  const PeerId leader_;
  std::vector<Applicant> applicants_;
  // The body of the latest `absent` message. Until the leader answers, rank 0 itself counts as
  // absent.
  Writer absent_ = Writer().put(self_.rank).put_list(std::vector<Rank>{0});
};

}  // namespace plait
