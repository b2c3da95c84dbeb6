#include "runtime/joining.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <sstream>
#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "runtime/group_handle.h"
#include "runtime/share.h"
#include "runtime/store_exchange.h"
#include "transport/key.h"

namespace plait {
namespace {

constexpr const char* kWorldName = "world";

// Rank 0's answer through a store starts with one of these.
constexpr char kTicketFollows = 't';
constexpr char kMembersFollow = 'm';

Group start_runtime(const ContextOptions& options) {
  Runtime::Started started = Runtime::start(options);
  return GroupHandle::wrap(Share::first(std::move(started.runtime)), std::move(started.world));
}

// Null if there is no group, or if its runtime has closed.
std::shared_ptr<Runtime> share_with(const std::optional<Group>& group) {
  return group ? Share::of(GroupHandle::of(*group).runtime()).another() : nullptr;
}

Group form_group(const std::shared_ptr<Runtime>& runtime, const GroupRequest& request,
                 Seconds timeout) {
  return GroupHandle::wrap(runtime, runtime->form([&] {
    return runtime->node().form(request, timeout, Share::of(runtime).services());
  }));
}

Group form_copy(const std::shared_ptr<Runtime>& runtime, const Group& group, std::string name,
                Seconds timeout) {
  const GroupId parent = GroupHandle::of(group).channel().id();
  return form_group(runtime, {parent, std::move(name), group.members()}, timeout);
}

bool any_has_died(Runtime& runtime, const std::vector<Rank>& ranks) {
  const Loop::Access access(runtime.loop());
  return std::ranges::any_of(ranks, [&](Rank rank) {
    const Departure* const departure = runtime.node().messenger().departure(rank);
    return departure != nullptr && !departure->intended();
  });
}

// The syncs and the controller belong to the runtime. A new context must not take over the orders,
// or the unfinished sync, of an earlier one.
bool has_leftovers(Runtime& runtime) {
  const Loop::Access access(runtime.loop());
  return runtime.node().orders().has_issued() || runtime.node().cluster_sync().was_abandoned();
}

// Nothing unless the members of `options.share` are the job that `options` describes. Every rank
// comes to the same conclusion: all see the same size, and they compare ranks before they go on.
std::optional<Group> join_same_job(const ContextOptions& options, Seconds timeout) {
  const std::shared_ptr<Runtime> runtime = share_with(options.share);
  if (!runtime || !options.share || options.rank.has_value() != options.size.has_value()) return {};
  const Group& group = *options.share;
  bool has_its_rank = options.rank == group.rank();
  if (!options.size) {
    // A group that was shrunk stands for the launcher's job.
    const Launch launch = Launch::from_environment().value_or(Launch{});
    const Messenger& messenger = runtime->node().messenger();
    if (launch.size != std::ssize(messenger.roster())) return {};
    has_its_rank = launch.rank == messenger.rank();
  } else if (*options.size != group.size() || *options.rank < 0 || *options.rank >= group.size()) {
    return {};
  }
  try {
    std::array<int32_t, 1> agreed = {has_its_rank && !has_leftovers(*runtime) ? 1 : 0};
    form_copy(runtime, group, "init", timeout).all_reduce(agreed, ReduceOp::min);
    if (agreed[0] == 0) return {};
    return form_copy(runtime, group, kWorldName, timeout);
  } catch (const PeerError& error) {
    // A rank that has left the group first joins the job by itself, and waits for the others there.
    if (any_has_died(*runtime, error.ranks())) throw;
    return {};
  }
}

// "job rank", where the first word is equal on exactly the ranks of one runtime. Empty if the
// runtime has lost a rank, since that may be one that it would now have to take back.
std::string offer_of(Runtime& runtime) {
  const Loop::Access access(runtime.loop());
  const Messenger& messenger = runtime.node().messenger();
  if (messenger.has_losses()) return {};
  const Process& leader = messenger.roster()[0];
  return to_hex(hash_mix(hash_text(leader.address + leader.host), leader.pid)) + ' ' +
         std::to_string(messenger.rank());
}

// A unique word and each rank's place in the runtime that all have offered. Else empty.
std::string members_of(const std::vector<std::string>& offers) {
  const std::string job = offers[0].substr(0, offers[0].find(' ') + 1);
  std::string members = random_hex();
  for (const std::string& offer : offers) {
    if (job.empty() || !offer.starts_with(job)) return {};
    members += ' ' + offer.substr(job.size());
  }
  return members;
}

Group form_members(const std::shared_ptr<Runtime>& runtime, const std::string& members, Rank rank,
                   Seconds timeout) {
  std::istringstream words(members);
  words.imbue(std::locale::classic());
  std::string unique;
  words >> unique;
  // No group has this id. As the parent, it keeps the request apart from all others of this name.
  GroupRequest request{GroupId{hash_text(unique)}, kWorldName, {}};
  for (Rank member = 0; words >> member;) request.members.push_back(member);
  Reader::require(runtime != nullptr && rank < std::ssize(request.members) &&
                  request.members[rank] == runtime->node().messenger().rank());
  runtime->node().messenger().require_ranks(request.members);
  return form_group(runtime, request, timeout);
}

Group join_through_store(ContextOptions options, const Settings& settings, Seconds timeout) {
  StoreExchange exchange(options, timeout, {.after = settings.warn_after});
  const Rank rank = options.rank.value_or(0);
  std::shared_ptr<Runtime> runtime = share_with(options.share);
  const std::string offer = runtime ? offer_of(*runtime) : "";
  if (rank == 0) {
    if (const std::string members = members_of(exchange.gather(offer)); !members.empty()) {
      exchange.answer(kMembersFollow + members);
      return form_members(runtime, members, rank, timeout);
    }
    options.broadcast = [&](const std::string& ticket) {
      exchange.answer(kTicketFollows + ticket);
      return ticket;
    };
  } else {
    const std::string answer = exchange.ask(offer);
    if (answer[0] == kMembersFollow) return form_members(runtime, answer.substr(1), rank, timeout);
    options.broadcast = [answer](const std::string&) { return answer.substr(1); };
  }
  runtime.reset();
  return start_runtime(options);
}

}  // namespace

Group join_job(const ContextOptions& options) {
  if (options.broadcast) return start_runtime(options);
  const Settings settings = Settings::from_environment();
  const Seconds timeout = options.timeout.value_or(settings.timeout);
  require_timeout(timeout);
  if (options.store.set || options.store.find) {
    return join_through_store(options, settings, timeout);
  }
  std::optional<Group> world = join_same_job(options, timeout);
  return world ? std::move(*world) : start_runtime(options);
}

Group join_within(const Group& group, const GroupOptions& options) {
  GroupHandle::of(group).runtime()->require_own_process();
  const Seconds timeout = options.timeout.value_or(group.timeout());
  require_timeout(timeout);
  const std::shared_ptr<Runtime> runtime = share_with(group);
  if (!runtime) context_closed().raise();
  const std::string_view name = options.name.empty() ? kWorldName : std::string_view(options.name);
  return form_copy(runtime, group, std::string(shorten(name, kMaxNameBytes)), timeout);
}

}  // namespace plait
