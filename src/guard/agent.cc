// A rank's side of the guard's protocol.
//
// A departure alone is never a finding: a rank may end without a goodbye right after its last call,
// with events unsent. It takes a call that fails, or one that stays unfinished.

#include "guard/agent.h"

#include <algorithm>
#include <utility>

namespace plait::guard {
namespace {

constexpr size_t kEventsInBatch = 1024;
constexpr size_t kMaxWaitsInBatch = 256;

}  // namespace

Agent::Agent(Messenger& messenger, Recorder& recorder, Delegate& delegate, Policy policy)
    : messenger_(messenger), recorder_(recorder), delegate_(delegate), policy_(std::move(policy)) {
  messenger_.mailboxes().attach(kGuardGroup, *this);
  messenger_.loop().activate(*this);
  on_departures({});
}

Agent::~Agent() {
  messenger_.mailboxes().detach(kGuardGroup);
  messenger_.loop().remove(*this);
}

// A wait in the backend is reported only once it has lasted a tick.
std::vector<WaitState> Agent::waits_to_report() const {
  std::vector<WaitState> states;
  for (const Wait& wait :
       recorder_.waits([this](int id) { return delegate_.is_thread_alive(id); })) {
    if (states.size() == kMaxWaitsInBatch) break;
    if (wait.state.kind != WaitState::Kind::backend || long_waits_.contains(wait.state.id)) {
      states.push_back(wait.state);
    }
  }
  return states;
}

void Agent::send_update() {
  // The waits are read first, so that the events of their calls are among those sent.
  const std::vector<WaitState> waits = waits_to_report();
  if (coordinator_rank_ != messenger_.rank() && !messenger_.has_room(coordinator_rank_, 0)) return;
  const Recorder::Update update = recorder_.take_update();
  if (recorder_.job_has_failed()) return;
  for (const Declaration& declaration : update.declarations) {
    send(messenger_, coordinator_rank_, Subject::declaration, to_wire(declaration));
  }
  if (update.events.empty() && waits == reported_waits_ &&
      device_stuck_ == reported_device_stuck_) {
    return;
  }
  std::span events(update.events);
  do {
    const auto part = events.first(std::min(events.size(), kEventsInBatch));
    events = events.subspan(part.size());
    const Batch batch{messenger_.loop().now(),
                      {part.begin(), part.end()},
                      events.empty() ? waits : reported_waits_,
                      device_stuck_};
    send(messenger_, coordinator_rank_, Subject::batch, to_wire(batch));
  } while (!events.empty());
  reported_waits_ = waits;
  reported_device_stuck_ = device_stuck_;
}

void Agent::abandon_calls() {
  messenger_.multicast(messenger_.roster().ranks(), kGuardGroup, MessageKind::guard,
                       bytes_of(Subject::abandon));
}

void Agent::on_message(ProcessId sender, MessageKind kind, Reader& body) {
  const auto subject = body.get<Subject>();
  Reader::require(kind == MessageKind::guard && subject <= Subject::abandon);
  switch (subject) {
    case Subject::progress:
      if (sender == coordinator_rank_) on_progress(Progress::read(body, messenger_.roster()));
      return;
    case Subject::poll:
      was_polled_ |= sender != coordinator_rank_;
      // A new coordinator cannot know how many calls this rank has made.
      if (recorder_.flush_at(body.get<uint64_t>()) || recorder_.has_declarations()) send_update();
      return;
    case Subject::query:
      return send(messenger_, sender, Subject::description,
                  to_wire(recorder_.describe(body.get<uint64_t>())));
    case Subject::finding:
      return on_finding(sender, Failure::read(body));
    case Subject::abandon:
      abandoning_.insert(sender);
      return;
    default:
      break;
  }
  // The coordinator that found it may have died before it could tell all ranks.
  if (recorder_.job_has_failed() && last_finding_) {
    return send(messenger_, sender, Subject::finding, to_wire(*last_finding_));
  }
  // The sender may know of a departure before this rank does.
  if (!coordinator_) coordinator_.emplace(messenger_, policy_);
  coordinator_->on_message(sender, subject, body);
}

void Agent::on_progress(const Progress& progress) {
  recorder_.settle(progress.settled);
  held_passes_.insert(held_passes_.end(), progress.passed.begin(), progress.passed.end());
  const auto device = std::ranges::find(progress.stalls, kDeviceWait, &Stall::wait);
  const auto known = long_waits_.find(kDeviceWait);
  if (known != long_waits_.end() &&
      (device == progress.stalls.end() || device->call != known->second.stall->call)) {
    long_waits_.erase(known);
  }
  for (const Stall& stall : progress.stalls) {
    const auto [found, is_new] = long_waits_.try_emplace(stall.wait);
    LongWait& wait = found->second;
    wait.stall = stall;
    if (RecordPtr record = recorder_.find(stall.call)) wait.record = std::move(record);
    if (!is_new || stall.wait != kDeviceWait) continue;
    wait.operation.attach(messenger_.loop().pending(), *this, PendingOperation::Kind::background);
    wait.operation.set_awaited_elsewhere();
    wait.operation.start(messenger_.loop().now());
  }
  watch_devices();
  release_passes();
}

// The coordinator may die while it sends a finding. So every rank passes the finding on to the
// backup, the next rank that has not departed, which tells all ranks once more.
void Agent::relay(ProcessId sender, const Failure& finding) {
  const Roster& roster = messenger_.roster();
  Writer body;
  finding.write(body.put(Subject::finding));
  Rank backup = coordinator_rank_ + (sender == coordinator_rank_ ? 1 : 0);
  while (backup < roster.size() && roster.has_departed(backup)) ++backup;
  // A sender above this rank has chosen it as the backup, or is the backup.
  if (backup == messenger_.rank() || sender > messenger_.rank()) {
    messenger_.multicast(roster.ranks(), kGuardGroup, MessageKind::guard, body.bytes());
  } else if (backup < roster.size()) {
    send(messenger_, backup, Subject::finding, to_wire(finding));
  }
}

void Agent::on_finding(ProcessId sender, const Failure& finding) {
  last_finding_ = finding;
  if (policy_.mode != Mode::warn && recorder_.fail(finding, nullptr)) {
    long_waits_.clear();
    relay(sender, finding);
    delegate_.on_failure(finding, nullptr);
  }
  findings_.fetch_add(1, std::memory_order_release);
}

void Agent::on_departures(std::span<const Rank> ranks) {
  if (coordinator_) coordinator_->on_departures(ranks);
  const ProcessId before = coordinator_rank_;
  while (coordinator_rank_ != messenger_.rank() &&
         messenger_.roster().has_departed(coordinator_rank_)) {
    ++coordinator_rank_;
  }
  if (coordinator_rank_ == before) return;
  // An idle rank does not connect to the new coordinator, which may be about to leave as well.
  recorder_.start_over();
  reported_waits_.clear();
  reported_device_stuck_ = false;
  if (std::exchange(was_polled_, false)) send_update();
}

void Agent::tick(Time now) {
  if (recorder_.job_has_failed()) return;
  track_long_waits(now);
  if (recorder_.has_events() || waits_to_report() != reported_waits_ ||
      device_stuck_ != reported_device_stuck_) {
    send_update();
  }
  watch_orphaned_waits(now);
  watch_devices();
  release_passes();
  if (coordinator_) coordinator_->tick(now);
}

void Agent::track_long_waits(Time now) {
  const std::vector<Wait> waits = recorder_.waits([](int) { return true; });
  std::erase_if(long_waits_, [&](const auto& entry) {
    const auto is_it = [&](const Wait& wait) { return wait.state.id == entry.first; };
    return entry.first != kDeviceWait && std::ranges::none_of(waits, is_it);
  });
  const std::vector<uint64_t> seen_before = std::exchange(young_waits_, {});
  for (const Wait& wait : waits) {
    const uint64_t id = wait.state.id;
    if (!long_waits_.contains(id) && std::ranges::count(seen_before, id) == 0) {
      young_waits_.push_back(id);
      continue;
    }
    LongWait& entry = long_waits_[id];
    if (entry.operation.started()) continue;
    entry.kind = wait.state.kind;
    entry.call_site = wait.call_site;
    if (wait.record) entry.record = wait.record;
    entry.operation.attach(messenger_.loop().pending(), *this, PendingOperation::Kind::blocking);
    entry.operation.start(now - kTick);
  }
}

WaitReport Agent::describe(const PendingOperation& operation) const {
  const auto& [id, wait] = *std::ranges::find(
      long_waits_, &operation, [](const auto& entry) { return &entry.second.operation; });
  WaitReport report = wait.record
                          ? wait.record->wait_report()
                          : WaitReport{.subject = "the guard's check", .call_site = wait.call_site};
  if (!wait.stall) {
    if (coordinator_rank_ != messenger_.rank()) report.missing = {coordinator_rank_};
    report.role = "the guard's coordinator";
    return report;
  }
  report.missing = wait.stall->missing;
  report.warns = wait.stall->warns;
  if (report.missing.empty()) {
    report.detail += ", and all have made the call";
  } else if (wait.kind == WaitState::Kind::verification) {
    report.detail += "; the guard holds back the optimiser's step meanwhile";
  } else if (id == kDeviceWait) {
    report.detail += "; it is the device that waits";
  }
  return report;
}

std::optional<Failure> Agent::blame_late_ranks(uint64_t wait) const {
  const auto found = long_waits_.find(wait);
  if (found == long_waits_.end() || !found->second.operation.started()) return std::nullopt;
  const WaitReport report = describe(found->second.operation);
  if (report.missing.empty()) return std::nullopt;
  return Failure{Failure::Kind::timeout,
                 str_format("rank {} gave up {}, while it waited for {}{}{}", messenger_.rank(),
                            report.title(), report.role.empty() ? "" : report.role + ", ",
                            messenger_.roster().describe(report.missing), report.detail),
                 report.missing};
}

bool Agent::has_departed(std::span<const Rank> ranks) const {
  return std::ranges::any_of(ranks,
                             [this](Rank rank) { return messenger_.roster().has_departed(rank); });
}

bool Agent::has_lost(std::span<const Rank> ranks) const {
  return std::ranges::any_of(ranks, [this](Rank rank) {
    const Roster& roster = messenger_.roster();
    return roster.is_lost(rank) || (roster.has_departed(rank) && abandoning_.contains(rank));
  });
}

std::optional<Failure> Agent::blame_departures(const Record& record) const {
  constexpr size_t kListed = 8;
  const Roster& roster = messenger_.roster();
  if (!has_departed(record.partners())) return std::nullopt;
  // Lost ranks come first, also those outside the call, since others may have left because of them.
  std::vector<Rank> blamed = roster.ranks();
  std::erase_if(blamed, [&](Rank rank) { return !roster.is_lost(rank); });
  for (const Rank rank : record.partners()) {
    if (roster.has_departed(rank) && !roster.is_lost(rank)) blamed.push_back(rank);
  }
  std::string text =
      str_format("rank {} cannot finish {}, {}", messenger_.rank(), record.text(), record.place());
  for (const Rank rank : std::span(blamed).first(std::min(blamed.size(), kListed))) {
    text += "\n  " + roster.describe(rank, *roster.departure(rank));
  }
  if (blamed.size() > kListed)
    text += str_format("\n  and {} more are gone", blamed.size() - kListed);
  return Failure{Failure::Kind::peer, std::move(text), std::move(blamed)};
}

void Agent::fail_group(const Record& record) {
  const std::optional<Failure> failure = blame_departures(record);
  const bool is_first = !recorder_.unraised_failure();
  if (!failure || !recorder_.fail(*failure, record.group.get())) return;
  if (is_first || policy_.mode == Mode::warn) policy_.report(failure->text);
  if (policy_.mode != Mode::warn) delegate_.on_failure(*failure, record.group.get());
}

// A wait is orphaned if it lacks a departed rank, or if a rank was lost in the middle of its call.
void Agent::watch_orphaned_waits(Time now) {
  for (auto& [id, wait] : long_waits_) {
    if (id == kDeviceWait || wait.kind != WaitState::Kind::backend || !wait.record || !wait.stall) {
      continue;
    }
    const std::vector<Rank>& missing = wait.stall->missing;
    const Call& call = wait.record->call;
    bool orphaned = missing.empty() ? has_lost(wait.record->partners()) : has_departed(missing);
    if (call.operation == Operation::recv && call.peer == kAnyMember) {
      orphaned &=
          std::ranges::all_of(missing, [this](Rank rank) { return has_departed({&rank, 1}); });
    }
    wait.orphaned_since = orphaned ? std::min(wait.orphaned_since, now) : kNever;
    if (orphaned && now - wait.orphaned_since >= policy_.grace_period) fail_group(*wait.record);
  }
}

// The calls that this rank's devices may never finish, because of a departure.
std::vector<RecordPtr> Agent::orphaned_device_calls() const {
  const auto found = long_waits_.find(kDeviceWait);
  if (found != long_waits_.end() && found->second.record &&
      has_departed(found->second.stall->missing)) {
    return {found->second.record};
  }
  std::vector<RecordPtr> records;
  if (!messenger_.roster().has_losses() && abandoning_.empty()) return records;
  for (RecordPtr& record : recorder_.last_device_calls()) {
    if (has_lost(record->partners())) records.push_back(std::move(record));
  }
  return records;
}

void Agent::watch_devices() {
  const auto found = long_waits_.find(kDeviceWait);
  const bool in_cycle = found != long_waits_.end() && found->second.stall->in_cycle;
  if (!in_cycle) device_stuck_ = false;
  if (probing_ || (!in_cycle && orphaned_device_calls().empty())) return;
  probing_ = true;
  recorder_.begin_probe();
  delegate_.probe_devices();
}

// No step may be queued behind a call that will be aborted, so verifications wait for the probe.
void Agent::release_passes() {
  const bool orphaned = !held_passes_.empty() && !orphaned_device_calls().empty();
  std::erase_if(held_passes_, [&](uint64_t id) {
    const auto wait = std::ranges::find(reported_waits_, id, &WaitState::id);
    const bool is_held =
        orphaned && wait != reported_waits_.end() && wait->kind == WaitState::Kind::verification;
    if (!is_held) recorder_.pass(id);
    return !is_held;
  });
}

// A stall that outlasts this probe gets another on the next tick.
void Agent::on_probed(bool drained) {
  probing_ = false;
  device_stuck_ = !drained;
  // A device that waits for a living rank is not stuck for a lost one.
  const auto found = long_waits_.find(kDeviceWait);
  const bool awaits_living =
      found != long_waits_.end() && !has_departed(found->second.stall->missing);
  const std::vector<RecordPtr> orphans =
      drained || awaits_living ? std::vector<RecordPtr>() : orphaned_device_calls();
  for (const RecordPtr& record : orphans) fail_group(*record);
  if (drained || !orphans.empty()) recorder_.drain();
  send_update();
  release_passes();
}

}  // namespace plait::guard
