// Words a mismatch, in the form of Plait's own, and a cycle of waits. No state.

#include "guard/report.h"

#include <algorithm>
#include <cstdio>
#include <ranges>
#include <set>

#include "base/variants.h"
#include "group/mismatched_parts.h"

namespace plait::guard {
namespace {

std::string text_of(const Description& call) {
  return call.text.empty() ? "a call that it could not describe" : call.text;
}

// The first few parts whose sender and receiver differ in size.
std::string list_mismatched_parts(const std::vector<Rank>& members, const Descriptions& calls) {
  std::vector<const Description*> by_member;
  for (const Rank rank : members) {
    const auto found = calls.find(rank);
    const bool has_parts = found != calls.end() && found->second.sends.size() == members.size() &&
                           found->second.receives.size() == members.size();
    by_member.push_back(has_parts ? &found->second : nullptr);
  }
  MismatchedParts parts;
  for (size_t from = 0; from < members.size(); ++from) {
    for (size_t to = 0; to < members.size() && by_member[from] != nullptr; ++to) {
      if (by_member[to] == nullptr) continue;
      parts.compare(members[from], members[to], by_member[from]->sends[to],
                    by_member[to]->receives[from]);
    }
  }
  return parts.describe();
}

// A rank has probably skipped a call if its own is the one that follows another rank's, and if its
// own does not usually come at this point.
std::string guess_skipped_call(const Descriptions& calls) {
  std::map<uint64_t, const Description*> by_successor;
  for (const auto& [rank, call] : calls) {
    if (call.successor != 0 && call.successor != call.identity)
      by_successor[call.successor] = &call;
  }
  std::vector<Rank> ahead;
  const Description* skipped = nullptr;
  for (const auto& [rank, call] : calls) {
    const auto found = by_successor.find(call.identity);
    if (found == by_successor.end() || call.is_usual) continue;
    if (skipped != nullptr && skipped != found->second) return {};
    skipped = found->second;
    ahead.push_back(rank);
  }
  if (ahead.empty()) return {};
  return str_format("\n  {} may have skipped {}", describe_ranks(ahead), skipped->text);
}

// Says what differs where the list of calls does not show it.
std::string find_hidden_difference(const Difference& difference, const Descriptions& calls) {
  std::set<uint64_t> shapes;
  std::set<uint64_t> identities;
  std::set<std::string_view> texts;
  for (const auto& [rank, call] : calls) {
    if (call.text.empty()) return {};
    shapes.insert(call.shape);
    identities.insert(call.identity);
    texts.insert(call.text);
  }
  if (shapes.size() > 1) {
    return texts.size() == 1 ? "\n  the single tensors differ in type or size" : "";
  }
  if (std::string parts = list_mismatched_parts(difference.members, calls); !parts.empty()) {
    return parts;
  }
  if (difference.first_number < difference.number) {
    return str_format(
        "\n  the difference may be in any collective from #{} on, since a rank was too far ahead "
        "for them to be compared singly",
        difference.first_number);
  }
  return identities.size() > 1 ? "\n  only the lines differ (PLAIT_CHECK_CALL_SITES=1)" : "";
}

}  // namespace

Failure report_difference(const Difference& difference, const Descriptions& calls) {
  Variants variants;
  for (const auto& [rank, call] : calls) variants.add(rank, text_of(call), call.shape);
  if (difference.is_transfer) {
    return {Failure::Kind::mismatch, str_format("a send does not fit its receive in {}{}",
                                                difference.group, variants.describe("calls"))};
  }
  std::string text = str_format("ranks disagree on collective #{} of {}{}", difference.number,
                                difference.group, variants.describe("calls"));
  if (!difference.absent.empty()) {
    text += str_format("\n  {}: not there yet", describe_ranks(difference.absent));
  }
  text += find_hidden_difference(difference, calls) + guess_skipped_call(calls);
  if (!calls.empty() && !calls.begin()->second.previous.empty()) {
    text += "\n  the call before was " + calls.begin()->second.previous;
  }
  return {Failure::Kind::mismatch, std::move(text)};
}

Failure report_cycle(const std::vector<Rank>& cycle, const Descriptions& calls) {
  std::string text = "ranks wait for one another";
  std::vector<Rank> senders;
  for (size_t i = 0; i < std::min(cycle.size(), kListedWaits); ++i) {
    const Description& call = calls.at(cycle[i]);
    text += str_format("\n  rank {} waits for rank {} in {}{}{}", cycle[i],
                       cycle[(i + 1) % cycle.size()], text_of(call), call.place.empty() ? "" : ", ",
                       call.place);
    if (call.text.starts_with("send(")) senders.push_back(cycle[i]);
  }
  if (cycle.size() > kListedWaits) {
    text += str_format("\n  and so on through {} more ranks, back to rank {}",
                       cycle.size() - kListedWaits, cycle[0]);
  }
  std::ranges::sort(senders);
  if (!senders.empty()) text += "\n  no receive fits the send of " + describe_ranks(senders);
  return {Failure::Kind::mismatch, std::move(text), cycle};
}

void print_report(std::string_view report) {
  const std::string line = str_format("plait: {}\n", report);
  (void)std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace plait::guard
