#include "cluster/failure_log.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/text.h"
#include "cluster/channel.h"
#include "cluster/messenger.h"

namespace plait {
namespace {

// Reports go from every rank to every rank, and a root cause stands at the start of its text.
constexpr size_t kMaxCauseBytes = 1024;
constexpr size_t kMaxCauseRanks = 1024;

bool holds(std::span<const Rank> ranks, Rank rank) {
  return std::ranges::find(ranks, rank) != ranks.end();
}

// Returns whether it was new.
bool insert_sorted(std::vector<Rank>& ranks, Rank rank) {
  const auto place = std::ranges::lower_bound(ranks, rank);
  if (place != ranks.end() && *place == rank) return false;
  ranks.insert(place, rank);
  return true;
}

}  // namespace

Failure consequence_of(const Failure& cause, std::string_view consequence) {
  return {Failure::Kind::peer, concat(cause.text, "; after that, ", consequence), cause.ranks};
}

FailureLog::~FailureLog() { messenger_.loop().remove(*this); }

bool FailureLog::accuses(Rank author, Rank rank) const {
  const auto report = reports_.find(author);
  return report != reports_.end() && std::ranges::binary_search(report->second.accused, rank);
}

void FailureLog::set_cause(Report& report, Failure cause) {
  cause.text.resize(shorten(cause.text, kMaxCauseBytes).size());
  cause.ranks.resize(std::min(cause.ranks.size(), kMaxCauseRanks));
  if (!report.cause || report.cause->text != cause.text) {
    report.cause_since = Mark{++reports_taken_};
  }
  report.cause = std::move(cause);
}

void FailureLog::note(const Failure& failure) {
  const Rank self = messenger_.rank();
  const bool late = failure.kind == Failure::Kind::timeout;
  if ((!late && failure.kind != Failure::Kind::peer) || holds(failure.ranks, self)) return;
  Report& own = reports_[self];
  const bool withdrew = withdraw_stale_accusations();
  bool changed = false;
  for (const Rank rank : failure.ranks) {
    // A rank that comes back after a pause finds those absent who have given up on it.
    if (late && accuses(rank, self)) continue;
    if (late || messenger_.is_out(rank)) changed |= insert_sorted(own.accused, rank);
    changed |= !own.cause;
  }
  if (changed) set_cause(own, failure);
  if (changed && late) watch_groups_of_accused();
  if (changed || withdrew) publish();
}

void FailureLog::watch_groups_of_accused() {
  std::vector<Rank> living = reports_[messenger_.rank()].accused;
  std::erase_if(living, [&](Rank rank) { return messenger_.is_out(rank); });
  issued_before_.clear();
  for (const GroupId group : messenger_.groups()) {
    const Channel* const channel = Channel::find(messenger_, group);
    if (channel == nullptr || channel->failure()) continue;
    if (std::ranges::any_of(living,
                            [&](Rank rank) { return channel->member_of(rank).has_value(); })) {
      issued_before_[group] = channel->issued_calls().collectives;
    }
  }
  messenger_.loop().activate(*this);
}

// Returns whether the report has changed.
bool FailureLog::withdraw_stale_accusations() {
  if (issued_before_.empty()) return false;
  Report& own = reports_[messenger_.rank()];
  const size_t before = own.accused.size();
  std::erase_if(issued_before_, [&](const auto& watched) {
    const Channel* const channel = Channel::find(messenger_, watched.first);
    if (channel == nullptr) return true;
    if (channel->latest_success() <= watched.second) return channel->failure().has_value();
    std::erase_if(own.accused, [&](Rank rank) { return channel->member_of(rank).has_value(); });
    return true;
  });
  if (own.accused.size() == before) return false;
  const auto is_accused = [&](Rank rank) { return holds(own.accused, rank); };
  if (own.cause && std::ranges::none_of(own.cause->ranks, is_accused)) own.cause.reset();
  return true;
}

void FailureLog::clear(Rank rank) {
  if (const auto own = reports_.find(rank); own != reports_.end()) own->second.cause.reset();
  if (accused_.erase(rank) == 0) return;
  for (auto& [author, report] : reports_) {
    const auto [first, last] = std::ranges::equal_range(report.accused, rank);
    report.accused.erase(first, last);
  }
}

void FailureLog::note_shrink(std::span<const Rank> survivors, std::span<const Rank> left_behind) {
  // The survivors' own reports say the same, but the new group must not have to wait for them.
  for (const Rank rank : survivors) clear(rank);
  for (const Rank rank : left_behind) insert_sorted(reports_[messenger_.rank()].accused, rank);
  publish();
}

void FailureLog::publish() {
  Report& own = reports_[messenger_.rank()];
  ++own.number;
  accused_.insert(own.accused.begin(), own.accused.end());
  publish_later_ = false;
  std::vector<Rank> all(messenger_.roster().size());
  std::iota(all.begin(), all.end(), 0);
  std::erase_if(all, [&](Rank rank) { return messenger_.departure(rank) != nullptr; });
  tell(all);
}

// Many accused ranks may answer at once, and each publication goes to the whole job.
void FailureLog::publish_soon() {
  publish_later_ = true;
  messenger_.loop().activate(*this);
  tick(messenger_.loop().now());
}

void FailureLog::tick(Time now) {
  publish_later_ |= withdraw_stale_accusations();
  if (!publish_later_ || now < next_publication_) return;
  next_publication_ = now + kTick;
  publish();
}

void FailureLog::tell(std::span<const Rank> ranks) {
  const Report& own = reports_[messenger_.rank()];
  Writer body;
  body.put(own.number).put_list(own.accused);
  if (own.cause) own.cause->write(body);
  messenger_.tell(ranks, kNoGroup, MessageKind::report, body.bytes());
}

void FailureLog::on_report(Rank author, Reader& body) {
  const auto number = body.get<uint64_t>();
  auto accused = body.get_list<Rank>();
  std::optional<Failure> cause;
  if (!body.rest().empty()) cause = Failure::read(body);
  messenger_.require_ranks(accused);
  if (cause) messenger_.require_ranks(cause->ranks);
  Reader::require(std::ranges::is_sorted(accused));

  const Rank self = messenger_.rank();
  Report& report = reports_[author];
  if (number < report.number) return;
  const bool knew_accusation = accuses(author, self);
  report.number = number;
  report.accused = std::move(accused);
  accused_.insert(report.accused.begin(), report.accused.end());
  if (!cause) return clear(author);
  set_cause(report, *cause);

  Report& own = reports_[self];
  if (accuses(self, author) && !holds(cause->ranks, self)) {
    std::erase(own.accused, author);
    if (own.cause && holds(own.cause->ranks, author)) set_cause(own, *cause);
    publish_soon();
  } else if (own.cause && !knew_accusation && accuses(author, self)) {
    tell({&author, 1});
  }
}

const Failure* FailureLog::cause(Rank rank, Mark since) const {
  const auto found = reports_.find(rank);
  if (found == reports_.end() || messenger_.is_unreachable(rank)) return nullptr;
  const Report& report = found->second;
  return report.cause && report.cause_since > since ? &*report.cause : nullptr;
}

bool FailureLog::is_root_cause(const Failure& failure) const {
  return std::ranges::any_of(
      failure.ranks, [&](Rank rank) { return messenger_.is_out(rank) || accused_.contains(rank); });
}

Failure FailureLog::explain(Failure failure, Mark since) const {
  if (failure.kind != Failure::Kind::peer) return failure;
  const Failure* first = nullptr;
  std::vector<Rank> blamed;
  const auto add = [&](Rank rank) {
    if (!holds(blamed, rank)) blamed.push_back(rank);
  };
  for (const Rank rank : failure.ranks) {
    const Failure* const seen = cause(rank, since);
    // An abort that a rank has heard of does not explain its death.
    if (seen == nullptr || (messenger_.is_lost(rank) && !is_root_cause(*seen))) continue;
    if (first == nullptr) first = seen;
    std::ranges::for_each(seen->ranks, add);
  }
  if (first == nullptr) return failure;
  for (const Rank rank : failure.ranks) {
    if (cause(rank, since) == nullptr || messenger_.is_lost(rank)) add(rank);
  }
  if (!failure.text.starts_with(first->text)) failure = consequence_of(*first, failure.text);
  failure.ranks = std::move(blamed);
  return failure;
}

std::vector<Rank> FailureLog::failed_among(std::span<const Rank> ranks) const {
  std::vector<bool> accused(messenger_.roster().size());
  for (const auto& [author, report] : reports_) {
    if (messenger_.is_unreachable(author)) continue;
    // One that has gone cannot take an accusation back, and this rank's own answer is on its way.
    const bool gone = messenger_.departure(author) != nullptr;
    for (const Rank rank : report.accused) {
      const bool is_self = rank == messenger_.rank();
      const Failure* const excuse = gone || is_self ? cause(rank, Mark{}) : nullptr;
      if (excuse == nullptr || holds(excuse->ranks, author)) accused[rank] = true;
    }
  }
  std::vector<Rank> failed;
  for (Rank index = 0; index < std::ssize(ranks); ++index) {
    if (accused[ranks[index]] || messenger_.is_lost(ranks[index])) failed.push_back(index);
  }
  return failed;
}

}  // namespace plait
