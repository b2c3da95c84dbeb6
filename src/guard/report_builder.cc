// Asks the ranks of a finding to describe their calls. Only hashes reach the coordinator otherwise.

#include "guard/report_builder.h"

#include <algorithm>
#include <utility>

namespace plait::guard {
namespace {

// How long the report waits for members that have not made the call, and then for the answers.
constexpr Duration kArrivalWait = 2 * kTick;
constexpr Duration kAnswerWait = std::chrono::seconds(1);

}  // namespace

ReportBuilder::ReportBuilder(Messenger& messenger, std::shared_ptr<Match> match)
    : messenger_(messenger),
      deadline_(messenger.loop().now() + kArrivalWait),
      match_(std::move(match)) {
  const GroupState& group = *match_->group;
  difference_.emplace(describe_group(group.name, group.members), group.members,
                      is_transfer(match_->first.operation), match_->first.number,
                      // The calls that are still open will be compared singly, or have been.
                      group.compared < group.retired ? group.compared + 1 : match_->first.number);
}

ReportBuilder::ReportBuilder(Messenger& messenger, std::vector<Rank> cycle,
                             const std::vector<uint64_t>& calls)
    : messenger_(messenger),
      deadline_(messenger.loop().now() + kAnswerWait),
      cycle_(std::move(cycle)) {
  for (size_t i = 0; i < std::min(cycle_.size(), kListedWaits); ++i) ask(cycle_[i], calls[i]);
}

void ReportBuilder::ask(ProcessId rank, uint64_t call) {
  descriptions_[rank] = {.call = call};
  if (!has_rank(unanswered_, rank)) unanswered_.push_back(rank);
  send(messenger_, rank, Subject::query, Writer().put(call));
}

void ReportBuilder::on_description(ProcessId sender, Description description) {
  const auto found = descriptions_.find(sender);
  if (found == descriptions_.end() || found->second.call != description.call) return;
  found->second = std::move(description);
  std::erase(unanswered_, sender);
}

std::optional<Failure> ReportBuilder::poll() {
  const Time now = messenger_.loop().now();
  if (match_) {
    if (match_->arrivals.size() < match_->size && now < deadline_) return std::nullopt;
    for (const Match::Arrival& arrival : match_->arrivals) ask(arrival.rank, arrival.call);
    for (const Rank member : difference_->members) {
      if (!descriptions_.contains(member)) difference_->absent.push_back(member);
    }
    std::ranges::sort(difference_->absent);
    match_.reset();
    deadline_ = now + kAnswerWait;
  }
  const auto has_departed = [this](Rank rank) { return messenger_.roster().has_departed(rank); };
  if (!std::ranges::all_of(unanswered_, has_departed) && now < deadline_) return std::nullopt;
  return difference_ ? report_difference(*difference_, descriptions_)
                     : report_cycle(cycle_, descriptions_);
}

}  // namespace plait::guard
