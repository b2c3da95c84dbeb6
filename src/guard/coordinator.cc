// The coordinator's side of the guard's protocol. A batch is handled as it comes, so a verification
// ends without waiting for a tick. Stalls, deadlocks and stragglers are looked for on each tick.

#include "guard/coordinator.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"

namespace plait::guard {
namespace {

// The waits of different ranks are reported at different moments, so a younger deadlock may be
// none.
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
    for (Inquiry& inquiry : inquiries_) inquiry.on_description(sender, description);
  }
  run_inquiries();
}

void Coordinator::on_batch(ProcessId sender, Batch batch) {
  const Time now = messenger_.loop().now();
  Peer& peer = peers_[sender];
  // The quickest batch gives the best estimate.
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
  run_inquiries();
}

void Coordinator::on_difference(const std::shared_ptr<Match>& match) {
  if (inquiries_.empty() || policy_.mode == Mode::warn) inquiries_.emplace_back(messenger_, match);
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
  if (!inquiries_.empty()) return;
  for (KnownWait& wait : peers_[rank].waits) {
    if (!is_guard_wait(wait.state) || wait.passed) continue;
    const uint64_t obstacle = matcher_.obstacle(rank, wait.state, wait.steps);
    if (obstacle == kNoCall) {
      pass(rank, wait);
    } else {
      poll_ranks(matcher_.unreached(rank, obstacle), rank, rank, obstacle);
    }
  }
}

void Coordinator::pass(ProcessId rank, KnownWait& wait) {
  wait.passed = true;
  peers_[rank].told.passed = {wait.state.id};
  tell(rank);
}

// Has those ranks send the events that the call `call` of `rank` needs, and then the ranks whose
// data they depend on. A late rank is told how many calls that takes, so that it need not send each
// singly. If `waiter` is a rank, it is served again when they answer.
void Coordinator::poll_ranks(const std::vector<Rank>& ranks, Rank waiter, ProcessId rank,
                             uint64_t call) {
  const auto is_held = [](const KnownWait& wait) {
    return is_guard_wait(wait.state) && !wait.passed;
  };
  for (const Rank late : ranks) {
    Peer& peer = peers_[late];
    const uint64_t due = matcher_.calls_due(late, rank, call);
    // A rank in one of the guard's waits has sent all.
    if (due < peer.polled_for && std::ranges::none_of(peer.waits, is_held)) {
      peer.polled_for = due;
      send(messenger_, late, Subject::poll, Writer().put(due));
    }
    if (waiter < 0 || std::exchange(peer.wanted_by, waiter) >= 0) continue;
    if (const auto blockage = matcher_.blockage(late)) {
      poll_ranks(matcher_.unreached(late, blockage->call), waiter, late, blockage->call);
    }
  }
}

void Coordinator::tell(ProcessId rank) {
  Progress& progress = peers_[rank].told;
  // A new coordinator must be sent the calls of a finding that has not been reported.
  if (inquiries_.empty()) progress.settled = matcher_.settled(rank);
  send(messenger_, rank, Subject::progress, to_wire(progress));
  progress.passed.clear();
}

void Coordinator::run_inquiries() {
  if (inquiries_.empty()) return;
  inquiries_.remove_if([this](Inquiry& inquiry) {
    const std::optional<Failure> finding = inquiry.poll();
    if (!finding) return false;
    policy_.report(finding->text);
    const Writer body = to_wire(*finding);
    for (const Rank rank : messenger_.roster().ranks())
      send(messenger_, rank, Subject::finding, body);
    has_ended_ = policy_.mode != Mode::warn;
    return true;
  });
  if (inquiries_.empty() && !has_ended_) advance(messenger_.roster().ranks());
}

void Coordinator::tick(Time now) {
  run_inquiries();
  if (has_ended_ || !inquiries_.empty()) return;
  watch_stalls(now);
  for (const std::string& warning : stragglers_.judge(messenger_.roster(), now)) {
    policy_.warn(warning);
  }
}

// The stall of `holdup` comes first.
std::vector<Stall> Coordinator::find_stalls(ProcessId rank, Time now, Holdup& holdup) {
  using enum Holdup::Kind;
  Peer& peer = peers_[rank];
  std::vector<Stall> stalls;
  const std::optional<Matcher::Blockage> blockage = matcher_.blockage(rank);
  const uint64_t blocked_call = blockage ? blockage->call : kNoCall;
  if (std::exchange(peer.blockage, blocked_call) == blocked_call && blockage) {
    holdup = {blockage->on_device ? device : returned, 0, blocked_call};
    stalls.push_back({0, blocked_call, matcher_.unreached(rank, blocked_call)});
  }
  for (const KnownWait& wait : peer.waits) {
    const WaitState& state = wait.state;
    if (wait.passed || (is_guard_wait(state) && now - wait.since < kTick)) continue;
    Stall stall{state.id, state.call, {}};
    if (state.kind == WaitState::Kind::verification) {
      stall.call = matcher_.obstacle(rank, state, wait.steps);
      stall.missing = matcher_.unreached(rank, stall.call);
    } else {
      stall.missing = matcher_.absent(rank, state);
    }
    const bool leads = holdup.kind == none || (holdup.kind == backend &&
                                               (is_guard_wait(state) || stalls[0].missing.empty()));
    if (leads) holdup = {is_guard_wait(state) ? guard : backend, state.id, stall.call};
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
    Holdup holdup;
    stalls[rank] = find_stalls(rank, now, holdup);
    const Time since = std::exchange(peer.deadlocked_since, kNever);
    if (std::exchange(peer.holdup, holdup) == holdup) deadlocked_since[rank] = std::min(since, now);
    if (stalls[rank].empty()) continue;
    graph[rank] = stalls[rank].front().missing;
    poll_ranks(graph[rank]);
    if (holdup.kind == Holdup::Kind::returned) stalls[rank].erase(stalls[rank].begin());
  }

  for (const Deadlock& deadlock : find_deadlocks(graph)) {
    Time since = Time::min();
    for (const Rank rank : deadlock.ranks) {
      since = std::max(since, peers_[rank].deadlocked_since = deadlocked_since[rank]);
    }
    if (now - since < kDeadlockAge || release_guard_waits(deadlock)) continue;
    for (const Rank rank : deadlock.ranks) stalls[rank].front().in_cycle = true;
    judge(deadlock, now - since);
  }
  advance();

  std::set<uint64_t> warned_of;  // One warning is enough for each set of missing ranks.
  for (const Rank rank : ranks) {
    for (Stall& stall : stalls[rank]) {
      uint64_t key = 0;
      for (const Rank missing : stall.missing) key = hash_mix(key, missing);
      stall.warns = warned_of.insert(key).second;
    }
    Progress& told = peers_[rank].told;
    if (stalls[rank] == told.stalls && matcher_.settled(rank) == told.settled) continue;
    // A rank that reads nothing must not make this rank's queue grow.
    if (rank != messenger_.rank() && !messenger_.has_room(rank, 0)) continue;
    told.stalls = std::move(stalls[rank]);
    tell(rank);
  }
}

// The guard must not cause a deadlock that the program would not have had.
bool Coordinator::release_guard_waits(const Deadlock& deadlock) {
  using enum Holdup::Kind;
  const auto release = [this](const std::vector<Rank>& ranks, Holdup::Kind kind) {
    bool released = false;
    for (const Rank rank : ranks) {
      if (peers_[rank].holdup.kind != kind) continue;
      if (kind == returned) {
        matcher_.skip_blockage(rank);
        released = true;
        continue;
      }
      for (KnownWait& wait : peers_[rank].waits) {
        if (!is_guard_wait(wait.state) || wait.passed) continue;
        if (wait.state.kind == WaitState::Kind::verification)
          matcher_.excuse(rank, wait.state.call);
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
  const auto has_thread_blocked = [this](Rank rank) { return peers_[rank].holdup.kind == backend; };
  return std::ranges::any_of(deadlock.ranks, has_thread_blocked) && release(deadlock.ranks, device);
}

// A send that the matcher has not paired may be under way all the same: if it pairs none, or if the
// receive is from any member.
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

void Coordinator::judge(const Deadlock& deadlock, Seconds age) {
  const auto is_stuck = [this](Rank rank) {
    const Peer& peer = peers_[rank];
    if (peer.holdup.kind == Holdup::Kind::device) return peer.device_stuck;
    return std::ranges::all_of(peer.waits, [this](const KnownWait& wait) {
      return wait.state.certain != 0 && !may_be_under_way(wait.state);
    });
  };
  Peer& first = peers_[deadlock.cycle[0]];
  if (age < policy_.patience || first.reported == first.holdup || !inquiries_.empty() ||
      !std::ranges::all_of(deadlock.ranks, is_stuck)) {
    return;
  }
  first.reported = first.holdup;
  std::vector<uint64_t> calls;
  calls.reserve(deadlock.cycle.size());
  for (const Rank rank : deadlock.cycle) calls.push_back(peers_[rank].holdup.call);
  inquiries_.emplace_back(messenger_, deadlock.cycle, calls);
}

}  // namespace plait::guard
