#include "cluster/gateway.h"

#include <algorithm>
#include <utility>

namespace plait {

void Gateway::on_application(PeerId sender, Process applicant) {
  applicant.site = self_.site;
  applicant.relayed = true;
  forward(applicant);
  applicants_.push_back({std::move(applicant), sender});
  messenger_.send_to_peer(sender, MessageKind::absent,
                          Writer().put(self_.rank).put_list(absent_).bytes());
}

void Gateway::forward(const Process& applicant) {
  Writer application;
  applicant.write(application);
  messenger_.send_to_peer(leader_, MessageKind::apply, application.bytes());
}

void Gateway::repeat_applications() {
  for (const Applicant& each : applicants_) forward(each.process);
}

void Gateway::tell_absentees(const std::vector<Rank>& absent) {
  absent_ = absent;
  const Writer news = Writer().put(self_.rank).put_list(absent_);
  for (const Applicant& each : applicants_) {
    messenger_.send_to_peer(each.peer, MessageKind::absent, news.bytes());
  }
}

void Gateway::pass_roster_part(Bytes part) {
  for (const Applicant& each : applicants_) {
    messenger_.send_to_peer(each.peer, MessageKind::roster, part);
  }
}

void Gateway::refuse(const Failure& failure, bool latecomers_only) {
  Writer body;
  failure.write(body);
  std::erase_if(applicants_, [&](const Applicant& each) {
    if (latecomers_only && messenger_.rank_of(each.peer)) return false;
    messenger_.send_to_peer(each.peer, MessageKind::refuse, body.bytes());
    return true;
  });
}

const Process* Gateway::applicant(PeerId peer) const {
  const auto found = std::ranges::find(applicants_, peer, &Applicant::peer);
  return found == applicants_.end() ? nullptr : &found->process;
}

}  // namespace plait
