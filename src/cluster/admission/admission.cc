#include "cluster/admission.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/text.h"

namespace plait {
namespace {

// How long a leader whose job cannot start stays to tell latecomers why.
constexpr Duration kRefusingTime = std::chrono::seconds(1);

Failure cannot_start(Failure::Kind kind, std::string_view reason, std::vector<Rank> ranks) {
  return {kind, concat("cannot start the job: ", reason), std::move(ranks)};
}

}  // namespace

Admission::Admission(Messenger& messenger, Resolver& resolver, Process self,
                     const std::string& leader_address, Seconds timeout, OnFormed on_formed)
    : messenger_(messenger),
      resolver_(resolver),
      self_(std::move(self)),
      leader_(messenger.transport().peer(leader_address)),
      is_leader_(self_.address == leader_address),
      on_formed_(std::move(on_formed)),
      gateway_(messenger, self_, leader_),
      wait_(messenger.loop().pending(), *this, PendingOperation::Kind::blocking) {
  messenger_.set_doorman(this);
  messenger_.loop().activate(*this);
  wait_.start(messenger_.loop().now(), timeout);
  if (is_leader_) {
    admit({self_, leader_});
  } else {
    apply();
  }
}

Admission::~Admission() {
  messenger_.set_doorman(nullptr);
  messenger_.loop().remove(*this);
}

void Admission::apply() {
  unreachable_.reset();
  messenger_.transport().connect(leader_);
  Writer application;
  self_.write(application);
  messenger_.send_to_peer(leader_, MessageKind::apply, application.bytes());
  gateway_.repeat_applications();
}

void Admission::on_admission_message(PeerId sender, MessageKind kind, Reader& body) {
  if (kind == MessageKind::apply) {
    if (is_leader_) return admit({Process::read(body), sender});
    return gateway_.on_application(sender, Process::read(body));
  }
  if (kind == MessageKind::refuse) return on_refusal(sender, Failure::read(body));
  Reader::require(sender == leader_);
  if (kind == MessageKind::absent) {
    leader_rank_ = body.get<Rank>();
    absent_ = body.get_list<Rank>();
    gateway_.tell_absentees(absent_);
  } else if (state_ == State::applying) {
    gateway_.pass_roster_part(body.rest());
    on_roster_part(body);
  }
}

// The leader hears one from a gateway that has lost an applicant.
void Admission::on_refusal(PeerId sender, const Failure& failure) {
  Reader::require(is_leader_ || sender == leader_);
  if (failure.kind == Failure::Kind::mismatch && !messenger_.roster().empty()) {
    return gateway_.refuse(failure, true);
  }
  fail(failure);
}

void Admission::on_applicant_lost(PeerId peer, Loss loss, const std::string& detail) {
  if (state_ != State::applying) return;
  const std::string fate =
      loss == Loss::unreachable ? concat(" became unreachable (", detail, ')') : " ended";
  if (peer == leader_ && loss == Loss::never_connected) {
    unreachable_ = detail;
  } else if (peer == leader_) {
    const std::string reason = concat("rank ", leader_rank_, fate, " before all ranks had joined");
    fail(cannot_start(Failure::Kind::peer, reason, {leader_rank_}));
  } else if (const Process* const applicant = gateway_.applicant(peer)) {
    const std::string reason = applicant->describe() + fate + " before all ranks had joined";
    fail(cannot_start(Failure::Kind::peer, reason, {applicant->rank}));
    refuse(leader_, failure_);
  }
  for (const auto& [rank, applicant] : admitted_) {
    if (applicant.peer != peer || applicant.process.relayed) continue;
    report_absentees();
    const std::string reason =
        concat(applicant.process.describe(), fate, " before ", describe_ranks(absent_), " joined");
    // It may have ended only because it gave up on those who are absent.
    std::vector<Rank> blamed = absent_;
    blamed.insert(blamed.begin(), rank);
    return fail(cannot_start(Failure::Kind::peer, reason, std::move(blamed)));
  }
}

void Admission::on_roster_part(Reader& body) {
  while (!body.rest().empty()) {
    roster_parts_.push_back(Process::read(body));
    Reader::require(roster_parts_.back().rank + 1 == std::ssize(roster_parts_) &&
                    std::ssize(roster_parts_) <= self_.world_size);
  }
  // A duplicate may get the roster from its gateway, and then the refusal.
  if (std::ssize(roster_parts_) == self_.world_size &&
      roster_parts_[self_.rank].address == self_.address) {
    adopt(std::move(roster_parts_));
  }
}

void Admission::adopt(std::vector<Process> roster) {
  messenger_.set_roster(std::move(roster));
  state_ = State::connecting;
  for (const Rank rank : lower_neighbours()) messenger_.transport().connect(messenger_.peer(rank));
}

std::vector<Rank> Admission::lower_neighbours() const {
  std::vector<Rank> ranks = messenger_.sites().ranks(messenger_.sites().of(self_.rank));
  std::erase_if(ranks, [&](Rank rank) { return rank >= self_.rank; });
  return ranks;
}

// A rank joins the group once it has reached all below it on its site, so in a formed world every
// site is fully connected.
bool Admission::poll() {
  if (state_ != State::connecting) return false;
  absent_.clear();
  for (const Rank rank : lower_neighbours()) {
    if (const Departure* const departure = messenger_.departure(rank)) {
      fail(cannot_start(Failure::Kind::peer, messenger_.describe(rank, *departure), {rank}));
      return true;
    }
    if (!messenger_.transport().connected(messenger_.peer(rank))) absent_.push_back(rank);
  }
  if (!absent_.empty()) return false;
  std::vector<Rank> all(self_.world_size);
  std::iota(all.begin(), all.end(), 0);
  state_ = State::resolving;
  const Seconds left = wait_.deadline() - messenger_.loop().now();
  wait_.end();
  ticket_ = resolver_.form({kNoGroup, "world", std::move(all)}, left, [this](Formed outcome) {
    if (const auto* const failure = std::get_if<Failure>(&outcome)) return fail(*failure);
    state_ = State::done;
    messenger_.on_world_formed();
    on_formed_(std::move(outcome));
  });
  return true;
}

void Admission::tick(Time now) {
  if (state_ == State::refusing && (now >= refusing_until_ || applications_ >= self_.world_size)) {
    cancel(failure_);
  }
  if (state_ > State::connecting) return;
  if (absent_changed_) report_absentees();
  if (unreachable_ && now < wait_.deadline()) apply();
}

WaitReport Admission::describe(const PendingOperation& /*operation*/) const {
  return {.subject = "starting the job",
          .missing = absent_,
          .detail = unreachable_ ? concat(" to join (", *unreachable_, ")") : " to join",
          .warns = is_leader_ || absent_ == std::vector{0}};
}

void Admission::on_timeout(PendingOperation& operation) {
  fail(operation.timeout_failure("cannot start the job"));
}

void Admission::fail(const Failure& failure) {
  if (state_ >= State::refusing) return;
  const bool others_may_come =
      is_leader_ && state_ == State::applying && failure.kind != Failure::Kind::timeout;
  state_ = State::refusing;
  wait_.end();
  failure_ = failure;
  Writer body;
  failure.write(body);
  tell_applicants(MessageKind::refuse, body.bytes());
  gateway_.refuse(failure, false);
  refusing_until_ = messenger_.loop().now() + kRefusingTime;
  if (!others_may_come) cancel(failure_);
}

void Admission::cancel(const Failure& failure) {
  if (std::exchange(state_, State::done) == State::done) return;
  wait_.end();
  resolver_.cancel(ticket_, failure);
  on_formed_(failure);
}

void Admission::admit(Applicant applicant) {
  ++applications_;
  if (state_ == State::refusing) return refuse(applicant.peer, failure_);
  if (const std::optional<std::string> reason = objection(applicant.process)) {
    const std::string text = concat(applicant.process.describe(), " is refused: ", *reason);
    if (state_ != State::applying) return refuse(applicant.peer, {Failure::Kind::mismatch, text});
    // Its place would stay empty, so nobody can start.
    fail(cannot_start(Failure::Kind::mismatch, text, {}));
    return refuse(applicant.peer, failure_);
  }
  const Rank rank = applicant.process.rank;
  admitted_.emplace(rank, std::move(applicant));
  absent_changed_ = true;
  if (state_ == State::applying && std::ssize(admitted_) == self_.world_size) send_roster();
}

std::optional<std::string> Admission::objection(const Process& applicant) const {
  if (applicant.protocol_version != self_.protocol_version) {
    return concat("it speaks protocol version ", applicant.protocol_version,
                  ", and rank 0 version ", self_.protocol_version,
                  "; install one version of Plait everywhere");
  }
  if (applicant.world_size != self_.world_size) {
    return concat("its world size is ", applicant.world_size, ", and rank 0's is ",
                  self_.world_size);
  }
  Reader::require(applicant.rank >= 0 && applicant.rank < self_.world_size);
  const auto holder = admitted_.find(applicant.rank);
  if (holder == admitted_.end()) return std::nullopt;
  const std::string holder_text = holder->second.process.describe();
  if (!messenger_.roster().empty() && messenger_.departure(applicant.rank) != nullptr) {
    return concat("it is a restarted process, a new incarnation of ", holder_text,
                  "; restart the whole job, or shrink it");
  }
  return concat("it is a duplicate of ", holder_text);
}

void Admission::tell_applicants(MessageKind kind, Bytes body) {
  for (const auto& [rank, applicant] : admitted_) {
    if (applicant.peer == leader_ || applicant.process.relayed) continue;
    messenger_.send_to_peer(applicant.peer, kind, body);
  }
}

void Admission::refuse(PeerId peer, const Failure& failure) {
  Writer body;
  failure.write(body);
  messenger_.send_to_peer(peer, MessageKind::refuse, body.bytes());
}

void Admission::send_roster() {
  std::vector<Process> roster;
  std::vector<Writer> parts(1);
  for (const auto& [rank, applicant] : admitted_) {
    if (parts.back().bytes().size() > kMaxMessageBytes / 2) parts.emplace_back();
    roster.emplace_back(applicant.process).write(parts.back());
  }
  for (const Writer& part : parts) tell_applicants(MessageKind::roster, part.bytes());
  absent_changed_ = false;
  adopt(std::move(roster));
}

void Admission::report_absentees() {
  absent_changed_ = false;
  absent_.clear();
  for (Rank rank = 0; rank < self_.world_size; ++rank) {
    if (!admitted_.contains(rank)) absent_.push_back(rank);
  }
  tell_applicants(MessageKind::absent, Writer().put(self_.rank).put_list(absent_).bytes());
}

}  // namespace plait
