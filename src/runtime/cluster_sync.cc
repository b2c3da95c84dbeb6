// The barrier behind Context::cluster_sync(). Every rank sends rank 0 its arrival and any failure,
// and rank 0 sends all a release with the merged failures. The last rank to arrive is released
// ahead of its arrival, and that release is revoked if another rank withdraws. Callers hold the
// event loop's lock, which guards all state; the waiting thread polls two atomic flags.

#include "runtime/cluster_sync.h"

#include <algorithm>
#include <utility>

namespace plait {
namespace {

constexpr Rank kLeader = 0;

// A report without failures takes no bytes.
Writer write_report(const SyncReport& report) {
  Writer writer;
  if (!report.failed.empty()) {
    writer.put_list(report.failed).put_text(report.instruction).put_text(report.text);
  }
  return writer;
}

SyncReport read_report(const Messenger& messenger, Reader& body) {
  if (body.rest().empty()) return {};
  SyncReport report{body.get_list<Rank>(), body.get_text(), body.get_text()};
  messenger.roster().require_ranks(report.failed);
  return report;
}

}  // namespace

void SyncReport::merge(const SyncReport& other) {
  if (other.failed.empty()) return;
  if (failed.empty() || other.failed.front() < failed.front()) {
    instruction = other.instruction;
    text = other.text;
  }
  for (const ProcessId rank : other.failed) {
    const auto place = std::ranges::lower_bound(failed, rank);
    if (place == failed.end() || *place != rank) failed.insert(place, rank);
  }
}

ClusterSync::ClusterSync(Messenger& messenger) : messenger_(messenger) {
  messenger_.mailboxes().attach(kSyncGroup, *this);
}

ClusterSync::~ClusterSync() { messenger_.loop().remove(*this); }

void ClusterSync::begin(SyncReport own) {
  outcome_ = {std::nullopt, std::move(own)};
  ended_.store(false, std::memory_order_relaxed);
  state_ = State::arriving;
  messenger_.loop().activate(*this);
}

// The arrival is sent here rather than in begin(), because the loop reads the transport first. So a
// revocation that came while this rank was busy is seen before its early release is used.
bool ClusterSync::poll() {
  if (state_ != State::arriving) return false;
  state_ = State::waiting;
  if (!failure_) {
    send(kLeader, {number_, Kind::arrive, slots_[number_ % 2].revocations},
         write_report(outcome_.report).bytes());
  }
  end_if_decided();
  return true;
}

void ClusterSync::ask(bool withdraw) {
  if (state_ != State::waiting) return;
  if (withdraw) state_ = State::withdrawing;
  late_ = {kLeader};
  asked_at_ = messenger_.loop().now();
  answered_.store(false, std::memory_order_relaxed);
  send(kLeader, {number_, withdraw ? Kind::withdraw : Kind::ask});
}

void ClusterSync::ask_again() {
  const Time now = messenger_.loop().now();
  if (state_ != State::waiting || now < asked_at_ + kAnswerTime) return;
  std::vector<Rank> known = answered() ? late_ : std::vector{kLeader};
  if (answered()) ask(/*withdraw=*/false);
  if (!answered()) late_ = std::move(known);
}

void ClusterSync::abandon() {
  was_abandoned_ = true;
  if (ended()) {
    // The caller never saw the outcome, so put the release back for the next call.
    if (!outcome_.failure) slots_[--number_ % 2].release = std::move(outcome_.report);
    return;
  }
  if (std::exchange(state_, State::idle) == State::waiting) {
    send(kLeader, {number_, Kind::withdraw});
  }
}

void ClusterSync::cancel(const Failure& failure) {
  failure_ = failure;
  end_if_decided();
}

void ClusterSync::end_if_decided() {
  if (state_ != State::waiting && state_ != State::withdrawing) return;
  Slot& slot = slots_[number_ % 2];
  if (slot.release) {
    outcome_.report.merge(*slot.release);
    slot = {};
    ++number_;
  } else if (failure_) {
    outcome_.failure = failure_;
  } else {
    return;
  }
  state_ = State::idle;
  ended_.store(true, std::memory_order_release);
}

void ClusterSync::send(ProcessId to, Header header, Bytes body) {
  if (to == messenger_.rank()) {
    Reader reader(body);
    return receive(to, header, reader);
  }
  const Urgency urgency = header.is_question() ? Urgency::urgent : Urgency::lazy;
  messenger_.send(to, kSyncGroup, MessageKind::sync, urgency, bytes_of(header), body);
}

void ClusterSync::on_message(ProcessId sender, MessageKind kind, Reader& body) {
  const auto header = body.get<Header>();
  const bool for_leader = header.kind == Kind::arrive || header.is_question();
  Reader::require(kind == MessageKind::sync && static_cast<uint32_t>(header.kind) < kKindCount &&
                  (for_leader ? messenger_.rank() : sender) == kLeader);
  receive(sender, header, body);
}

void ClusterSync::receive(ProcessId sender, Header header, Reader& body) {
  if (header.kind == Kind::arrive) return on_arrival(sender, header, read_report(messenger_, body));
  if (header.is_question()) return on_question(sender, header);
  Slot& slot = slots_[header.number % 2];
  if (header.kind == Kind::failed) {
    if (!failure_) failure_ = Failure::read(body);
  } else if (header.number < number_) {
    return;
  } else if (header.kind == Kind::release) {
    slot.release = read_report(messenger_, body);
  } else if (header.kind == Kind::revoke) {
    slot = {std::nullopt, slot.revocations + 1};
  } else if (state_ == (header.kind == Kind::late ? State::waiting : State::withdrawing)) {
    std::vector<Rank> late = body.get_list<Rank>();
    messenger_.roster().require_ranks(late);
    late_ = std::move(late);
    if (state_ == State::withdrawing) state_ = State::idle;
    answered_.store(true, std::memory_order_release);
  }
  end_if_decided();
}

Failure ClusterSync::blame(std::vector<Rank> gone) const {
  // Ranks often leave because another has died, so the dead alone are blamed if there are any.
  const Roster& roster = messenger_.roster();
  const auto left = [&](ProcessId rank) { return !roster.is_lost(rank); };
  if (!std::ranges::all_of(gone, left)) std::erase_if(gone, left);
  std::string text = "cluster_sync: " + roster.describe(gone[0], *roster.departure(gone[0]));
  if (gone.size() > 1) text += "; also gone: " + describe_ranks(std::span(gone).subspan(1));
  return {Failure::Kind::peer, std::move(text), std::move(gone)};
}

void ClusterSync::on_departures(std::span<const Rank> ranks) {
  for (const ProcessId rank : ranks) gone_.insert(std::ranges::lower_bound(gone_, rank), rank);
  if (messenger_.rank() == kLeader) return check_arrivals();
  if (std::ranges::count(ranks, kLeader) != 0 && !failure_) cancel(blame(gone_));
}

void ClusterSync::on_arrival(ProcessId rank, Header header, SyncReport report) {
  Reader::require(header.number <= round_ || failure_);
  if (header.number != round_ || failure_) return;
  arrived_.resize(messenger_.roster().size());
  if (std::exchange(arrived_[rank], 1) == 0) ++arrived_count_;
  if (!report.failed.empty()) reports_[rank] = std::move(report);
  // A rank that has missed a revocation has used its early release, so the sync must pass for all.
  const auto revoked = revocations_.find(rank);
  if (revoked != revocations_.end() && revoked->second != header.revocations)
    return release_all(/*tell_released_early=*/true);
  check_arrivals();
}

void ClusterSync::on_question(ProcessId rank, Header header) {
  if (header.number != round_ || failure_) return;  // A release or the failure is on the way.
  arrived_.resize(messenger_.roster().size());
  std::vector<Rank> late;
  for (Rank other = 0; other < std::ssize(arrived_); ++other) {
    if (arrived_[other] == 0) late.push_back(other);
  }
  if (header.kind == Kind::withdraw && std::exchange(arrived_[rank], 0) != 0) {
    --arrived_count_;
    reports_.erase(rank);
    if (const std::optional<Rank> released_early = std::exchange(released_early_, std::nullopt)) {
      ++revocations_[*released_early];
      send(*released_early, {round_, Kind::revoke});
    }
  }
  send(rank, {round_, header.kind == Kind::ask ? Kind::late : Kind::withdrawn},
       Writer().put_list(late).bytes());
}

// Releases all ranks if all have arrived, fails all if a missing rank is gone, and releases the
// last missing rank early.
void ClusterSync::check_arrivals() {
  if (arrived_count_ == 0 || failure_) return;
  if (arrived_count_ == arrived_.size()) return release_all(/*tell_released_early=*/false);
  std::vector<Rank> missed = gone_;
  std::erase_if(missed, [&](ProcessId rank) { return arrived_[rank] != 0; });
  if (!missed.empty()) {
    Writer failure;
    blame(std::move(missed)).write(failure);
    for (ProcessId rank = 0; rank < std::ssize(arrived_); ++rank) {
      send(rank, {round_, Kind::failed}, failure.bytes());
    }
  } else if (arrived_count_ + 1 == arrived_.size() && arrived_[kLeader] != 0 && !released_early_) {
    released_early_ = static_cast<Rank>(std::ranges::find(arrived_, 0) - arrived_.begin());
    send(*released_early_, {round_, Kind::release}, write_report(merged_reports()).bytes());
  }
}

void ClusterSync::release_all(bool tell_released_early) {
  const Writer release = write_report(merged_reports());
  for (ProcessId rank = 0; rank < std::ssize(arrived_); ++rank) {
    if (tell_released_early || rank != released_early_)
      send(rank, {round_, Kind::release}, release.bytes());
  }
  ++round_;
  std::ranges::fill(arrived_, 0);
  arrived_count_ = 0;
  reports_.clear();
  released_early_.reset();
  revocations_.clear();
}

SyncReport ClusterSync::merged_reports() const {
  SyncReport merged;
  for (const auto& [rank, report] : reports_) merged.merge(report);
  return merged;
}

}  // namespace plait
