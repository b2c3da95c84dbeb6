// Sums up, for each group, by how much its last rank was late, and words the warning.

#include "guard/stragglers.h"

#include <algorithm>
#include <utility>

namespace plait::guard {
namespace {

// A shorter lead is noise: the calls that follow a collective closely have a random last rank.
constexpr Duration kShortestLead = std::chrono::milliseconds(1);
// A straggler has these shares of the number and of the sum of the longer leads. It has this many
// of them, and they add up to this share of the time.
constexpr double kShareOfCount = 0.5;
constexpr double kShareOfSum = 0.8;
constexpr int kFewestLeads = 5;
constexpr double kShareOfTime = 0.05;

}  // namespace

void Stragglers::add(const Match& match) {
  if (match.size < 2) return;
  const auto last = std::ranges::max_element(match.arrivals, {}, &Match::Arrival::time);
  Duration lead = Duration::max();
  for (const Match::Arrival& other : match.arrivals) {
    if (&other != &*last) lead = std::min(lead, last->time - other.time);
  }
  if (lead < kShortestLead) return;
  Tally& tally = tallies_[match.group->id];
  if (tally.count++ == 0) tally.group = describe_group(match.group->name, match.group->members);
  Leads& leads = tally.by_last_rank[last->rank];
  ++leads.count;
  lead = std::min<Duration>(lead, std::chrono::hours(1));
  leads.sum += lead;
  tally.sum += lead;
}

std::vector<std::string> Stragglers::judge(const Roster& roster, Time now) {
  const Seconds elapsed = now - start_;
  if (elapsed < period_) return {};
  start_ = now;
  std::vector<std::string> warnings;
  for (const auto& [id, tally] : std::exchange(tallies_, {})) {
    for (const auto& [rank, leads] : tally.by_last_rank) {
      const Duration mean = leads.sum / leads.count;
      if (leads.count < kFewestLeads || leads.count < kShareOfCount * tally.count ||
          leads.sum < kShareOfSum * tally.sum || leads.sum < kShareOfTime * elapsed ||
          mean < 2 * reported_[rank]) {
        continue;
      }
      reported_[rank] = mean;
      warnings.push_back(str_format(
          "{} is a straggler in {}: in {:.0f} s it came last to {} of the {} collectives that had "
          "to wait, by {:.1f} ms on average",
          roster[rank].describe(), tally.group, elapsed.count(), leads.count, tally.count,
          Seconds(mean).count() * 1e3));
    }
  }
  return warnings;
}

}  // namespace plait::guard
