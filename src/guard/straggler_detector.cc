// Sums up, for each group, by how much its last rank was late, and words the warning.

#include "guard/straggler_detector.h"

#include <algorithm>
#include <utility>

namespace plait::guard {
namespace {

// A shorter lead is noise: the calls that follow a collective closely have a random last rank.
constexpr Duration kShortestLead = std::chrono::milliseconds(1);
// A rank is a straggler if its leads reach all four limits: a share of the number of its group's
// leads, a share of their sum, a number of leads, and a share of the elapsed time.
constexpr double kShareOfCount = 0.5;
constexpr double kShareOfSum = 0.8;
constexpr int kFewestLeads = 5;
constexpr double kShareOfTime = 0.05;

}  // namespace

void StragglerDetector::add(const Match& match) {
  if (match.size < 2) return;
  const auto last = std::ranges::max_element(match.arrivals, {}, &Match::Arrival::time);
  Duration lead = Duration::max();
  for (const Match::Arrival& other : match.arrivals) {
    if (&other != &*last) lead = std::min(lead, last->time - other.time);
  }
  if (lead < kShortestLead) return;
  GroupLeads& all = groups_[match.group->id];
  if (all.count++ == 0) all.title = describe_group(match.group->name, match.group->members);
  Leads& leads = all.by_last_rank[last->rank];
  ++leads.count;
  lead = std::min<Duration>(lead, std::chrono::hours(1));
  leads.sum += lead;
  all.sum += lead;
}

std::vector<std::string> StragglerDetector::take_warnings(const Roster& roster, Time now) {
  const Seconds elapsed = now - start_;
  if (elapsed < period_) return {};
  start_ = now;
  std::vector<std::string> warnings;
  for (const auto& [id, all] : std::exchange(groups_, {})) {
    for (const auto& [rank, leads] : all.by_last_rank) {
      const Duration mean = leads.sum / leads.count;
      if (leads.count < kFewestLeads || leads.count < kShareOfCount * all.count ||
          leads.sum < kShareOfSum * all.sum || leads.sum < kShareOfTime * elapsed ||
          mean < 2 * reported_[rank]) {
        continue;
      }
      reported_[rank] = mean;
      warnings.push_back(str_format(
          "{} is a straggler in {}: in {:.0f} s it came last to {} of the {} collectives that had "
          "to wait, by {:.1f} ms on average",
          roster[rank].describe(), all.title, elapsed.count(), leads.count, all.count,
          Seconds(mean).count() * 1e3));
    }
  }
  return warnings;
}

}  // namespace plait::guard
