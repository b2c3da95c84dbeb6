// Starts the job. Every process applies to the leader (rank 0), directly or through a gateway rank
// on its host. The leader checks the applications and sends out the roster, the list of all
// processes. Each rank then connects to the others of its host and joins the world group, the group
// of all ranks. Callers hold the event loop's lock.

#include "cluster/admission/admission.h"

#include <utility>

#include "base/text.h"

namespace plait {
namespace {

// How long a leader whose job cannot start stays to tell latecomers why.
constexpr Duration kRefusingTime = std::chrono::seconds(1);

Failure cannot_start(Failure::Kind kind, std::string_view reason, std::vector<Rank> ranks) {
  return {kind, str_format("cannot start the job: {}", reason), std::move(ranks)};
}

}  // namespace

Admission::Admission(Messenger& messenger, GroupResolver& resolver, Process self,
                     const std::string& leader_address, std::string world_name, Seconds timeout,
                     OnFormed on_formed)
    : messenger_(messenger),
      resolver_(resolver),
      self_(std::move(self)),
      world_name_(std::move(world_name)),
      leader_(messenger.transport().peer(leader_address)),
      is_leader_(self_.address == leader_address),
      on_formed_(std::move(on_formed)) {
  messenger_.set_admission_handler(this);
  messenger_.loop().activate(*this);
  wait_.start(messenger_.loop().now(), timeout);
  if (is_leader_) {
    admit({self_, leader_});
  } else {
    apply();
  }
}

Admission::~Admission() {
  messenger_.set_admission_handler(nullptr);
  messenger_.loop().remove(*this);
}

void Admission::apply() {
  connect_error_.reset();
  messenger_.transport().connect(leader_);
  messenger_.send_to_peer(leader_, MessageKind::apply, to_wire(self_).bytes());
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
    leader_rank_ = body.get<ProcessId>();
    absent_ = body.get_list<Rank>();
    gateway_.relay_absent(absent_);
  } else if (state_ == State::applying) {
    gateway_.send_to_applicants(MessageKind::roster, body.rest());
    on_roster_part(body);
  }
}

// A refusal comes from the leader, or else goes to the leader from a gateway that has lost an
// applicant.
void Admission::on_refusal(PeerId sender, const Failure& failure) {
  Reader::require(is_leader_ || sender == leader_);
  // Once the job has its roster, a mismatch is about a latecomer that this rank has relayed.
  if (failure.kind == Failure::Kind::mismatch && !roster_.empty()) {
    return gateway_.refuse(failure, /*latecomers_only=*/true);
  }
  fail(failure);
}

void Admission::on_applicant_lost(PeerId peer, DisconnectCause cause, const std::string& detail) {
  if (state_ != State::applying) return;
  const std::string fate = cause == DisconnectCause::unreachable
                               ? str_format(" became unreachable ({})", detail)
                               : " ended";
  if (peer == leader_ && cause == DisconnectCause::never_connected) {
    connect_error_ = detail;
  } else if (peer == leader_) {
    const std::string reason =
        str_format("rank {}{} before all ranks had joined", leader_rank_, fate);
    fail(cannot_start(Failure::Kind::peer, reason, {leader_rank_}));
  } else if (const Process* const applicant = gateway_.applicant(peer)) {
    const std::string reason = applicant->describe() + fate + " before all ranks had joined";
    fail(cannot_start(Failure::Kind::peer, reason, {applicant->rank}));
    refuse(leader_, failure_);
  }
  for (const auto& [rank, applicant] : admitted_) {
    if (applicant.peer != peer || applicant.process.relayed) continue;
    send_absent();
    const std::string reason = str_format("{}{} before {} joined", applicant.process.describe(),
                                          fate, describe_ranks(absent_));
    // The applicant may have ended only because it gave up on those who are absent.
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
    // The leader has checked this, but perhaps through a gateway whose connection is in the clear.
    Reader::require(roster_parts_.back().uses_tls == self_.uses_tls);
  }
  // A duplicate (a second process with the same rank) may get the roster from its gateway. It
  // ignores that roster, and is refused later.
  if (std::ssize(roster_parts_) == self_.world_size &&
      roster_parts_[self_.rank].address == self_.address) {
    adopt(std::move(roster_parts_));
  }
}

void Admission::adopt(std::vector<Process> roster) {
  messenger_.set_roster(std::move(roster));
  state_ = State::connecting;
  for (const Rank rank : lower_local_ranks()) messenger_.transport().connect(roster_.peer(rank));
}

std::vector<Rank> Admission::lower_local_ranks() const {
  std::vector<Rank> ranks = roster_.topology().local_members();
  std::erase_if(ranks, [&](ProcessId rank) { return rank >= self_.rank; });
  return ranks;
}

// A rank joins the world group once it is connected to all lower ranks of its host. So when the
// group has formed, every host is fully connected.
bool Admission::poll() {
  if (state_ != State::connecting) return false;
  absent_.clear();
  for (const ProcessId rank : lower_local_ranks()) {
    if (const Departure* const departure = roster_.departure(rank)) {
      fail(cannot_start(Failure::Kind::peer, roster_.describe(rank, *departure), {rank}));
      return true;
    }
    if (!messenger_.transport().connected(roster_.peer(rank))) absent_.push_back(rank);
  }
  if (!absent_.empty()) return false;
  state_ = State::resolving;
  const Seconds left = wait_.deadline() - messenger_.loop().now();
  wait_.end();
  world_request_ =
      resolver_.form({kNoGroup, "world", roster_.ranks()}, left, [this](Formed outcome) {
        if (const auto* const failure = std::get_if<Failure>(&outcome)) return fail(*failure);
        state_ = State::done;
        if (!world_name_.empty()) std::get<Membership>(outcome).name = world_name_;
        messenger_.failure_detector().on_world_formed();
        on_formed_(std::move(outcome));
      });
  return true;
}

void Admission::tick(Time now) {
  if (state_ == State::refusing && (now >= refusing_until_ || applications_ >= self_.world_size)) {
    cancel(failure_);
  }
  if (state_ > State::connecting) return;
  if (absent_changed_) send_absent();
  if (connect_error_ && now < wait_.deadline()) apply();
}

// The leader prints the warning for all, unless it is the one that is absent.
WaitReport Admission::describe(const PendingOperation& /*operation*/) const {
  return {.subject = "starting the job",
          .missing = absent_,
          .detail = connect_error_ ? str_format(" to join ({})", *connect_error_) : " to join",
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
  send_to_applicants(MessageKind::refuse, to_wire(failure).bytes());
  gateway_.refuse(failure, /*latecomers_only=*/false);
  refusing_until_ = messenger_.loop().now() + kRefusingTime;
  if (!others_may_come) cancel(failure_);
}

void Admission::cancel(const Failure& failure) {
  if (std::exchange(state_, State::done) == State::done) return;
  wait_.end();
  resolver_.cancel(world_request_, failure);
  on_formed_(failure);
}

void Admission::admit(Applicant applicant) {
  ++applications_;
  if (state_ == State::refusing) return refuse(applicant.peer, failure_);
  if (const std::optional<std::string> reason = refusal_reason(applicant.process)) {
    const std::string text = str_format("{} is refused: {}", applicant.process.describe(), *reason);
    if (state_ != State::applying) return refuse(applicant.peer, {Failure::Kind::mismatch, text});
    // The applicant's rank would stay absent, so nobody can start.
    fail(cannot_start(Failure::Kind::mismatch, text, {}));
    return refuse(applicant.peer, failure_);
  }
  const ProcessId rank = applicant.process.rank;
  admitted_.emplace(rank, std::move(applicant));
  absent_changed_ = true;
  if (state_ == State::applying && std::ssize(admitted_) == self_.world_size) send_roster();
}

std::optional<std::string> Admission::refusal_reason(const Process& applicant) const {
  if (applicant.protocol_version != self_.protocol_version) {
    return str_format(
        "it speaks protocol version {}, and rank 0 version {}; install one version of Plait "
        "everywhere",
        applicant.protocol_version, self_.protocol_version);
  }
  if (applicant.uses_tls != self_.uses_tls) {
    return str_format("{}; set it on all ranks or on none",
                      applicant.uses_tls ? "it has PLAIT_TLS=1, and rank 0 has not"
                                         : "rank 0 has PLAIT_TLS=1, and it has not");
  }
  if (applicant.world_size != self_.world_size) {
    return str_format("its world size is {}, and rank 0's is {}", applicant.world_size,
                      self_.world_size);
  }
  Reader::require(applicant.rank >= 0 && applicant.rank < self_.world_size);
  const auto holder = admitted_.find(applicant.rank);
  if (holder == admitted_.end()) return std::nullopt;
  const std::string holder_text = holder->second.process.describe();
  if (!roster_.empty() && roster_.has_departed(applicant.rank)) {
    return str_format(
        "it is a restarted process, a new incarnation of {}; restart the whole job, or shrink it",
        holder_text);
  }
  return str_format("it is a duplicate of {}", holder_text);
}

// Sends only to those that have applied directly. Gateways pass the message on to the others.
void Admission::send_to_applicants(MessageKind kind, Bytes body) {
  for (const auto& [rank, applicant] : admitted_) {
    if (applicant.peer == leader_ || applicant.process.relayed) continue;
    messenger_.send_to_peer(applicant.peer, kind, body);
  }
}

void Admission::refuse(PeerId peer, const Failure& failure) {
  messenger_.send_to_peer(peer, MessageKind::refuse, to_wire(failure).bytes());
}

void Admission::send_roster() {
  std::vector<Process> roster;
  std::vector<Writer> parts(1);
  for (const auto& [rank, applicant] : admitted_) {
    if (parts.back().bytes().size() > kMaxMessageBytes / 2) parts.emplace_back();
    roster.emplace_back(applicant.process).write(parts.back());
  }
  for (const Writer& part : parts) send_to_applicants(MessageKind::roster, part.bytes());
  absent_changed_ = false;
  adopt(std::move(roster));
}

void Admission::send_absent() {
  absent_changed_ = false;
  absent_.clear();
  for (ProcessId rank = 0; rank < self_.world_size; ++rank) {
    if (!admitted_.contains(rank)) absent_.push_back(rank);
  }
  send_to_applicants(MessageKind::absent, Writer().put(self_.rank).put_list(absent_).bytes());
}

}  // namespace plait
