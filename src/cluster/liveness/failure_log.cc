// Finds the root cause behind an error from the reports of all ranks. A report holds the failure
// that its author has seen (its cause) and the ranks that it accuses of being late or gone. Callers
// hold the event loop's lock.

#include "cluster/liveness/failure_log.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "cluster/groups/channel.h"

namespace plait {
namespace {

// Reports go from every rank to every rank, so they are cut short. A failure's text starts with its
// root cause, which therefore survives the cut.
constexpr size_t kMaxCauseBytes = 1024;
constexpr size_t kMaxCauseRanks = 1024;

}  // namespace

Failure consequence_of(const Failure& cause, std::string_view consequence) {
  return {Failure::Kind::peer, str_format("{}; after that, {}", cause.text, consequence),
          cause.ranks};
}

FailureLog::~FailureLog() { messenger_.loop().remove(*this); }

FailureLog::Report& FailureLog::own_report() { return reports_[messenger_.rank()]; }

bool FailureLog::accuses(ProcessId author, ProcessId rank) const {
  return reports_.contains(author) && reports_.at(author).accused.contains(rank);
}

void FailureLog::set_cause(Report& report, Failure cause) {
  cause.text.resize(shorten(cause.text, kMaxCauseBytes).size());
  cause.ranks.resize(std::min(cause.ranks.size(), kMaxCauseRanks));
  if (!report.cause || report.cause->text != cause.text) report.cause_since = Mark{++causes_seen_};
  report.cause = std::move(cause);
}

void FailureLog::note(const Failure& failure) {
  const ProcessId self = messenger_.rank();
  const bool late = failure.kind == Failure::Kind::timeout;
  if ((!late && failure.kind != Failure::Kind::peer) || has_rank(failure.ranks, self)) return;
  Report& own = own_report();
  const bool withdrew = withdraw_stale_accusations();
  bool changed = false;
  for (const ProcessId rank : failure.ranks) {
    // After a pause of its own, this rank times out on those that have given up on it. They are not
    // to blame.
    if (late && accuses(rank, self)) continue;
    if (late || roster_.is_leaving_or_gone(rank)) changed |= own.accused.insert(rank).second;
    changed |= !own.cause;
  }
  if (changed) set_cause(own, failure);
  if (changed && late) watch_groups_of_accused();
  if (changed || withdrew) publish();
}

void FailureLog::watch_groups_of_accused() {
  watched_.clear();
  for (const Channel* channel : Channel::healthy(messenger_)) {
    if (std::ranges::any_of(own_report().accused, [&](ProcessId rank) {
          return !roster_.is_leaving_or_gone(rank) && channel->has_member(rank);
        })) {
      watched_[channel->id()] = channel->delegate().issued_calls().collectives;
    }
  }
  messenger_.loop().activate(*this);
}

// If a collective issued after the accusation has succeeded in a watched group, withdraws this
// rank's accusations against that group's members. Returns whether this rank's report has changed.
bool FailureLog::withdraw_stale_accusations() {
  if (watched_.empty()) return false;
  Report& own = own_report();
  const size_t before = own.accused.size();
  std::erase_if(watched_, [&](const auto& watched) {
    const Channel* const channel = Channel::find(messenger_, watched.first);
    if (channel == nullptr) return true;
    if (channel->delegate().latest_success() <= watched.second) return channel->has_failed();
    std::erase_if(own.accused, [&](ProcessId rank) { return channel->has_member(rank); });
    return true;
  });
  if (own.accused.size() == before) return false;
  const auto is_accused = [&](ProcessId rank) { return own.accused.contains(rank); };
  if (own.cause && std::ranges::none_of(own.cause->ranks, is_accused)) own.cause.reset();
  return true;
}

// `rank` has recovered: drops its cause, and every accusation against it.
void FailureLog::clear(ProcessId rank) {
  if (reports_.contains(rank)) reports_.at(rank).cause.reset();
  if (accused_.erase(rank) == 0) return;
  for (auto& [author, report] : reports_) report.accused.erase(rank);
}

void FailureLog::note_shrink(std::span<const Rank> survivors, std::span<const Rank> left_behind) {
  // The survivors' own reports will clear them too, but the new group must not have to wait for
  // those reports.
  for (const ProcessId rank : survivors) clear(rank);
  own_report().accused.insert(left_behind.begin(), left_behind.end());
  publish();
}

void FailureLog::publish() {
  Report& own = own_report();
  ++own.number;
  accused_.insert(own.accused.begin(), own.accused.end());
  publish_due_ = false;
  std::vector<Rank> ranks = roster_.ranks();
  std::erase_if(ranks, [&](ProcessId rank) { return roster_.has_departed(rank); });
  send_report(ranks);
}

// Publishes at most once a tick, since many accused ranks may answer at once, and each publication
// goes to the whole job.
void FailureLog::tick(Time now) {
  publish_due_ |= withdraw_stale_accusations();
  if (!publish_due_ || now < next_publication_) return;
  next_publication_ = now + kTick;
  publish();
}

void FailureLog::send_report(std::span<const Rank> ranks) {
  const Report& own = own_report();
  Writer body;
  body.put(own.number).put_list(std::vector(own.accused.begin(), own.accused.end()));
  if (own.cause) own.cause->write(body);
  messenger_.multicast(ranks, kNoGroup, MessageKind::report, body.bytes());
}

void FailureLog::on_report(ProcessId author, Reader& body) {
  const auto number = body.get<uint64_t>();
  const auto accused = body.get_list<Rank>();
  std::optional<Failure> cause;
  if (!body.rest().empty()) cause = Failure::read(body);
  roster_.require_ranks(accused);
  if (cause) roster_.require_ranks(cause->ranks);
  Reader::require(std::ranges::is_sorted(accused));

  const ProcessId self = messenger_.rank();
  Report& report = reports_[author];
  if (number < report.number) return;
  const bool knew_accusation = accuses(author, self);
  report.number = number;
  report.accused = std::set(accused.begin(), accused.end());
  accused_.insert(accused.begin(), accused.end());
  if (!cause) return clear(author);
  set_cause(report, *cause);

  Report& own = own_report();
  if (accuses(self, author) && !has_rank(cause->ranks, self)) {
    // The author was late only because of `cause`, so blame that instead.
    own.accused.erase(author);
    if (own.cause && has_rank(own.cause->ranks, author)) set_cause(own, *cause);
    publish_due_ = true;
    messenger_.loop().activate(*this);
    tick(messenger_.loop().now());
  } else if (own.cause && !knew_accusation && accuses(author, self)) {
    send_report(std::vector<Rank>{author});  // It tells the accuser why this rank is late.
  }
}

const Failure* FailureLog::cause(ProcessId rank, Mark since) const {
  if (!reports_.contains(rank) || roster_.is_unreachable(rank)) return nullptr;
  const Report& report = reports_.at(rank);
  return report.cause && report.cause_since > since ? &*report.cause : nullptr;
}

Failure FailureLog::explain(Failure failure, Mark since) const {
  if (failure.kind != Failure::Kind::peer) return failure;
  const Failure* first = nullptr;
  std::vector<Rank> blamed;
  const auto blame = [&](ProcessId rank) {
    if (!has_rank(blamed, rank)) blamed.push_back(rank);
  };
  const auto is_late_or_gone = [&](ProcessId rank) {
    return roster_.is_leaving_or_gone(rank) || accused_.contains(rank);
  };
  for (const ProcessId rank : failure.ranks) {
    const Failure* const seen = cause(rank, since);
    if (seen == nullptr) continue;
    // A rank's death is not explained by an abort that it has heard of from a healthy rank.
    if (roster_.is_lost(rank) && std::ranges::none_of(seen->ranks, is_late_or_gone)) continue;
    if (first == nullptr) first = seen;
    std::ranges::for_each(seen->ranks, blame);
  }
  if (first == nullptr) return failure;
  for (const ProcessId rank : failure.ranks) {
    if (cause(rank, since) == nullptr || roster_.is_lost(rank)) blame(rank);
  }
  if (!failure.text.starts_with(first->text)) failure = consequence_of(*first, failure.text);
  failure.ranks = std::move(blamed);
  return failure;
}

std::vector<Rank> FailureLog::failed_among(std::span<const Rank> ranks) const {
  std::vector<bool> accused(roster_.size());
  for (const auto& [author, report] : reports_) {
    if (roster_.is_unreachable(author)) continue;
    // An author that has left or died cannot withdraw an accusation, and one that accuses this rank
    // may not have this rank's answer yet. In those two cases, apply the rule of on_report() on the
    // author's behalf.
    for (const ProcessId rank : report.accused) {
      const bool may_be_stale = roster_.has_departed(author) || rank == messenger_.rank();
      const Failure* const excuse = may_be_stale ? cause(rank, Mark{}) : nullptr;
      if (excuse == nullptr || has_rank(excuse->ranks, author)) accused[rank] = true;
    }
  }
  std::vector<Rank> failed;
  for (Rank index = 0; index < std::ssize(ranks); ++index) {
    if (accused[ranks[index]] || roster_.is_lost(ranks[index])) failed.push_back(index);
  }
  return failed;
}

}  // namespace plait
