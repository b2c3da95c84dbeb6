#include "collective/hosts/inquiry.h"

#include <algorithm>

namespace plait {
namespace {

// It asks at each of a call's first ticks, and then seldom.
constexpr int kEagerTicks = 20;
constexpr int kTicksBetweenRounds = 5;
// A member that has skipped this many rounds counts as silent.
constexpr int kRoundsToAnswer = 3;
constexpr int kTicksToGoQuiet = 10;
constexpr size_t kMaxStragglers = 2048;

}  // namespace

void Inquiry::begin(const Fingerprint& fingerprint, uint64_t count) {
  ++calls_;
  running_ = true;
  fingerprint_ = fingerprint;
  count_ = count;
  ticks_ = 0;
  answers_.clear();
}

void Inquiry::tick(const std::vector<Rank>& awaited) {
  ++ticks_;
  if (!running_ || (ticks_ > kEagerTicks && ticks_ % kTicksBetweenRounds != 0)) return;
  ++rounds_;
  for (const Rank member : awaited) {
    // One that reads nothing must not make this member's queue grow.
    if (!channel_.has_room(member, sizeof(Head))) continue;
    channel_.send(member, MessageKind::inquiry, Urgency::urgent, bytes_of(Head{lane_, calls_}));
  }
}

void Inquiry::on_message(Rank member, MessageKind kind, Reader& body,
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
    found = {{channel_.self(), Straggler::State::after_call, fingerprint_, 0, count_}};
  }
  // It may be late only because it waits itself, in an earlier call.
  if (running_ && calls_ <= call) found = stragglers(awaited);
  channel_.send(member, MessageKind::stragglers, Urgency::lazy, bytes_of(Head{lane_, call}),
                Writer().put_list(found).bytes());
}

bool Inquiry::is_silent(Rank member) const {
  const auto answer = answers_.find(member);
  return answer == answers_.end() || rounds_ - answer->second.round >= kRoundsToAnswer;
}

bool Inquiry::has_gone_quiet(const std::vector<Rank>& awaited) const {
  return ticks_ > kTicksToGoQuiet &&
         std::ranges::any_of(awaited, [&](Rank member) { return is_silent(member); });
}

std::vector<Straggler> Inquiry::stragglers(const std::vector<Rank>& awaited) const {
  std::map<Rank, Straggler> found;
  for (const Rank member : awaited) {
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
