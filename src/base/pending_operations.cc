#include "base/pending_operations.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/trace.h"

namespace plait {
namespace {

using OperationKind = PendingOperation::Kind;

// Peers are asked whom they wait for this long before a warning or a deadline needs the answer.
constexpr Duration kProbeLead = 6 * kTick;
// A report can take time in proportion to its owner's operations, so only this many of one owner's
// are asked for at a time.
constexpr size_t kReportsPerOwner = 8;

std::string full_subject(const WaitReport& report) {
  return report.group ? concat(report.subject, " of group ", quote(*report.group)) : report.subject;
}

}  // namespace

std::string WaitReport::title() const {
  return call.empty() ? full_subject(*this) : call + ", " + full_subject(*this);
}

void PendingOperation::attach(PendingOperations& registry, Owner& owner, Kind kind) {
  registry_ = &registry;
  owner_ = &owner;
  kind_ = kind;
}

void PendingOperation::start(Time now, Seconds timeout) {
  deadline_ = std::min(deadline_, deadline_after(now, timeout));
  if (started()) return;
  start_ = now;
  older_ = std::exchange(registry_->newest_, this);
  (older_ != nullptr ? older_->newer_ : registry_->oldest_) = this;
}

void PendingOperation::unregister() noexcept {
  if (const auto span = std::move(span_); span && registry_->trace_ != nullptr) {
    registry_->trace_->record("wait", span->first, start_, std::chrono::steady_clock::now(),
                              span->second, "long waits");
  }
  (older_ != nullptr ? older_->newer_ : registry_->oldest_) = newer_;
  (newer_ != nullptr ? newer_->older_ : registry_->newest_) = older_;
  older_ = newer_ = nullptr;
  start_ = deadline_ = kNever;
  warned_ = expired_ = false;
}

Failure PendingOperation::timeout_failure(std::string_view subject) const {
  WaitReport shown = report();
  if (!subject.empty()) shown.subject = subject;
  return registry_->explain(std::move(shown), waited(kNever));
}

PendingOperations::~PendingOperations() {
  trace_ = nullptr;
  while (oldest_ != nullptr) oldest_->end();
}

Failure PendingOperations::explain(WaitReport report, Seconds waited) const {
  const auto named = [&](std::span<const Rank> ranks) {
    return peers_ != nullptr ? peers_->describe(ranks) : describe_ranks(ranks);
  };
  std::vector<Rank> blamed = report.missing;
  std::string chain;
  if (report.local) {
    const std::optional<Entry> call = oldest_awaiting_peers(OperationKind::background);
    blamed = call ? call->report.missing : std::vector{rank_};
  }
  if (const auto cause = peers_ != nullptr ? peers_->root_cause(blamed, waited) : std::nullopt) {
    if (!cause->ranks.empty()) blamed = cause->ranks;
    chain = cause->chain;
  }
  const std::string role = report.role.empty() ? "" : report.role + ", ";
  std::string text = full_subject(report) + ": ";
  if (blamed != report.missing && blamed != std::vector{rank_}) {
    text += concat("held up by ", named(blamed), ", ");
  }
  text += concat(report.who.empty() ? concat("rank ", rank_) : report.who, " waited ",
                 describe(waited), report.call.empty() ? "" : " in ", report.call,
                 report.missing.empty() ? "" : " for " + role + named(report.missing),
                 report.detail, chain);
  return {Failure::Kind::timeout, std::move(text), std::move(blamed)};
}

std::vector<PendingOperations::Entry> PendingOperations::list(size_t limit) const {
  std::vector<Entry> entries;
  std::unordered_map<const PendingOperation::Owner*, size_t> listed;
  for (const bool blocking : {true, false}) {
    for (const auto* at = oldest_; at != nullptr && entries.size() < limit; at = at->newer_) {
      if ((at->kind_ == OperationKind::blocking) != blocking) continue;
      if (listed[at->owner_]++ < kReportsPerOwner) entries.push_back({at, at->report()});
    }
  }
  return entries;
}

std::optional<PendingOperations::Entry> PendingOperations::oldest_awaiting_peers(
    OperationKind kind, bool if_awaited_elsewhere) const {
  std::unordered_map<const PendingOperation::Owner*, size_t> asked;
  for (const auto* at = oldest_; at != nullptr; at = at->newer_) {
    if (at->kind_ != kind || (if_awaited_elsewhere && !at->awaited_elsewhere_)) continue;
    if (asked[at->owner_]++ >= kReportsPerOwner) continue;
    WaitReport report = at->report();
    if (!report.missing.empty()) return Entry{at, std::move(report)};
  }
  return std::nullopt;
}

std::optional<PendingOperations::Entry> PendingOperations::blocked_on() const {
  if (auto entry = oldest_awaiting_peers(OperationKind::blocking)) return entry;
  for (const auto* at = oldest_; at != nullptr; at = at->newer_) {
    if (at->kind_ == OperationKind::blocking && at->report().local) {
      return oldest_awaiting_peers(OperationKind::background);
    }
  }
  return oldest_awaiting_peers(OperationKind::background, true);
}

void PendingOperations::tick(Time now) {
  if (oldest_ == nullptr) return;
  if (peers_ != nullptr) probe_ahead(now);
  if (trace_ != nullptr) sample_for_trace();
  warn_of_long_waits(now);
  expire(now);
}

bool PendingOperations::is_warning_due(const PendingOperation& operation, Time now) const {
  const Time due = deadline_after(operation.start_, warnings_.after);
  return !operation.warned_ && operation.kind_ != OperationKind::idle && now >= due &&
         due < operation.deadline_;
}

void PendingOperations::probe_ahead(Time now) {
  const Time soon = now + kProbeLead;
  std::unordered_set<const PendingOperation::Owner*> owners;
  std::vector<Rank> ranks;
  for (const auto* at = oldest_; at != nullptr; at = at->newer_) {
    const bool expires = !at->expired_ && soon >= at->deadline_;
    if (!(expires || is_warning_due(*at, soon)) || !owners.insert(at->owner_).second) continue;
    WaitReport report = at->report();
    if (!expires && !report.warns) continue;
    if (report.local) {
      auto call = oldest_awaiting_peers(OperationKind::background);
      if (call) report = std::move(call->report);
    }
    ranks.insert(ranks.end(), report.missing.begin(), report.missing.end());
  }
  if (!ranks.empty()) peers_->probe(ranks);  // Last, since a send may end operations.
}

// Of one owner's operations that come due together, only the oldest is named.
void PendingOperations::warn_of_long_waits(Time now) {
  std::unordered_set<const PendingOperation::Owner*> owners;
  for (auto* at = oldest_; at != nullptr; at = at->newer_) {
    if (!is_warning_due(*at, now)) continue;
    at->warned_ = true;
    if (!owners.insert(at->owner_).second) continue;
    WaitReport report = at->report();
    if (report.warns) warnings_.print(explain(std::move(report), warnings_.after).text);
  }
}

void PendingOperations::sample_for_trace() {
  for (auto* at = oldest_; at != nullptr; at = at->newer_) {
    if (at->kind_ != OperationKind::blocking) continue;
    const WaitReport report = at->report();
    if (report.missing.empty() && at->span_) continue;
    at->span_ = std::make_unique<std::pair<std::string, std::string>>(
        report.missing.empty() ? "wait" : "wait for " + describe_ranks(report.missing),
        report.title());
  }
}

// An owner may end any operations, so the search starts afresh after each.
void PendingOperations::expire(Time now) {
  while (true) {
    PendingOperation* first = nullptr;
    for (auto* at = oldest_; at != nullptr; at = at->newer_) {
      if (at->expired_ || now < at->deadline_) continue;
      if (first == nullptr || at->deadline_ < first->deadline_) first = at;
    }
    if (first == nullptr) return;
    first->expired_ = true;
    first->owner_->on_timeout(*first);
  }
}

}  // namespace plait
