// Pairs and compares the calls of all ranks, and tracks how far each rank's data is known to be
// sound. An event takes constant time on average. See matcher.h for the terms.

#include "guard/matcher.h"

#include <algorithm>
#include <utility>

namespace plait::guard {
namespace {

// Matches are freed in bursts, which is slow in malloc. So small ones are kept for reuse.
constexpr size_t kMaxSpares = 2048;
constexpr size_t kLargestSpare = 64;

// The members whose count is below `number`. If `source` is among them, only that one.
std::vector<Rank> behind(const GroupState& group, const std::vector<int64_t>& counts,
                         int64_t number, Rank source) {
  if (number <= group.retired) return {};
  if (static_cast<size_t>(source) < counts.size() && counts[source] < number) {
    return {group.members[source]};
  }
  std::vector<Rank> ranks;
  for (size_t member = 0; member < counts.size(); ++member) {
    if (counts[member] < number) ranks.push_back(group.members[member]);
  }
  return ranks;
}

// A quick test: whether `count` members and the departed ones could make up the whole match.
bool may_be_complete(const Match& match, size_t count) {
  return count + match.group->departed >= match.size;
}

bool has_source(Operation operation) {
  return operation == Operation::broadcast || operation == Operation::scatter;
}

}  // namespace

Matcher::Matcher(int size, bool pairs_transfers, Listener& listener)
    : listener_(listener), pairs_transfers_(pairs_transfers), ranks_(size) {}

void Matcher::declare(ProcessId rank, const Declaration& declaration) {
  const std::vector<Rank>& members = declaration.members;
  const auto position = std::ranges::find(members, rank);
  Reader::require(position != members.end());
  GroupState& group =
      groups_.try_emplace(declaration.id, declaration.id, declaration.name, members).first->second;
  Reader::require(group.members == members);
  group.departed =
      std::ranges::count_if(members, [this](Rank member) { return ranks_[member].departed; });
  const auto member = static_cast<Rank>(position - members.begin());
  ranks_[rank].groups.insert_or_assign(group.id, Membership{&group, member});
  // An earlier coordinator has compared these.
  const auto made = static_cast<int64_t>(declaration.made);
  group.made[member] = std::max(group.made[member], made);
  group.compared = std::max(group.compared, made);
  retire_up_to(group, made);
}

void Matcher::apply(ProcessId rank, const Event& event) {
  touch(rank);
  switch (event.kind) {
    case Event::Kind::made:
      make(rank, event);
      if ((event.flags & Event::completed_at_once) != 0) complete(rank, event.call);
      return;
    case Event::Kind::completed:
      return complete(rank, event.call);
    case Event::Kind::probed:
      ranks_[rank].probed = steps(rank);
      return;
    case Event::Kind::drained:
      ranks_[rank].drained = ranks_[rank].probed;
      return;
    case Event::Kind::lost_track:
      return lose_track();
  }
}

const Matcher::OpenCall* Matcher::find(ProcessId rank, uint64_t call) const {
  const RankState& state = ranks_[rank];
  if (call < state.first_call || call - state.first_call >= state.calls.size()) return nullptr;
  const OpenCall& open = state.calls[call - state.first_call];
  return open.match ? &open : nullptr;
}

Matcher::OpenCall* Matcher::find(ProcessId rank, uint64_t call) {
  return const_cast<OpenCall*>(std::as_const(*this).find(rank, call));
}

void Matcher::make(ProcessId rank, const Event& event) {
  RankState& state = ranks_[rank];
  const auto found = state.groups.find(event.group);
  Reader::require(found != state.groups.end() && event.call < INT64_MAX &&
                  event.call >= state.first_call + state.calls.size());
  // Indices jump if the rank has dropped events, or has sent them to an earlier coordinator.
  while (!state.calls.empty() && event.call - state.first_call >= kMaxOpenCalls) {
    drop_oldest_call(rank);
  }
  if (state.calls.empty()) state.first_call = event.call;

  Membership& place = found->second;
  if ((event.flags & Event::gated) != 0) place.last_gated = event.number;
  const bool transfer = is_transfer(event.operation);
  std::shared_ptr<Match> match =
      transfer ? match_transfer(place, event) : match_collective(place, event);
  state.calls.resize(event.call - state.first_call + 1);
  if (!match) return;
  state.calls.back() = {
      .match = match,
      .arrival = match->arrivals.size(),
      .needs = event.needs,
      .peer = event.peer,
      .is_source = transfer ? event.operation == Operation::send : event.peer == place.member,
      .on_device = (event.flags & Event::on_device) != 0,
      .gated = (event.flags & Event::gated) != 0};
  match->arrivals.emplace_back(rank, place.member, event.call, event.time);
  compare(match, event);
  // The check before a launch waits only until the others have made the call.
  if (may_be_complete(*match, match->arrivals.size())) {
    for (const Match::Arrival& other : match->arrivals) touch(other.rank);
  }
  state.backlog.push_back({event.call, /*completes=*/false});
}

void Matcher::complete(ProcessId rank, uint64_t call) {
  OpenCall* const open = find(rank, call);
  if (open == nullptr) return;
  RankState& state = ranks_[rank];
  open->gated = true;
  state.first_gated = std::min(state.first_gated, call);
  state.backlog.push_back({call, /*completes=*/true});
}

std::shared_ptr<Match> Matcher::new_match(GroupState& group, const Event& event, size_t size) {
  if (spare_.empty()) return std::make_shared<Match>(&group, event, size);
  std::shared_ptr<Match> match = std::move(spare_.back());
  spare_.pop_back();
  match->arrivals.clear();
  *match = {&group, event, size, std::move(match->arrivals)};
  return match;
}

std::shared_ptr<Match> Matcher::match_collective(const Membership& place, const Event& event) {
  GroupState& group = *place.group;
  const int64_t before = group.made[place.member];
  Reader::require(event.number > before && event.number < INT64_MAX / 2);
  group.made[place.member] = event.number;
  if (event.number != before + 1) retire_up_to(group, event.number - 1);
  if (event.number <= group.retired) return nullptr;
  const auto position = static_cast<size_t>(event.number - group.retired - 1);
  if (position == group.open.size()) {
    group.open.push_back(new_match(group, event, group.members.size()));
  }
  return group.open.at(position);
}

std::shared_ptr<Match> Matcher::match_transfer(const Membership& place, const Event& event) {
  GroupState& group = *place.group;
  if (unpaired_ >= kMaxOpenCalls * ranks_.size()) lose_track();
  if (!pairs_transfers_ || event.peer == kAnyMember) return nullptr;
  Reader::require(static_cast<size_t>(event.peer) < group.members.size());
  const Rank self = place.member;
  const bool sends = event.operation == Operation::send;
  const std::tuple key(sends ? self : event.peer, sends ? event.peer : self, event.number);
  const auto entry = group.transfers.try_emplace(key).first;
  auto& queue = entry->second;
  if (queue.empty() || queue.front()->first.operation == event.operation) {
    ++unpaired_;
    return queue.emplace_back(new_match(group, event, 2));
  }
  std::shared_ptr<Match> match = std::move(queue.front());
  queue.pop_front();
  if (queue.empty()) group.transfers.erase(entry);
  --unpaired_;
  return match;
}

void Matcher::compare(const std::shared_ptr<Match>& match, const Event& event) {
  const auto differ = [](uint64_t a, uint64_t b) { return a != b && a != 0 && b != 0; };
  GroupState& group = *match->group;
  const bool transfer = is_transfer(event.operation);
  const bool is_last = match->arrivals.size() == match->size;
  match->balance += event.balance;
  if (match->first.site == 0) match->first.site = event.site;
  if (differ(match->first.hash, event.hash) || differ(match->first.site, event.site) ||
      (is_last && match->balance != 0)) {
    bool& has_differed = transfer ? group.transfers_have_differed : group.has_differed;
    if (!std::exchange(has_differed, true)) listener_.on_difference(match);
  }
  if (transfer || !is_last) return;
  if (!group.has_differed) group.compared = event.number;
  listener_.on_all_arrived(*match);
}

// The call is no longer waited for. A send or a receive stays in its queue, and is still compared.
void Matcher::drop_oldest_call(ProcessId rank) {
  RankState& state = ranks_[rank];
  if (const std::shared_ptr<Match> match = state.calls.front().match) {
    if (is_transfer(match->first.operation)) {
      reach(state.calls.front());
    } else {
      retire_up_to(*match->group, match->first.number);
    }
  }
  state.calls.pop_front();
  ++state.first_call;
}

void Matcher::lose_track() {
  if (!std::exchange(pairs_transfers_, false)) return;
  for (auto& [id, group] : groups_) {
    for (const auto& [key, queue] : std::exchange(group.transfers, {})) {
      for (const auto& match : queue) retire(*match);
    }
  }
  unpaired_ = 0;
  listener_.on_lost_track();
}

void Matcher::depart(ProcessId rank) {
  if (std::exchange(ranks_[rank].departed, true)) return;
  for (auto& [id, group] : groups_) group.departed += has_rank(group.members, rank) ? 1 : 0;
  for (ProcessId each = 0; each < std::ssize(ranks_); ++each) touch(each);
}

void Matcher::touch(ProcessId rank) {
  if (!std::exchange(ranks_[rank].changed, true)) changed_.push_back(rank);
}

std::vector<Rank> Matcher::advance() {
  std::vector<Rank> changed;
  while (!changed_.empty()) {
    const Rank rank = changed_.back();
    changed_.pop_back();
    ranks_[rank].changed = false;
    if (!std::exchange(ranks_[rank].listed, true)) changed.push_back(rank);
    replay(rank);
  }
  for (const Rank rank : changed) ranks_[rank].listed = false;
  return changed;
}

void Matcher::replay(ProcessId rank) {
  RankState& state = ranks_[rank];
  for (; !state.backlog.empty(); state.backlog.pop_front(), ++state.steps_done) {
    const Step step = state.backlog.front();
    OpenCall* const call = find(rank, step.call);
    if (call == nullptr) continue;
    if (!step.completes) {
      reach(*call);
    } else if (call->on_device && state.steps_done < state.drained) {
      call->gated &= !is_transfer(call->match->first.operation);
    } else if (!has_data(rank, step.call)) {
      break;
    }
  }
  while (!state.calls.empty() && !state.calls.front().match) drop_oldest_call(rank);
}

void Matcher::reach(OpenCall& call) {
  // A transfer has no other owner than its calls, which retire() resets.
  const auto kept = is_transfer(call.match->first.operation) ? call.match : nullptr;
  Match* const match = call.match.get();
  Match::Arrival& arrival = match->arrivals[call.arrival];
  if (std::exchange(arrival.reached, true)) return;
  const bool transfer = kept != nullptr;
  match->source_reached |= call.is_source;
  if (!transfer) match->group->reached[arrival.member] = match->first.number;
  if (++match->reached == match->size) {
    return transfer ? retire(*match) : retire_up_to(*match->group, match->first.number);
  }
  if (call.is_source || may_be_complete(*match, match->reached)) {
    for (const Match::Arrival& other : match->arrivals) touch(other.rank);
  }
}

bool Matcher::has_data(ProcessId rank, uint64_t index) const {
  const OpenCall& call = *find(rank, index);
  if (call.needs == Needs::nobody) return true;
  if (call.needs == Needs::source && call.match->source_reached) return true;
  // A thread's wait has returned, so a departed rank did make its call, but did not report it.
  const bool may_lack_only_departed = call.needs == Needs::source
                                          ? call.match->group->departed > 0
                                          : may_be_complete(*call.match, call.match->reached);
  return may_lack_only_departed && (!call.on_device || ranks_[rank].departed) &&
         only_departed(unreached(rank, index));
}

bool Matcher::only_departed(const std::vector<Rank>& ranks) const {
  return std::ranges::all_of(ranks, [this](Rank rank) { return ranks_[rank].departed; });
}

void Matcher::retire(Match& match) {
  match.retired = true;
  for (const Match::Arrival& arrival : match.arrivals) {
    if (OpenCall* const call = find(arrival.rank, arrival.call)) call->match.reset();
    touch(arrival.rank);
  }
}

void Matcher::retire_up_to(GroupState& group, int64_t number) {
  for (; group.retired < number && !group.open.empty(); ++group.retired) {
    std::shared_ptr<Match>& match = group.open.front();
    retire(*match);
    if (match.use_count() == 1 && spare_.size() < kMaxSpares && match->size <= kLargestSpare) {
      spare_.push_back(std::move(match));
    }
    group.open.pop_front();
  }
  group.retired = std::max(group.retired, number);
}

uint64_t Matcher::steps(ProcessId rank) const {
  return ranks_[rank].steps_done + ranks_[rank].backlog.size();
}

std::optional<Matcher::Dependency> Matcher::unmet_dependency(ProcessId rank) const {
  const RankState& state = ranks_[rank];
  const OpenCall* const call = state.backlog.empty() ? nullptr : find(rank, state.backlog[0].call);
  if (call == nullptr || !state.backlog[0].completes) return std::nullopt;
  return Dependency{state.backlog[0].call, call->on_device};
}

void Matcher::skip_dependency(ProcessId rank) {
  if (!unmet_dependency(rank)) return;
  ranks_[rank].backlog.pop_front();
  ++ranks_[rank].steps_done;
  touch(rank);
}

uint64_t Matcher::awaited_call(ProcessId rank, const WaitState& wait, uint64_t steps) {
  RankState& state = ranks_[rank];
  if (wait.kind == WaitState::Kind::launch) {
    // Of a send and its receive, only the later one is held back. That keeps the data from moving.
    const OpenCall* const call = find(rank, wait.call);
    if (call == nullptr || is_transfer(wait.operation)) return kNoCall;
    const Match& match = *call->match;
    const bool may_pass =
        may_be_complete(match, match.arrivals.size()) && only_departed(absent(match));
    return may_pass ? kNoCall : wait.call;
  }
  if (state.steps_done < steps) return state.backlog.front().call;
  const uint64_t end = std::min(wait.call, state.first_call + state.calls.size());
  uint64_t& index = state.first_gated;
  for (index = std::max(index, state.first_call); index < end; ++index) {
    const OpenCall* const call = find(rank, index);
    if (call == nullptr || !call->gated) continue;
    if (!may_be_complete(*call->match, call->match->reached) ||
        !only_departed(unreached(rank, index))) {
      return index;
    }
  }
  return kNoCall;
}

void Matcher::skip_verification(ProcessId rank, uint64_t below) {
  ranks_[rank].first_gated = std::max(ranks_[rank].first_gated, below);
}

std::vector<Rank> Matcher::unreached(ProcessId rank, uint64_t index) const {
  const OpenCall* const call = find(rank, index);
  if (call == nullptr) return {};
  const Match& match = *call->match;
  if (!is_transfer(match.first.operation)) {
    const Rank source = call->needs == Needs::source ? call->peer : kAnyMember;
    return behind(*match.group, match.group->reached, match.first.number, source);
  }
  if (match.arrivals.size() == 1) return absent(match);
  const Match::Arrival& other = match.arrivals[1 - call->arrival];
  return other.reached ? std::vector<Rank>() : std::vector<Rank>{other.rank};
}

std::vector<Rank> Matcher::absent(ProcessId rank, const WaitState& wait) const {
  const auto found = ranks_[rank].groups.find(wait.group);
  if (found == ranks_[rank].groups.end()) return {};
  const GroupState& group = *found->second.group;
  if (!is_transfer(wait.operation)) {
    const bool has_root_only = has_source(wait.operation) && wait.kind == WaitState::Kind::backend;
    return behind(group, group.made, wait.number, has_root_only ? wait.peer : kAnyMember);
  }
  if (static_cast<size_t>(wait.peer) >= group.members.size()) {
    std::vector<Rank> others = group.members;
    std::erase(others, rank);
    return others;
  }
  if (!pairs_transfers_) return {group.members[wait.peer]};
  const OpenCall* const call = find(rank, wait.call);
  return call != nullptr ? absent(*call->match) : std::vector<Rank>();
}

std::vector<Rank> Matcher::absent(const Match& match) const {
  if (match.retired || match.arrivals.size() == match.size) return {};
  const GroupState& group = *match.group;
  if (is_transfer(match.first.operation)) return {group.members[match.first.peer]};
  return behind(group, group.made, match.first.number, kAnyMember);
}

uint64_t Matcher::calls_due(ProcessId late, ProcessId rank, uint64_t index) const {
  const RankState& state = ranks_[late];
  const uint64_t known = state.first_call + state.calls.size();
  const OpenCall* const call = find(rank, index);
  if (call == nullptr || is_transfer(call->match->first.operation)) return known + 1;
  const GroupState& group = *call->match->group;
  const auto place = state.groups.find(group.id);
  const int64_t made = place != state.groups.end() ? group.made[place->second.member] : INT64_MAX;
  return known + std::max<int64_t>(ranks_[rank].groups.at(group.id).last_gated - made, 1);
}

}  // namespace plait::guard
