// Finds the rank at the end of a chain of waits, so that a warning or a timeout can name it. In a
// probe, this rank asks each rank that it waits for: whom do you wait for? It then asks the ranks
// that the answers name. Callers hold the event loop's lock.

#include "cluster/liveness/wait_probe.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/text.h"

namespace plait {
namespace {

// Each question may open a connection. So one probe asks at most this many ranks, and at most as
// many again that their answers name. The next probe begins with the ranks that were passed over.
constexpr size_t kMaxAsked = 16;
constexpr size_t kMaxRanksInAnswer = 64;
constexpr size_t kMaxTitleBytes = 600;
constexpr size_t kStepsInText = 4;  // How many waits of a chain the text spells out.
// An answer still counts this long after it came, since the wait in it may have just timed out.
constexpr Duration kAnswerLifetime = std::chrono::seconds(1);
// A rank that has only just begun to wait is itself the cause. That is one that has waited less
// than this, and also less than a quarter of the asker's wait.
constexpr Seconds kLongWait{1};

}  // namespace

WaitProbe::WaitProbe(Messenger& messenger) : messenger_(messenger) {
  messenger_.mailboxes().attach(kProbeGroup, *this);
  messenger_.loop().pending().set_peers(this);
}

WaitProbe::~WaitProbe() { messenger_.loop().pending().set_peers(nullptr); }

std::string WaitProbe::describe(std::span<const Rank> ranks) const {
  return messenger_.roster().empty() ? describe_ranks(ranks) : messenger_.roster().describe(ranks);
}

void WaitProbe::probe(std::span<const Rank> ranks) {
  if (!world_formed_) return;
  const Time now = messenger_.loop().now();
  std::erase_if(answers_,
                [&](const auto& at) { return now - at.second.received > kAnswerLifetime; });
  std::erase_if(asked_at_, [&](const auto& at) { return now - at.second > kAnswerLifetime; });
  probed_at_ = now;
  follow_ups_ = 0;
  ask({ranks.begin(), ranks.end()}, kMaxAsked);
}

size_t WaitProbe::ask(std::vector<Rank> ranks, size_t limit) {
  const auto last_asked = [this](ProcessId rank) {
    const auto found = asked_at_.find(rank);
    return found == asked_at_.end() ? Time::min() : found->second;
  };
  std::ranges::sort(ranks, {}, [&](ProcessId rank) { return std::pair(last_asked(rank), rank); });
  size_t asked = 0;
  for (const ProcessId rank : ranks) {
    if (asked == limit) break;
    if (rank == messenger_.rank() || last_asked(rank) == probed_at_) continue;
    asked_at_[rank] = probed_at_;
    ++asked;
    // A rank that reads nothing must not make this rank's queue grow.
    if (messenger_.roster().has_departed(rank) || !messenger_.has_room(rank, 0)) continue;
    messenger_.send(rank, kProbeGroup, MessageKind::probe, Urgency::urgent);
  }
  return asked;
}

void WaitProbe::answer(ProcessId asker) {
  Loop& loop = messenger_.loop();
  auto wait = loop.pending().blocked_on();
  if (!wait) return;
  std::vector<Rank>& missing = wait->report.missing;
  missing.resize(std::min(missing.size(), kMaxRanksInAnswer));
  Writer body;
  body.put(wait->operation->waited(loop.now()).count()).put_list(missing);
  body.put_text(shorten(wait->report.title(), kMaxTitleBytes));
  messenger_.send(asker, kProbeGroup, MessageKind::stragglers, Urgency::urgent, body.bytes());
}

void WaitProbe::on_message(ProcessId sender, MessageKind kind, Reader& body) {
  if (kind == MessageKind::probe) return answer(sender);
  Reader::require(kind == MessageKind::stragglers);
  const Answer reply{messenger_.loop().now(), Seconds(body.get<double>()), body.get_list<Rank>(),
                     body.get_text()};
  messenger_.roster().require_ranks(reply.missing);
  answers_[sender] = reply;
  follow_ups_ += ask(reply.missing, kMaxAsked - follow_ups_);
}

std::optional<PendingOperations::RootCause> WaitProbe::root_cause(std::span<const Rank> missing,
                                                                  Seconds waited) const {
  const Time now = messenger_.loop().now();
  PendingOperations::RootCause cause;
  size_t steps = 0;
  std::vector<Rank> reached(missing.begin(), missing.end());
  for (size_t next = 0; next < reached.size(); ++next) {  // A breadth-first search: it grows.
    const ProcessId rank = reached[next];
    const auto found = answers_.find(rank);
    if (found == answers_.end() || now - found->second.received > kAnswerLifetime ||
        found->second.waited < std::min(waited / 4, kLongWait)) {
      cause.ranks.push_back(rank);
      continue;
    }
    const Answer& reply = found->second;
    if (steps++ < kStepsInText) {
      cause.chain += str_format("; rank {} waits for {} in {}", rank, describe_ranks(reply.missing),
                                reply.title);
    }
    for (const ProcessId other : reply.missing) {
      if (other != messenger_.rank() && !has_rank(reached, other)) reached.push_back(other);
    }
  }
  if (steps == 0) return std::nullopt;
  // Nothing is known of a rank that was not asked. It is blamed only if no other can be.
  const auto was_asked = [this](ProcessId rank) { return asked_at_.contains(rank); };
  if (std::ranges::any_of(cause.ranks, was_asked)) {
    std::erase_if(cause.ranks, std::not_fn(was_asked));
  }
  std::ranges::sort(cause.ranks);
  return cause;
}

}  // namespace plait
