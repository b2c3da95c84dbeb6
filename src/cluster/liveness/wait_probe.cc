#include "cluster/wait_probe.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/text.h"

namespace plait {
namespace {

// Each question may open a connection, so one probe asks only so many ranks, and as many more
// that their answers name. The next probe begins with those that this one has passed over.
constexpr size_t kMaxAsked = 16;
constexpr size_t kMaxRanksInAnswer = 64;
constexpr size_t kMaxTitleBytes = 300;
constexpr size_t kLinksInText = 4;
// An answer still counts this long after it came, since the wait in it may have just timed out.
constexpr Duration kAnswerLife = std::chrono::seconds(1);
// A shorter wait explains nothing, unless the asker's own is short too.
constexpr Seconds kLongWait{1};

bool is_listed(const std::vector<Rank>& ranks, Rank rank) {
  return std::ranges::find(ranks, rank) != ranks.end();
}

}  // namespace

WaitProbe::WaitProbe(Messenger& messenger) : messenger_(messenger) {
  messenger_.attach(kProbeGroup, *this);
  messenger_.loop().pending().set_peers(this);
}

WaitProbe::~WaitProbe() { messenger_.loop().pending().set_peers(nullptr); }

std::string WaitProbe::describe(std::span<const Rank> ranks) const {
  return messenger_.roster().empty() ? describe_ranks(ranks) : messenger_.describe(ranks);
}

void WaitProbe::probe(std::span<const Rank> ranks) {
  if (!world_formed_) return;
  const Time now = messenger_.loop().now();
  std::erase_if(answers_, [&](const auto& at) { return now - at.second.received > kAnswerLife; });
  std::erase_if(asked_at_, [&](const auto& at) { return now - at.second > kAnswerLife; });
  probed_at_ = now;
  follow_ups_ = 0;
  ask({ranks.begin(), ranks.end()}, kMaxAsked);
}

size_t WaitProbe::ask(std::vector<Rank> ranks, size_t limit) {
  const auto last_asked = [this](Rank rank) {
    const auto found = asked_at_.find(rank);
    return found == asked_at_.end() ? Time::min() : found->second;
  };
  std::ranges::sort(ranks, {}, [&](Rank rank) { return std::pair(last_asked(rank), rank); });
  size_t asked = 0;
  for (const Rank rank : ranks) {
    if (asked == limit) break;
    if (rank == messenger_.rank() || last_asked(rank) == probed_at_) continue;
    asked_at_[rank] = probed_at_;
    ++asked;
    // A rank that reads nothing must not make this rank's queue grow.
    if (messenger_.departure(rank) != nullptr || !messenger_.has_room(rank, 0)) continue;
    messenger_.send(rank, kProbeGroup, MessageKind::inquiry, Urgency::urgent);
  }
  return asked;
}

void WaitProbe::answer(Rank asker) {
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

void WaitProbe::on_message(Rank sender, MessageKind kind, Reader& body) {
  if (kind == MessageKind::inquiry) return answer(sender);
  Reader::require(kind == MessageKind::stragglers);
  const Answer heard{messenger_.loop().now(), Seconds(body.get<double>()), body.get_list<Rank>(),
                     body.get_text()};
  messenger_.require_ranks(heard.missing);
  answers_[sender] = heard;
  follow_ups_ += ask(heard.missing, kMaxAsked - follow_ups_);
}

std::optional<PendingOperations::RootCause> WaitProbe::root_cause(std::span<const Rank> missing,
                                                                  Seconds waited) const {
  const Time now = messenger_.loop().now();
  PendingOperations::RootCause cause;
  size_t links = 0;
  std::vector<Rank> reached(missing.begin(), missing.end());
  for (size_t next = 0; next < reached.size(); ++next) {  // It grows.
    const Rank rank = reached[next];
    const auto found = answers_.find(rank);
    if (found == answers_.end() || now - found->second.received > kAnswerLife ||
        found->second.waited < std::min(waited / 4, kLongWait)) {
      cause.ranks.push_back(rank);
      continue;
    }
    const Answer& heard = found->second;
    if (links++ < kLinksInText) {
      cause.chain += concat("; rank ", rank, " waits for ", describe_ranks(heard.missing), " in ",
                            heard.title);
    }
    for (const Rank other : heard.missing) {
      if (other != messenger_.rank() && !is_listed(reached, other)) reached.push_back(other);
    }
  }
  if (links == 0) return std::nullopt;
  // Nothing is known of a rank that was not asked. It is blamed only if no other can be.
  const auto was_asked = [this](Rank rank) { return asked_at_.contains(rank); };
  if (std::ranges::any_of(cause.ranks, was_asked))
    std::erase_if(cause.ranks, std::not_fn(was_asked));
  std::ranges::sort(cause.ranks);
  return cause;
}

}  // namespace plait
