// While the job starts, relays messages between the job's leader (rank 0) and the ranks of this
// host that apply to join through this rank (its applicants). Callers hold the event loop's lock.

#include "cluster/admission/gateway.h"

#include <algorithm>
#include <utility>

namespace plait {

void Gateway::on_application(PeerId sender, Process applicant) {
  applicant.host_id = self_.host_id;
  applicant.relayed = true;
  messenger_.send_to_peer(leader_, MessageKind::apply, to_wire(applicant).bytes());
  applicants_.push_back({std::move(applicant), sender});
  messenger_.send_to_peer(sender, MessageKind::absent, absent_.bytes());
}

void Gateway::repeat_applications() {
  for (const Applicant& each : applicants_) {
    messenger_.send_to_peer(leader_, MessageKind::apply, to_wire(each.process).bytes());
  }
}

void Gateway::relay_absent(const std::vector<Rank>& absent) {
  absent_ = Writer().put(self_.rank).put_list(absent);
  send_to_applicants(MessageKind::absent, absent_.bytes());
}

void Gateway::send_to_applicants(MessageKind kind, Bytes body) {
  for (const Applicant& each : applicants_) messenger_.send_to_peer(each.peer, kind, body);
}

void Gateway::refuse(const Failure& failure, bool latecomers_only) {
  std::erase_if(applicants_, [&](const Applicant& each) {
    if (latecomers_only && messenger_.roster().rank_of(each.peer)) return false;
    messenger_.send_to_peer(each.peer, MessageKind::refuse, to_wire(failure).bytes());
    return true;
  });
}

const Process* Gateway::applicant(PeerId peer) const {
  const auto found = std::ranges::find(applicants_, peer, &Applicant::peer);
  return found == applicants_.end() ? nullptr : &found->process;
}

}  // namespace plait
