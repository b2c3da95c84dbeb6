// Turns a rank's calls into events for the coordinator, and remembers the latest calls so that a
// report can describe them. `mutex_` guards all of it. Memory is bounded whatever the peers do.

#include "guard/recorder.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/hash.h"
#include "group/call_site.h"

namespace plait::guard {
namespace {

// The caller flushes once this many events have gathered within one tick.
constexpr size_t kFlushEvents = 1024;
// If the coordinator reads nothing, events are dropped from this many on.
constexpr size_t kMaxEvents = 4 * kMaxOpenCalls;
// How many settled calls are kept, to tell which call usually follows which.
constexpr size_t kHistory = 512;
constexpr size_t kMaxKeptParts = 1 << 21;
constexpr size_t kMaxUnseen = 1024;

MemberIndex position_of(ProcessId rank, const std::vector<Rank>& members) {
  const auto found = std::ranges::find(members, rank);
  if (found == members.end()) throw ArgumentError("the guard was given a group without this rank");
  return static_cast<Rank>(found - members.begin());
}

uint64_t group_id(std::string_view id, const std::vector<Rank>& members) {
  uint64_t hash = hash_text(id);
  for (const Rank member : members) hash = hash_mix(hash, member);
  return hash;
}

size_t listed_parts(const Call& call) {
  return call.sends.listed.size() + call.receives.listed.size();
}

// For Event::site.
uint32_t hash_site(std::string_view call_site) {
  return static_cast<uint32_t>(hash_call_site(call_site));
}

uint64_t identity_of(const Record* record) {
  return record != nullptr ? hash_mix(shape_of(record->call), hash_site(record->call_site)) : 0;
}

// `calls` are a group's collectives in order, and `at` is the position of the described one.
void add_neighbours(Description& description, const std::vector<const Record*>& calls, size_t at) {
  const auto identity = [&](size_t i) {
    return identity_of(i < calls.size() ? calls[i] : nullptr);
  };
  if (at > 0) description.previous = calls[at - 1]->text();
  description.successor = identity(at + 1);
  for (size_t earlier = at; earlier-- > 0;) {
    if (identity(earlier) != description.identity) continue;
    if (description.successor == 0) description.successor = identity(earlier + 1);
    description.is_usual |= earlier > 0 && identity(earlier - 1) == identity(at - 1);
  }
}

}  // namespace

WatchedGroup::WatchedGroup(std::string_view id, std::string name, std::vector<Rank> members,
                           ProcessId rank)
    : id(group_id(id, members)),
      name(std::move(name)),
      members(std::move(members)),
      self(position_of(rank, this->members)) {}

std::string Record::text() const {
  return with_call_site(describe(call, group->members), call_site);
}

std::string Record::place() const {
  const std::string title = describe_group(group->name, group->members);
  return is_transfer(call.operation) ? "a message of " + title
                                     : str_format("collective #{} of {}", event.number, title);
}

WaitReport Record::wait_report() const {
  std::vector<Rank> members = group->members;
  std::ranges::sort(members);
  return {.subject = is_transfer(call.operation) ? "a message"
                                                 : str_format("collective #{}", event.number),
          .group = group->name,
          .call = describe(call, group->members),
          .detail = "; the group has " + describe_ranks(members),
          .call_site = call_site};
}

std::span<const Rank> Record::partners() const {
  const std::span members(group->members);
  const bool has_peer = is_transfer(call.operation) && call.peer != kAnyMember;
  return has_peer ? members.subspan(call.peer, 1) : members;
}

void Recorder::add_thread(int thread) {
  const ScopedLock lock(mutex_);
  threads_.insert(thread);
}

// A group that is made again under the same id goes on counting, as the coordinator does.
std::shared_ptr<WatchedGroup> Recorder::watch(std::string_view id, std::string name,
                                              std::vector<Rank> members, ProcessId rank) {
  auto group = std::make_shared<WatchedGroup>(id, std::move(name), std::move(members), rank);
  const ScopedLock lock(mutex_);
  const auto [found, is_new] = groups_.try_emplace(group->id, group);
  if (is_new) update_.declarations.emplace_back(group->id, 0, group->name, group->members);
  return found->second;
}

RecordPtr Recorder::record(const std::shared_ptr<WatchedGroup>& group, Call call,
                           std::string call_site, Time now, int thread) {
  auto record = std::make_shared<Record>(group, std::move(call), std::move(call_site));
  const ScopedLock lock(mutex_);
  threads_.insert(thread);
  if (record->call.operation == Operation::recv) {
    group->open_receives_from_any += record->call.peer == kAnyMember ? 1 : 0;
    group->receives_are_ambiguous |=
        ++group->open_receives > 1 && group->open_receives_from_any > 0;
  }
  return append(std::move(record), now);
}

RecordPtr Recorder::append(RecordPtr record, Time now) {
  const Call& call = record->call;
  WatchedGroup& group = *record->group;
  Event& event = record->event;
  event = {.call = next_index_++,
           .group = group.id,
           .number = call.tag,
           .hash = shape_of(call),
           .time = now,
           .peer = call.peer,
           .operation = call.operation,
           .needs = needs_of(call, group.self),
           .flags = static_cast<uint8_t>(call.on_device ? Event::on_device : 0)};
  if (!is_transfer(call.operation)) {
    event.number = ++group.made;
    event.hash = group.hash = hash_mix(group.hash, event.hash) | 1;
    if (has_parts(call.operation)) group.balance += group.keys.balance(call, group.self);
    event.balance = group.balance;
    if (compares_call_sites_) event.site = hash_site(record->call_site);
    // A barrier that nobody waits for is only a signal, and may stay open across steps.
    if (call.operation != Operation::barrier) event.flags |= Event::gated;
  } else if (call.operation == Operation::recv && group.receives_are_ambiguous) {
    event.hash = 0;
  }
  add_event(event);
  if (next_index_ == flush_at_) wants_flush_.store(true, std::memory_order_relaxed);
  records_.push_back(record);
  listed_parts_ += listed_parts(call);
  while (records_.size() > kMaxOpenCalls || listed_parts_ > kMaxKeptParts) drop_oldest_record();
  // Settled records go a few at a time, so that the next call reuses their memory.
  for (int i = 0; i < 2 && next_index_ - records_.size() + kHistory < settled_; ++i) {
    if (!records_.empty()) drop_oldest_record();
  }
  return record;
}

void Recorder::add_event(const Event& event) {
  std::vector<Event>& events = update_.events;
  if (events.size() >= kMaxEvents) events = {{.kind = Event::Kind::lost_track}};
  events.push_back(event);
  if (events.size() % kFlushEvents == 0) wants_flush_.store(true, std::memory_order_relaxed);
  is_verified_ = false;
  verifying_ = 0;
}

void Recorder::drop_oldest_record() {
  listed_parts_ -= listed_parts(records_.front()->call);
  records_.pop_front();
  if (records_.size() < 2) return;
  // Prefetch a record that will be dropped soon, since it has long left the cache.
  const auto* const next = reinterpret_cast<const char*>(records_[1].get());
  for (size_t offset = 0; offset < sizeof(Record); offset += kCacheLineBytes) {
    __builtin_prefetch(next + offset, 1);
  }
}

void Recorder::mark_completed(const RecordPtr& record) {
  record->completed = true;
  const uint64_t index = record->event.call;
  if (const Call& call = record->call; call.on_device) {
    last_device_calls_[{record->group->id, is_transfer(call.operation) ? call.peer : kAnyMember}] =
        record;
  }
  Event* const last = update_.events.empty() ? nullptr : &update_.events.back();
  if (last != nullptr && last->kind == Event::Kind::made && last->call == index) {
    last->flags |= Event::completed_at_once;
  } else {
    add_event({.call = index, .kind = Event::Kind::completed});
  }
}

void Recorder::complete(const RecordPtr& record, Rank source) {
  const ScopedLock lock(mutex_);
  if (record->completed) return;
  WatchedGroup& group = *record->group;
  if (record->call.operation == Operation::recv) --group.open_receives;
  if (record->call.operation != Operation::recv || record->call.peer != kAnyMember) {
    return mark_completed(record);
  }
  // Only now can the receive be paired with a send, so it is recorded once more.
  record->completed = true;
  --group.open_receives_from_any;
  if (static_cast<size_t>(source) >= group.members.size()) {
    return add_event({.kind = Event::Kind::lost_track});
  }
  auto directed = std::make_shared<Record>(*record);
  directed->call.peer = source;
  mark_completed(append(std::move(directed), record->event.time));
}

void Recorder::complete_unseen(const RecordPtr& record) {
  RecordPtr oldest;
  {
    const ScopedLock lock(mutex_);
    unseen_.push_back(record);
    if (unseen_.size() <= kMaxUnseen) return;
    oldest = std::move(unseen_.front());
    unseen_.pop_front();
  }
  complete(oldest);
}

void Recorder::lose_track_of_transfers() {
  const ScopedLock lock(mutex_);
  add_event({.kind = Event::Kind::lost_track});
}

uint64_t Recorder::begin_wait(WaitState::Kind kind, RecordPtr record, int thread, bool has_timeout,
                              std::atomic<bool>* passed, std::string call_site) {
  ScopedLock lock(mutex_);
  WaitState state{.kind = kind};
  if (kind == WaitState::Kind::verification) {
    const std::deque<RecordPtr> unseen = std::exchange(unseen_, {});
    lock.unlock();
    for (const RecordPtr& each : unseen) complete(each);
    lock.lock();
    state.call = next_index_;
    verifying_ = last_wait_ + 1;
  } else {
    const Event& event = record->event;
    state = {0, event.call, event.group, event.number, event.peer, event.operation, kind};
  }
  state.id = ++last_wait_;
  waits_.emplace_back(state, std::move(record), thread, has_timeout, passed, std::move(call_site));
  return state.id;
}

void Recorder::end_wait(uint64_t id) noexcept {
  const ScopedLock lock(mutex_);
  std::erase_if(waits_, [id](const Wait& wait) { return wait.state.id == id; });
}

bool Recorder::is_verified() const {
  const ScopedLock lock(mutex_);
  return is_verified_ && unseen_.empty();
}

bool Recorder::fail(const Failure& failure, WatchedGroup* group) {
  const ScopedLock lock(mutex_);
  std::optional<Failure>& slot = group != nullptr ? group->failure : job_failure_;
  if (job_failure_ || slot) return false;
  slot = failure;
  if (group == nullptr || !unraised_) unraised_ = failure;
  has_failure_.store(true, std::memory_order_release);
  job_has_failed_.store(group == nullptr, std::memory_order_release);
  return true;
}

bool Recorder::has_failed(const WatchedGroup& group) const {
  const ScopedLock lock(mutex_);
  return job_failure_ || group.failure;
}

std::optional<Failure> Recorder::take_failure(const WatchedGroup* group) {
  const ScopedLock lock(mutex_);
  std::optional<Failure> failure = job_failure_;
  if (!failure) failure = group != nullptr ? group->failure : unraised_;
  if (failure) unraised_.reset();
  return failure;
}

std::optional<Failure> Recorder::unraised_failure() const {
  const ScopedLock lock(mutex_);
  return unraised_;
}

Recorder::Update Recorder::take_update() {
  const ScopedLock lock(mutex_);
  wants_flush_.store(false, std::memory_order_relaxed);
  return std::exchange(update_, {});
}

bool Recorder::has_events() const {
  const ScopedLock lock(mutex_);
  return !update_.events.empty();
}

bool Recorder::has_declarations() const {
  const ScopedLock lock(mutex_);
  return !update_.declarations.empty();
}

bool Recorder::flush_at(uint64_t calls) {
  const ScopedLock lock(mutex_);
  flush_at_ = calls;
  return next_index_ >= calls;
}

void Recorder::start_over() {
  const ScopedLock lock(mutex_);
  update_ = {};
  std::map<uint64_t, int64_t> first_numbers;
  std::vector<Event> completions;
  for (const RecordPtr& record : records_) {
    const Event& event = record->event;
    if (event.call < settled_) continue;
    update_.events.push_back(event);
    if (!is_transfer(event.operation)) first_numbers.try_emplace(event.group, event.number);
    if (record->completed)
      completions.push_back({.call = event.call, .kind = Event::Kind::completed});
  }
  update_.events.insert(update_.events.end(), completions.begin(), completions.end());
  for (const auto& [id, group] : groups_) {
    const int64_t first = first_numbers.try_emplace(id, group->made + 1).first->second;
    update_.declarations.emplace_back(id, first - 1, group->name, group->members);
  }
}

void Recorder::settle(uint64_t below) {
  const ScopedLock lock(mutex_);
  settled_ = std::max(settled_, below);
}

void Recorder::begin_probe() {
  const ScopedLock lock(mutex_);
  probed_calls_.clear();
  for (const auto& [key, record] : last_device_calls_) probed_calls_.insert(record);
  add_event({.kind = Event::Kind::probed});
}

void Recorder::drain() {
  const ScopedLock lock(mutex_);
  std::erase_if(last_device_calls_, [probed = std::exchange(probed_calls_, {})](const auto& entry) {
    return probed.contains(entry.second);
  });
  add_event({.kind = Event::Kind::drained});
}

uint64_t Recorder::collectives() const {
  const ScopedLock lock(mutex_);
  uint64_t count = 0;
  for (const auto& [id, group] : groups_) count += group->made;
  return count;
}

uint64_t Recorder::next_index() const {
  const ScopedLock lock(mutex_);
  return next_index_;
}

std::vector<Wait> Recorder::waits(const std::function<bool(int)>& is_alive) const {
  const ScopedLock lock(mutex_);
  std::vector<Wait> waits = waits_;
  if (waits.empty()) return waits;
  const auto is_free = [&](int thread) {
    return std::ranges::count(waits, thread, &Wait::thread) == 0;
  };
  std::erase_if(threads_, [&](int thread) { return is_free(thread) && !is_alive(thread); });
  const bool certain =
      std::ranges::none_of(threads_, is_free) && std::ranges::none_of(waits, &Wait::has_timeout);
  for (Wait& wait : waits) wait.state.certain = static_cast<uint8_t>(certain);
  return waits;
}

void Recorder::pass(uint64_t id) {
  const ScopedLock lock(mutex_);
  is_verified_ |= id == verifying_;
  for (const Wait& wait : waits_) {
    if (wait.state.id == id && wait.passed != nullptr) wait.passed->store(true);
  }
}

RecordPtr Recorder::find_locked(uint64_t index) const {
  const uint64_t first = next_index_ - records_.size();
  if (index >= first && index < next_index_) return records_[index - first];
  for (const Wait& wait : waits_) {
    if (wait.record && wait.record->event.call == index) return wait.record;
  }
  return nullptr;
}

RecordPtr Recorder::find(uint64_t index) const {
  const ScopedLock lock(mutex_);
  return find_locked(index);
}

Description Recorder::describe(uint64_t index) const {
  const ScopedLock lock(mutex_);
  const RecordPtr record = find_locked(index);
  if (!record) return {.call = index};
  const Call& call = record->call;
  Description description{.call = index,
                          .text = record->text(),
                          .place = record->place(),
                          .shape = shape_of(call),
                          .identity = identity_of(record.get())};
  if (has_parts(call.operation)) {
    description.sends = list_parts(call.sends, record->group->members.size());
    description.receives = list_parts(call.receives, record->group->members.size());
  }
  std::vector<const Record*> collectives;
  for (const RecordPtr& each : records_) {
    if (each->group == record->group && !is_transfer(each->call.operation)) {
      collectives.push_back(each.get());
    }
  }
  if (const auto at = std::ranges::find(collectives, record.get()); at != collectives.end()) {
    add_neighbours(description, collectives, at - collectives.begin());
  }
  return description;
}

std::vector<RecordPtr> Recorder::last_device_calls() const {
  const ScopedLock lock(mutex_);
  std::vector<RecordPtr> records;
  for (const auto& [id, record] : last_device_calls_) {
    if (!record->group->failure) records.push_back(record);
  }
  return records;
}

std::vector<uint64_t> Recorder::group_ids() const {
  const ScopedLock lock(mutex_);
  std::vector<uint64_t> ids;
  ids.reserve(groups_.size());
  for (const auto& [id, group] : groups_) ids.push_back(id);
  return ids;
}

}  // namespace plait::guard
