#include "collective/stall.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "collective/hosts/hierarchy.h"

namespace plait {
namespace {

std::vector<Straggler> find_stragglers(const Workbench& bench) {
  if (bench.hierarchy != nullptr) return bench.hierarchy->stragglers(bench.board);
  std::vector<Straggler> found;
  for (const Rank member : bench.board.missing()) {
    const auto last = bench.board.last_call(member);
    found.push_back(last ? Straggler{member, Straggler::State::after_call, last->fingerprint, 0,
                                     last->extent.count}
                         : Straggler{member, Straggler::State::before_first_call});
  }
  return found;
}

std::string describe_last_call(const Straggler& straggler) {
  if (straggler.state == Straggler::State::before_first_call)
    return " has made no call yet in this group";
  if (straggler.state != Straggler::State::after_call) return " has not answered";
  return concat("'s last call was #", straggler.last_call.sequence, ", ",
                describe(straggler.last_call, straggler.last_count));
}

}  // namespace

std::vector<Rank> missing_members(const Workbench& bench) {
  std::vector<Rank> members;
  for (const Straggler& straggler : find_stragglers(bench)) members.push_back(straggler.member);
  return members;
}

WaitReport awaiting_instructions(const Engine& engine, const Channel& channel, const Call& call) {
  return {.subject = "a call",
          .group = channel.name(),
          .call = call.describe(),
          .detail = " for its own instructions\n" + engine.stall_report(),
          .local = true};
}

bool is_deserted(const Channel& channel, const Workbench& bench) {
  // On one board, a member that has finished a call has left all that the others need of it.
  return !channel.gone().empty() &&
         (bench.hierarchy == nullptr || bench.hierarchy->deserted(bench.board));
}

Stall Stall::on_bench(const Channel& channel, const Workbench& bench, const Call& call,
                      std::string subject, bool numbered) {
  constexpr size_t kListed = 8;
  Stall stall{std::move(subject), call.describe(), {}, {}};
  for (const Straggler& straggler : find_stragglers(bench)) {
    stall.missing.push_back(straggler.member);
    if (!numbered || stall.missing.size() > kListed) continue;
    stall.detail +=
        concat("; rank ", channel.members()[straggler.member], describe_last_call(straggler));
  }
  for (Rank member = 0; member < channel.size(); ++member) {
    if (!std::ranges::binary_search(stall.missing, member)) stall.waiting.push_back(member);
  }
  return stall;
}

Failure Stall::deserted(const Channel& channel, std::span<const Rank> gone) const {
  std::vector<Rank> present = waiting;
  std::erase_if(present, [&](Rank member) { return channel.departure(member) != nullptr; });
  Failure failure = channel.blame(concat(subject, " of ", channel.title()), gone);
  failure.text += concat("; ", describe_ranks(channel.ranks_of(present)),
                         present.size() == 1 ? " waits in " : " wait in ", call);
  return failure;
}

WaitReport Stall::report(const Channel& channel) const {
  return {.subject = subject,
          .group = channel.name(),
          .call = call,
          .missing = channel.ranks_of(missing),
          .detail = detail,
          .who = describe_ranks(channel.ranks_of(waiting)),
          .warns = !waiting.empty() && waiting.front() == channel.self()};
}

}  // namespace plait
