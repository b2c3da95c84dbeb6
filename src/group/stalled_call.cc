// Finds the members that hold up a group's call, and words that for warnings, timeouts and
// PeerErrors. It has no state. Callers hold the event loop's lock for whatever reads the channel or
// a Hierarchy. The workspace, which is the memory that a host's members share, is read through its
// atomics.

#include "group/stalled_call.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "collective/hosts/hierarchy.h"

namespace plait {
namespace {

std::vector<Straggler> find_stragglers(const CollectiveContext& context) {
  if (context.hierarchy != nullptr) return context.hierarchy->stragglers(context.workspace);
  std::vector<Straggler> found;
  for (const MemberIndex member : context.workspace.missing()) {
    const auto last = context.workspace.last_call(member);
    found.push_back(last ? Straggler{member, Straggler::State::after_call, last->fingerprint,
                                     /*unused=*/0, last->extent.count}
                         : Straggler{member, Straggler::State::before_first_call});
  }
  return found;
}

std::string describe_last_call(const Straggler& straggler) {
  if (straggler.state == Straggler::State::before_first_call)
    return " has made no call yet in this group";
  if (straggler.state != Straggler::State::after_call) return " has not answered";
  return str_format("'s last call was #{}, {}", straggler.last_call.sequence,
                    describe(straggler.last_call, straggler.last_count));
}

}  // namespace

std::vector<Rank> missing_members(const CollectiveContext& context) {
  std::vector<Rank> members;
  for (const Straggler& straggler : find_stragglers(context)) members.push_back(straggler.member);
  return members;
}

WaitReport awaiting_instructions(const Engine& engine, const Channel& channel,
                                 const Request& request) {
  return {.subject = "a call",
          .group = channel.name(),
          .call = request.call.describe(),
          .detail = " for its own instructions\n" + engine.stall_report(),
          .local = true,
          .call_site = request.completion->known_call_site()};
}

bool peer_lost(const Channel& channel, const CollectiveContext& context) {
  // On one host, a member that has finished a call has left all that the others need in the
  // workspace. So if the call cannot go on, whoever is gone has not finished it.
  return !channel.gone().empty() &&
         (context.hierarchy == nullptr || context.hierarchy->peer_lost(context.workspace));
}

StalledCall StalledCall::in_context(const Channel& channel, const CollectiveContext& context,
                                    const Call& call, std::string subject, bool numbered) {
  constexpr size_t kListed = 8;
  StalledCall stall{std::move(subject), call.describe(), {}, {}};
  for (const Straggler& straggler : find_stragglers(context)) {
    stall.missing.push_back(straggler.member);
    if (!numbered || stall.missing.size() > kListed) continue;
    stall.detail += str_format("; rank {}{}", channel.members()[straggler.member],
                               describe_last_call(straggler));
  }
  for (MemberIndex member = 0; member < channel.size(); ++member) {
    if (!std::ranges::binary_search(stall.missing, member)) stall.waiting.push_back(member);
  }
  return stall;
}

Failure StalledCall::peer_lost_failure(const Channel& channel, std::span<const Rank> gone) const {
  std::vector<Rank> present = waiting;
  std::erase_if(present, [&](MemberIndex member) { return channel.departure(member) != nullptr; });
  Failure failure = channel.blame(str_format("{} of {}", subject, channel.title()), gone);
  failure.text +=
      str_format("; {} {} in {}", describe_ranks(channel.ranks_of(present)),
                 present.size() == 1 ? "waits" : "wait", with_call_site(call, call_site));
  return failure;
}

WaitReport StalledCall::report(const Channel& channel) const {
  return {.subject = subject,
          .group = channel.name(),
          .call = call,
          .missing = channel.ranks_of(missing),
          .detail = detail,
          .who = describe_ranks(channel.ranks_of(waiting)),
          .warns = !waiting.empty() && waiting.front() == channel.self(),
          .call_site = call_site};
}

}  // namespace plait
