// The coordinator's side of the guard's protocol. A batch is handled as it comes, so a verification
// ends without waiting for a tick. Stalls, deadlocks and stragglers are looked for on each tick.

#include "guard/coordinator.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"

namespace plait::guard {
namespace {

// Ranks report their waits at different moments, so a cycle younger than this may not be real.
constexpr Duration kDeadlockAge = 2 * kTick;
// Clocks drift apart by less than one part in this many.
constexpr int kClockDrift = 5000;

bool is_guard_wait(const WaitState& wait) { return wait.kind != WaitState::Kind::backend; }

}  // namespace

Coordinator::Coordinator(Messenger& messenger, const Policy& policy)
    : messenger_(messenger),
      policy_(policy),
      matcher_(messenger.roster().size(), /*pairs_transfers=*/messenger.rank() == 0, *this),
      stragglers_(policy.straggler_period, messenger.loop().now()),
      peers_(messenger.roster().size()) {
  for (const Rank rank : messenger.roster().ranks()) {
    if (messenger.roster().has_departed(rank)) matcher_.depart(rank);
  }
}

void Coordinator::on_message(ProcessId sender, Subject subject, Reader& body) {
  if (has_ended_) return;
  if (subject == Subject::declaration) {
    matcher_.declare(sender, Declaration::read(body, messenger_.roster()));
    advance();
  } else if (subject == Subject::batch) {
    on_batch(sender, Batch::read(body));
  } else {
    const Description description = Description::read(body);
    for (ReportBuilder& builder : reports_) builder.on_description(sender, description);
  }
  poll_reports();
}

void Coordinator::on_batch(ProcessId sender, Batch batch) {
  const Time now = messenger_.loop().now();
  Peer& peer = peers_[sender];
  // The batch with the shortest delay gives the best estimate of the offset.
  const Duration drift = (now - std::exchange(peer.offset_updated, now)) / kClockDrift;
  peer.clock_offset = std::min(peer.clock_offset, now - batch.sent - drift) + drift;
  for (Event& event : batch.events) {
    event.time += peer.clock_offset;
    matcher_.apply(sender, event);
  }
  std::vector<KnownWait> waits;
  for (const WaitState& state : batch.waits) {
    const auto known = std::ranges::find(peer.waits, state.id,
                                         [](const KnownWait& wait) { return wait.state.id; });
    waits.push_back(known != peer.waits.end() ? *known
                                              : KnownWait{{}, matcher_.steps(sender), now});
    waits.back().state = state;
  }
  peer.waits = std::move(waits);
  peer.device_stuck = batch.device_stuck;
  peer.polled_for = kNoCall;
  const Rank waiter = std::exchange(peer.wanted_by, -1);
  advance(waiter >= 0 ? std::vector<Rank>{sender, waiter} : std::vector<Rank>{sender});
}

void Coordinator::on_departures(std::span<const Rank> ranks) {
  if (has_ended_) return;
  for (const Rank rank : ranks) {
    matcher_.depart(rank);
    peers_[rank] = {};
  }
  advance();
  poll_reports();
}

void Coordinator::on_difference(const std::shared_ptr<Match>& match) {
  if (reports_.empty() || policy_.mode == Mode::warn) reports_.emplace_back(messenger_, match);
  poll_ranks(matcher_.absent(*match));
}

void Coordinator::on_lost_track() {
  policy_.warn(
      "the guard no longer compares sends with receives: a backend refused one, or too many were "
      "open at once");
}

void Coordinator::advance(std::vector<Rank> also) {
  for (const Rank rank : matcher_.advance()) {
    if (!has_rank(also, rank)) serve_waits(rank);
  }
  for (const Rank rank : also) serve_waits(rank);
}

// Ends the rank's verifications that may end, and fetches the events that the others need. None
// ends while a difference is being looked into.
void Coordinator::serve_waits(ProcessId rank) {
  if (!reports_.empty()) return;
  for (KnownWait& wait : peers_[rank].waits) {
    if (!is_guard_wait(wait.state) || wait.passed) continue;
    const uint64_t awaited = matcher_.awaited_call(rank, wait.state, wait.steps);
    if (awaited == kNoCall) {
      pass(rank, wait);
    } else {
      poll_ranks(matcher_.unreached(rank, awaited), rank, rank, awaited);
    }
  }
}

void Coordinator::pass(ProcessId rank, KnownWait& wait) {
  wait.passed = true;
  peers_[rank].progress.passed = {wait.state.id};
  send_progress(rank);
}

// Asks `ranks` for the events that `call` of `rank` needs. Each is told how many calls that takes,
// so that it need not send them singly. If `waiter` is a rank, the ranks that those depend on are
// asked too, and the waits of `waiter` are looked at again when they answer.
void Coordinator::poll_ranks(const std::vector<Rank>& ranks, Rank waiter, ProcessId rank,
                             uint64_t call) {
  const auto is_held = [](const KnownWait& wait) {
    return is_guard_wait(wait.state) && !wait.passed;
  };
  for (const Rank late : ranks) {
    Peer& peer = peers_[late];
    const uint64_t due = matcher_.calls_due(late, rank, call);
    // A rank in one of the guard's waits has already sent all its events.
    if (due < peer.polled_for && std::ranges::none_of(peer.waits, is_held)) {
      peer.polled_for = due;
      send(messenger_, late, Subject::poll, Writer().put(due));
    }
    if (waiter < 0 || std::exchange(peer.wanted_by, waiter) >= 0) continue;
    if (const auto dependency = matcher_.unmet_dependency(late)) {
      poll_ranks(matcher_.unreached(late, dependency->call), waiter, late, dependency->call);
    }
  }
}

void Coordinator::send_progress(ProcessId rank) {
  Progress& progress = peers_[rank].progress;
  // A new coordinator must be sent the calls of a finding that has not been reported.
  if (reports_.empty()) progress.settled = matcher_.settled(rank);
  send(messenger_, rank, Subject::progress, to_wire(progress));
  progress.passed.clear();
}

void Coordinator::poll_reports() {
  if (reports_.empty()) return;
  reports_.remove_if([this](ReportBuilder& builder) {
    const std::optional<Failure> finding = builder.poll();
    if (!finding) return false;
    policy_.report(finding->text);
    const Writer body = to_wire(*finding);
    for (const Rank rank : messenger_.roster().ranks())
      send(messenger_, rank, Subject::finding, body);
    has_ended_ = policy_.mode != Mode::warn;
    return true;
  });
  if (reports_.empty() && !has_ended_) advance(messenger_.roster().ranks());
}

void Coordinator::tick(Time now) {
  poll_reports();
  if (has_ended_ || !reports_.empty()) return;
  watch_stalls(now);
  for (const std::string& warning : stragglers_.take_warnings(messenger_.roster(), now)) {
    policy_.warn(warning);
  }
}

// Sets `blocked_on`, whose stall comes first in the result.
std::vector<Stall> Coordinator::find_stalls(ProcessId rank, Time now, BlockedOn& blocked_on) {
  using enum BlockedOn::Kind;
  Peer& peer = peers_[rank];
  std::vector<Stall> stalls;
  const std::optional<Matcher::Dependency> dependency = matcher_.unmet_dependency(rank);
  const uint64_t blocked_call = dependency ? dependency->call : kNoCall;
  if (std::exchange(peer.unmet_call, blocked_call) == blocked_call && dependency) {
    blocked_on = {dependency->on_device ? device : returned, kDeviceWait, blocked_call};
    stalls.push_back({kDeviceWait, blocked_call, matcher_.unreached(rank, blocked_call)});
  }
  for (const KnownWait& wait : peer.waits) {
    const WaitState& state = wait.state;
    if (wait.passed || (is_guard_wait(state) && now - wait.since < kTick)) continue;
    Stall stall{state.id, state.call, {}};
    if (state.kind == WaitState::Kind::verification) {
      stall.call = matcher_.awaited_call(rank, state, wait.steps);
      stall.missing = matcher_.unreached(rank, stall.call);
    } else {
      stall.missing = matcher_.absent(rank, state);
    }
    const bool leads =
        blocked_on.kind == none ||
        (blocked_on.kind == backend && (is_guard_wait(state) || stalls[0].missing.empty()));
    if (leads) blocked_on = {is_guard_wait(state) ? guard : backend, state.id, stall.call};
    stalls.insert(leads ? stalls.begin() : stalls.end(), std::move(stall));
  }
  return stalls;
}

void Coordinator::watch_stalls(Time now) {
  const std::vector<Rank> ranks = messenger_.roster().ranks();
  std::vector<std::vector<Stall>> stalls(ranks.size());
  std::vector<Time> deadlocked_since(ranks.size(), now);
  WaitGraph graph(ranks.size());
  for (const Rank rank : ranks) {
    if (messenger_.roster().has_departed(rank)) continue;
    Peer& peer = peers_[rank];
    BlockedOn blocked_on;
    stalls[rank] = find_stalls(rank, now, blocked_on);
    const Time since = std::exchange(peer.deadlocked_since, kNever);
    if (std::exchange(peer.blocked_on, blocked_on) == blocked_on) {
      deadlocked_since[rank] = std::min(since, now);
    }
    if (stalls[rank].empty()) continue;
    graph[rank] = stalls[rank].front().missing;
    poll_ranks(graph[rank]);
    if (blocked_on.kind == BlockedOn::Kind::returned) stalls[rank].erase(stalls[rank].begin());
  }

  for (const Deadlock& deadlock : find_deadlocks(graph)) {
    Time since = Time::min();
    for (const Rank rank : deadlock.ranks) {
      since = std::max(since, peers_[rank].deadlocked_since = deadlocked_since[rank]);
    }
    if (now - since < kDeadlockAge || release_guard_waits(deadlock)) continue;
    for (const Rank rank : deadlock.ranks) stalls[rank].front().in_cycle = true;
    report_if_stuck(deadlock, now - since);
  }
  advance();

  std::set<uint64_t> warned_of;  // One warning is enough for each set of missing ranks.
  for (const Rank rank : ranks) {
    for (Stall& stall : stalls[rank]) {
      uint64_t key = 0;
      for (const Rank missing : stall.missing) key = hash_mix(key, missing);
      stall.warns = warned_of.insert(key).second;
    }
    Progress& progress = peers_[rank].progress;
    if (stalls[rank] == progress.stalls && matcher_.settled(rank) == progress.settled) continue;
    // A rank that reads nothing must not make this rank's queue grow.
    if (rank != messenger_.rank() && !messenger_.has_room(rank, 0)) continue;
    progress.stalls = std::move(stalls[rank]);
    send_progress(rank);
  }
}

// The guard must not cause a deadlock that the program would not have had.
bool Coordinator::release_guard_waits(const Deadlock& deadlock) {
  using enum BlockedOn::Kind;
  const auto release = [this](const std::vector<Rank>& ranks, BlockedOn::Kind kind) {
    bool released = false;
    for (const Rank rank : ranks) {
      if (peers_[rank].blocked_on.kind != kind) continue;
      if (kind == returned) {
        matcher_.skip_dependency(rank);
        released = true;
        continue;
      }
      for (KnownWait& wait : peers_[rank].waits) {
        if (!is_guard_wait(wait.state) || wait.passed) continue;
        if (wait.state.kind == WaitState::Kind::verification)
          matcher_.skip_verification(rank, wait.state.call);
        pass(rank, wait);
        released = true;
      }
    }
    return released;
  };
  if (release(deadlock.cycle, returned) || release(deadlock.cycle, guard) ||
      release(deadlock.ranks, returned) || release(deadlock.ranks, guard)) {
    return true;
  }
  // A rank whose device waits could still make the call that another rank's thread waits for.
  const auto has_thread_blocked = [this](Rank rank) {
    return peers_[rank].blocked_on.kind == backend;
  };
  return std::ranges::any_of(deadlock.ranks, has_thread_blocked) && release(deadlock.ranks, device);
}

// A transfer that the matcher has not paired may be running anyway. That is so if the matcher has
// stopped pairing transfers, or if a receive from any member fits a send that is waiting.
bool Coordinator::may_be_under_way(const WaitState& wait) const {
  if (!is_transfer(wait.operation)) return false;
  if (!matcher_.pairs_transfers()) return true;
  const auto may_fit = [&](const KnownWait& other) {
    return other.state.operation == Operation::send && other.state.group == wait.group &&
           other.state.number == wait.number;
  };
  return wait.peer == kAnyMember && std::ranges::any_of(peers_, [&](const Peer& peer) {
           return std::ranges::any_of(peer.waits, may_fit);
         });
}

void Coordinator::report_if_stuck(const Deadlock& deadlock, Seconds age) {
  const auto is_stuck = [this](Rank rank) {
    const Peer& peer = peers_[rank];
    if (peer.blocked_on.kind == BlockedOn::Kind::device) return peer.device_stuck;
    return std::ranges::all_of(peer.waits, [this](const KnownWait& wait) {
      return wait.state.certain != 0 && !may_be_under_way(wait.state);
    });
  };
  Peer& first = peers_[deadlock.cycle[0]];
  if (age < policy_.grace_period || first.reported == first.blocked_on || !reports_.empty() ||
      !std::ranges::all_of(deadlock.ranks, is_stuck)) {
    return;
  }
  first.reported = first.blocked_on;
  std::vector<uint64_t> calls;
  calls.reserve(deadlock.cycle.size());
  for (const Rank rank : deadlock.cycle) calls.push_back(peers_[rank].blocked_on.call);
  reports_.emplace_back(messenger_, deadlock.cycle, calls);
}

}  // namespace plait::guard
