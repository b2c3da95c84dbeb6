#pragma once

#include <map>
#include <string>
#include <vector>

#include "guard/matcher.h"

namespace plait::guard {

// Finds a rank that keeps making a group's collectives after all the others. A call's "lead" is the
// time between its last two arrivals. One thread uses it at a time.
class StragglerDetector {
 public:
  // It looks for stragglers once in each `period`.
  StragglerDetector(Seconds period, Time now) : period_(period), start_(now) {}

  // All members have made that collective, and its times are those of one clock.
  void add(const Match& match);
  // The warnings that are due. A rank is named again only if its lead has doubled.
  std::vector<std::string> take_warnings(const Roster& roster, Time now);

 private:
  struct Leads {
    int count = 0;
    Duration sum{};
  };
  // One group's calls whose lead is long enough to count.
  struct GroupLeads {
    std::string title;
    int count = 0;
    Duration sum{};
    std::map<Rank, Leads> by_last_rank;
  };

  const Seconds period_;
  Time start_;
  std::map<uint64_t, GroupLeads> groups_;  // By group.
  std::map<Rank, Duration> reported_;      // Mean leads.
};

}  // namespace plait::guard
