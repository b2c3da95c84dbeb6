#pragma once

#include <map>
#include <string>
#include <vector>

#include "guard/messages.h"

// Words the coordinator's findings from the ranks' descriptions of their calls. No state.

namespace plait::guard {

using Descriptions = std::map<Rank, Description>;

// Calls that belong together but differ.
struct Difference {
  std::string group;  // As describe_group() gives it.
  std::vector<Rank> members;
  bool is_transfer;
  int64_t number;        // Of the collective.
  int64_t first_number;  // The collectives from this one on have not been compared singly.
  std::vector<Rank> absent = {};
};

Failure report_difference(const Difference& difference, const Descriptions& calls);

// Each rank of `cycle` waits for the next. `calls` need only have the first kListedWaits of them.
inline constexpr size_t kListedWaits = 16;
Failure report_cycle(const std::vector<Rank>& cycle, const Descriptions& calls);

// Prints a report to standard error as one piece.
void print_report(std::string_view report);

}  // namespace plait::guard
