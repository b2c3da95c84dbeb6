#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "guard/matcher.h"
#include "guard/report.h"

namespace plait::guard {

// Fetches the details of one finding from the ranks, and words it. The event loop's lock guards it.
class ReportBuilder {
 public:
  // Both constructors borrow `messenger`. This one is for calls that differ. It first gives the
  // other members a moment to make the call.
  ReportBuilder(Messenger& messenger, std::shared_ptr<Match> match);
  // For a deadlock. `calls` has the index of the call in which each rank of `cycle` waits.
  ReportBuilder(Messenger& messenger, std::vector<Rank> cycle, const std::vector<uint64_t>& calls);

  void on_description(ProcessId sender, Description description);
  // The finding, once all have answered or the time is up.
  std::optional<Failure> poll();

 private:
  void ask(ProcessId rank, uint64_t call);

  Messenger& messenger_;
  Time deadline_;
  std::shared_ptr<Match> match_;  // Null once the ranks have been asked.
  std::optional<Difference> difference_;
  std::vector<Rank> cycle_;
  Descriptions descriptions_;
  std::vector<Rank> unanswered_;
};

}  // namespace plait::guard
