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
  messenger.require_ranks(report.failed);
  return report;
}

}  // namespace

void SyncReport::merge(const SyncReport& other) {
  if (other.failed.empty()) return;
  if (failed.empty() || other.failed.front() < failed.front()) {
    instruction = other.instruction;
    text = other.text;
  }
  for (const Rank rank : other.failed) {
    const auto place = std::ranges::lower_bound(failed, rank);
    if (place == failed.end() || *place != rank) failed.insert(place, rank);
  }
}

ClusterSync::ClusterSync(Messenger& messenger) : messenger_(messenger) {
  messenger_.attach(kSyncGroup, *this);
}

ClusterSync::~ClusterSync() { messenger_.loop().remove(*this); }

void ClusterSync::begin(SyncReport own) {
  outcome_ = {std::nullopt, std::move(own)};
  ended_.store(false, std::memory_order_relaxed);
  state_ = State::arriving;
  messenger_.loop().activate(*this);
}

// The arrival leaves from here, after the transport's turn, so that a verdict which was revoked
// long ago is not taken for good.
bool ClusterSync::poll() {
  if (state_ != State::arriving) return false;
  state_ = State::waiting;
  if (!broken_) {
    send(kLeader, {number_, Step::arrive, slots_[number_ % 2].revocations},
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
  send(kLeader, {number_, withdraw ? Step::withdraw : Step::ask});
}

void ClusterSync::ask_again() {
  const Time now = messenger_.loop().now();
  if (state_ != State::waiting || now < asked_at_ + kAnswerTime) return;
  std::vector<Rank> known = answered() ? late_ : std::vector{kLeader};
  if (answered()) ask(false);
  if (!answered()) late_ = std::move(known);
}

void ClusterSync::abandon() {
  was_abandoned_ = true;
  if (ended()) {
    // Nobody has seen the outcome, so the next call gets it.
    if (!outcome_.failure) slots_[--number_ % 2].verdict = std::move(outcome_.report);
    return;
  }
  if (std::exchange(state_, State::idle) == State::waiting) {
    send(kLeader, {number_, Step::withdraw});
  }
}

void ClusterSync::cancel(const Failure& failure) {
  broken_ = failure;
  end_if_decided();
}

void ClusterSync::end_if_decided() {
  if (state_ != State::waiting && state_ != State::withdrawing) return;
  Slot& slot = slots_[number_ % 2];
  if (slot.verdict) {
    outcome_.report.merge(*slot.verdict);
    slot = {};
    ++number_;
  } else if (broken_) {
    outcome_.failure = broken_;
  } else {
    return;
  }
  state_ = State::idle;
  ended_.store(true, std::memory_order_release);
}

void ClusterSync::send(Rank to, Head head, Bytes body) {
  if (to == messenger_.rank()) {
    Reader reader(body);
    return receive(to, head, reader);
  }
  const bool needs_answer = head.step == Step::ask || head.step == Step::withdraw;
  messenger_.send(to, kSyncGroup, MessageKind::sync, needs_answer ? Urgency::urgent : Urgency::lazy,
                  bytes_of(head), body);
}

void ClusterSync::on_message(Rank sender, MessageKind kind, Reader& body) {
  const auto head = body.get<Head>();
  Reader::require(kind == MessageKind::sync && head.step <= Step::broken &&
                  (head.step <= Step::withdraw ? messenger_.rank() : sender) == kLeader);
  receive(sender, head, body);
}

void ClusterSync::receive(Rank sender, Head head, Reader& body) {
  if (head.step == Step::arrive) return on_arrival(sender, head, read_report(messenger_, body));
  if (head.step <= Step::withdraw) return on_question(sender, head);
  Slot& slot = slots_[head.number % 2];
  if (head.step == Step::broken) {
    if (!broken_) broken_ = Failure::read(body);
  } else if (head.number < number_) {
    return;
  } else if (head.step == Step::verdict) {
    slot.verdict = read_report(messenger_, body);
  } else if (head.step == Step::revoke) {
    slot = {std::nullopt, slot.revocations + 1};
  } else if (state_ == (head.step == Step::late ? State::waiting : State::withdrawing)) {
    std::vector<Rank> late = body.get_list<Rank>();
    messenger_.require_ranks(late);
    late_ = std::move(late);
    if (state_ == State::withdrawing) state_ = State::idle;
    answered_.store(true, std::memory_order_release);
  }
  end_if_decided();
}

Failure ClusterSync::blame(std::vector<Rank> gone) const {
  // Ranks often leave because another has died, so the dead alone are blamed if there are any.
  const auto left = [&](Rank rank) { return messenger_.departure(rank)->intended(); };
  if (!std::ranges::all_of(gone, left)) std::erase_if(gone, left);
  std::string text =
      "cluster_sync: " + messenger_.describe(gone[0], *messenger_.departure(gone[0]));
  if (gone.size() > 1) text += "; also gone: " + describe_ranks(std::span(gone).subspan(1));
  return {Failure::Kind::peer, std::move(text), std::move(gone)};
}

void ClusterSync::on_departures(std::span<const Rank> ranks) {
  for (const Rank rank : ranks) gone_.insert(std::ranges::lower_bound(gone_, rank), rank);
  if (messenger_.rank() == kLeader) return review();
  if (std::ranges::count(ranks, kLeader) != 0 && !broken_) cancel(blame(gone_));
}

void ClusterSync::on_arrival(Rank rank, Head head, SyncReport report) {
  Reader::require(head.number <= round_ || broken_);
  if (head.number != round_ || broken_) return;
  present_.resize(messenger_.roster().size());
  if (std::exchange(present_[rank], 1) == 0) ++present_count_;
  if (!report.failed.empty()) reports_[rank] = std::move(report);
  const auto revoked = revocations_.find(rank);
  if (revoked != revocations_.end() && revoked->second != head.revocations) return pass(true);
  review();
}

void ClusterSync::on_question(Rank rank, Head head) {
  if (head.number != round_ || broken_) return;  // Its verdict, or the failure, is on the way.
  present_.resize(messenger_.roster().size());
  std::vector<Rank> late;
  for (Rank other = 0; other < std::ssize(present_); ++other) {
    if (present_[other] == 0) late.push_back(other);
  }
  if (head.step == Step::withdraw && std::exchange(present_[rank], 0) != 0) {
    --present_count_;
    reports_.erase(rank);
    if (const std::optional<Rank> invited = std::exchange(invited_, std::nullopt)) {
      ++revocations_[*invited];
      send(*invited, {round_, Step::revoke});
    }
  }
  send(rank, {round_, head.step == Step::ask ? Step::late : Step::withdrawn},
       Writer().put_list(late).bytes());
}

void ClusterSync::review() {
  if (present_count_ == 0 || broken_) return;
  if (present_count_ == present_.size()) return pass(false);
  std::vector<Rank> missed = gone_;
  std::erase_if(missed, [&](Rank rank) { return present_[rank] != 0; });
  if (!missed.empty()) {
    Writer failure;
    blame(std::move(missed)).write(failure);
    for (Rank rank = 0; rank < std::ssize(present_); ++rank) {
      send(rank, {round_, Step::broken}, failure.bytes());
    }
  } else if (present_count_ + 1 == present_.size() && present_[kLeader] != 0 && !invited_) {
    invited_ = static_cast<Rank>(std::ranges::find(present_, 0) - present_.begin());
    send(*invited_, {round_, Step::verdict}, write_report(merged_reports()).bytes());
  }
}

void ClusterSync::pass(bool tell_invited) {
  const Writer verdict = write_report(merged_reports());
  for (Rank rank = 0; rank < std::ssize(present_); ++rank) {
    if (tell_invited || rank != invited_) send(rank, {round_, Step::verdict}, verdict.bytes());
  }
  ++round_;
  std::ranges::fill(present_, 0);
  present_count_ = 0;
  reports_.clear();
  invited_.reset();
  revocations_.clear();
}

SyncReport ClusterSync::merged_reports() const {
  SyncReport merged;
  for (const auto& [rank, report] : reports_) merged.merge(report);
  return merged;
}

}  // namespace plait
