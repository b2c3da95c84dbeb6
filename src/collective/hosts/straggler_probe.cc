// Finds the members (stragglers) that hold up a collective between hosts. On a tick (the event
// loop's periodic timer), a waiting member sends a round of `probe` messages to those that it waits
// for. Each answers with itself if it is late, or with the members that hold it up in turn. Callers
// hold the event loop's lock, which guards all state.

#include "collective/hosts/straggler_probe.h"

#include <algorithm>

namespace plait {
namespace {

// A round of probes goes out at each of a call's first ticks, and then less often.
constexpr int kEagerTicks = 20;
constexpr int kTicksBetweenRounds = 5;
// A member that has left this many rounds unanswered counts as silent.
constexpr int kRoundsToAnswer = 3;
constexpr int kTicksToGoQuiet = 10;
constexpr size_t kMaxStragglers = 2048;

}  // namespace

void StragglerProbe::begin(const Fingerprint& fingerprint, uint64_t count) {
  ++calls_;
  running_ = true;
  fingerprint_ = fingerprint;
  count_ = count;
  ticks_ = 0;
  answers_.clear();
}

void StragglerProbe::tick(const std::vector<Rank>& awaited) {
  ++ticks_;
  if (!running_ || (ticks_ > kEagerTicks && ticks_ % kTicksBetweenRounds != 0)) return;
  ++rounds_;
  for (const MemberIndex member : awaited) {
    // Probes to a member that reads nothing must not pile up in this member's queue.
    if (!channel_.has_room(member, sizeof(Head))) continue;
    channel_.send(member, MessageKind::probe, Urgency::urgent, bytes_of(Head{order_, calls_}));
  }
}

void StragglerProbe::on_message(MemberIndex member, MessageKind kind, Reader& body,
                                const std::vector<Rank>& awaited) {
  const auto call = body.get<uint64_t>();
  if (kind == MessageKind::stragglers) {
    auto found = body.get_list<Straggler>();
    Reader::require(std::ranges::all_of(found, [&](const Straggler& straggler) {
      return straggler.member >= 0 && straggler.member < channel_.size();
    }));
    if (call == calls_) answers_[member] = {rounds_, std::move(found)};
    return;
  }
  latest_asked_ = std::max(latest_asked_, call);
  std::vector<Straggler> found;
  if (calls_ == 0) {
    found = {{channel_.self(), Straggler::State::before_first_call}};
  } else if (calls_ < call) {
    found = {{channel_.self(), Straggler::State::after_call, fingerprint_, /*unused=*/0, count_}};
  }
  // This member may be late only because it waits itself, in that call or an earlier one.
  if (running_ && calls_ <= call) found = stragglers(awaited);
  channel_.send(member, MessageKind::stragglers, Urgency::lazy, bytes_of(Head{order_, call}),
                Writer().put_list(found).bytes());
}

bool StragglerProbe::is_silent(MemberIndex member) const {
  const auto answer = answers_.find(member);
  return answer == answers_.end() || rounds_ - answer->second.round >= kRoundsToAnswer;
}

bool StragglerProbe::has_gone_quiet(const std::vector<Rank>& awaited) const {
  return ticks_ > kTicksToGoQuiet &&
         std::ranges::any_of(awaited, [&](MemberIndex member) { return is_silent(member); });
}

std::vector<Straggler> StragglerProbe::stragglers(const std::vector<Rank>& awaited) const {
  std::map<Rank, Straggler> found;
  for (const MemberIndex member : awaited) {
    if (is_silent(member)) {
      found.try_emplace(member, Straggler{member});
      continue;
    }
    for (const Straggler& straggler : answers_.at(member).stragglers) {
      found.try_emplace(straggler.member, straggler);
    }
  }
  std::vector<Straggler> list;
  for (const auto& [member, straggler] : found) {
    if (member != channel_.self() && list.size() < kMaxStragglers) list.push_back(straggler);
  }
  return list;
}

}  // namespace plait
