// The registry of what a rank waits for: a linked list of operations, oldest first. On each tick of
// the loop it warns about long waits, expires deadlines, and words both messages, blaming the ranks
// at the end of the chain of waits. Callers hold the event loop's lock, which guards all of it.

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
// One report can take time in proportion to its owner's number of operations. So a pass over the
// list asks each owner for at most this many.
constexpr size_t kReportsPerOwner = 8;
// Call sites travel in messages, so a longer one loses its start.
constexpr size_t kMaxCallSiteBytes = 300;

std::string full_subject(const WaitReport& report) {
  return report.group ? str_format("{} of group {}", report.subject, quote(*report.group))
                      : report.subject;
}

}  // namespace

std::string WaitReport::title() const {
  if (call.empty()) return with_call_site(full_subject(*this), call_site);
  return with_call_site(call, call_site) + ", " + full_subject(*this);
}

std::string with_call_site(std::string what, std::string_view call_site) {
  if (!call_site.empty()) what.append(" at ").append(call_site);
  return what;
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
  if (registry_->scope_call_site_) call_site_ = registry_->scope_call_site_;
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

WaitReport PendingOperation::report() const {
  WaitReport described = owner_->describe(*this);
  if (call_site_) described.call_site = *call_site_;
  return described;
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

std::string PendingOperations::find_call_site() const try {
  if (!call_site_hook_) return {};
  std::string call_site = call_site_hook_();
  if (call_site.size() > kMaxCallSiteBytes) {
    call_site.replace(0, shorten(call_site, call_site.size() - kMaxCallSiteBytes).size(), "...");
  }
  return call_site;
} catch (const std::exception&) {
  return {};  // A call must not fail, and leave its peers waiting, for want of its line.
}

// Words a warning or a timeout, and decides which ranks to blame.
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
  std::string text = full_subject(report) + ": ";
  if (blamed != report.missing && blamed != std::vector{rank_}) {
    text += str_format("held up by {}, ", named(blamed));
  }
  text += report.who.empty() ? str_format("rank {}", rank_) : report.who;
  text += " waited " + describe(waited);
  if (!report.call.empty()) text += " in " + report.call;
  text = with_call_site(std::move(text), report.call_site);
  const std::string role = report.role.empty() ? "" : report.role + ", ";
  if (!report.missing.empty()) text += " for " + role + named(report.missing);
  text += report.detail + chain;
  return {Failure::Kind::timeout, std::move(text), std::move(blamed)};
}

std::vector<PendingOperations::Entry> PendingOperations::list(size_t limit) const {
  std::vector<Entry> entries;
  std::unordered_map<const PendingOperation::Owner*, size_t> listed;
  for (const bool blocking : {true, false}) {
    for (const auto* op = oldest_; op != nullptr && entries.size() < limit; op = op->newer_) {
      if ((op->kind_ == OperationKind::blocking) != blocking) continue;
      if (listed[op->owner_]++ < kReportsPerOwner) entries.push_back({op, op->report()});
    }
  }
  return entries;
}

// The oldest operation of `kind` that waits for other ranks.
std::optional<PendingOperations::Entry> PendingOperations::oldest_awaiting_peers(
    OperationKind kind, bool if_awaited_elsewhere) const {
  std::unordered_map<const PendingOperation::Owner*, size_t> asked;
  for (const auto* op = oldest_; op != nullptr; op = op->newer_) {
    if (op->kind_ != kind || (if_awaited_elsewhere && !op->awaited_elsewhere_)) continue;
    if (asked[op->owner_]++ >= kReportsPerOwner) continue;
    WaitReport report = op->report();
    if (!report.missing.empty()) return Entry{op, std::move(report)};
  }
  return std::nullopt;
}

std::optional<PendingOperations::Entry> PendingOperations::blocked_on() const {
  if (auto entry = oldest_awaiting_peers(OperationKind::blocking)) return entry;
  for (const auto* op = oldest_; op != nullptr; op = op->newer_) {
    if (op->kind_ == OperationKind::blocking && op->report().local) {
      return oldest_awaiting_peers(OperationKind::background);
    }
  }
  return oldest_awaiting_peers(OperationKind::background, /*if_awaited_elsewhere=*/true);
}

void PendingOperations::tick(Time now) {
  if (oldest_ == nullptr) return;
  if (peers_ != nullptr) probe_ahead(now);
  if (trace_ != nullptr) sample_for_trace();
  warn_of_long_waits(now);
  expire(now);
}

bool PendingOperations::is_warning_due(const PendingOperation& op, Time now) const {
  const Time due = deadline_after(op.start_, warnings_.after);
  return !op.warned_ && op.kind_ != OperationKind::idle && now >= due && due < op.deadline_;
}

// Asks the awaited ranks whom they wait for, if a warning or a deadline will soon need the answer.
void PendingOperations::probe_ahead(Time now) {
  const Time soon = now + kProbeLead;
  std::unordered_set<const PendingOperation::Owner*> owners;
  std::vector<Rank> ranks;
  for (const auto* op = oldest_; op != nullptr; op = op->newer_) {
    const bool expires = !op->expired_ && soon >= op->deadline_;
    if (!(expires || is_warning_due(*op, soon)) || !owners.insert(op->owner_).second) continue;
    WaitReport report = op->report();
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
  for (auto* op = oldest_; op != nullptr; op = op->newer_) {
    if (!is_warning_due(*op, now)) continue;
    op->warned_ = true;
    if (!owners.insert(op->owner_).second) continue;
    WaitReport report = op->report();
    if (report.warns) warnings_.print(explain(std::move(report), warnings_.after).text);
  }
}

// Notes whom each blocking operation waits for. The span is recorded when the operation ends.
void PendingOperations::sample_for_trace() {
  for (auto* op = oldest_; op != nullptr; op = op->newer_) {
    if (op->kind_ != OperationKind::blocking) continue;
    const WaitReport report = op->report();
    if (report.missing.empty() && op->span_) continue;
    op->span_ = std::make_unique<std::pair<std::string, std::string>>(
        report.missing.empty() ? "wait" : "wait for " + describe_ranks(report.missing),
        report.title());
  }
}

// Expires operations in the order of their deadlines. on_timeout() may end any operations, so the
// search starts afresh after each.
void PendingOperations::expire(Time now) {
  while (true) {
    PendingOperation* first = nullptr;
    for (auto* op = oldest_; op != nullptr; op = op->newer_) {
      if (op->expired_ || now < op->deadline_) continue;
      if (first == nullptr || op->deadline_ < first->deadline_) first = op;
    }
    if (first == nullptr) return;
    first->expired_ = true;
    first->owner_->on_timeout(*first);
  }
}

}  // namespace plait
