// Context's constructors: how a context gets its world group. A process that already has a Runtime
// reuses it if all ranks agree that every rank of the new job is in that Runtime. They agree
// through a collective, or through the caller's key-value store. Otherwise each starts a new
// Runtime. So does each rank of a job that takes newcomers.
//
// No state: this runs on the constructing thread, and reads the protocols under the event loop's
// lock.

#include <algorithm>
#include <array>
#include <utility>

#include "base/hash.h"
#include "base/random.h"
#include "base/text.h"
#include "base/thread.h"
#include "runtime/newcomer.h"
#include "runtime/store_exchange.h"

namespace plait {
namespace {

using ContextPointer = std::shared_ptr<ContextCore>;

constexpr const char* kWorldName = "world";

// Rank 0's answer through a store starts with one of these.
constexpr char kBootstrapInfoFollows = 't';  // For a new runtime.
constexpr char kMembersFollow = 'm';         // For the shared one.

Group start_runtime(const ContextOptions& options, const Settings& settings,
                    const StartOptions& start = {}) {
  auto [runtime, world] = Runtime::start(options, settings, start);
  auto context =
      std::make_shared<ContextCore>(runtime, runtime->stack().world_services(), /*is_first=*/true);
  return GroupHandle::wrap(std::move(context), std::move(world));
}

// A new context on the group's runtime. Null if there is no group, or if its runtime has closed.
ContextPointer share_with(const std::optional<Group>& group) {
  return group ? GroupHandle::of(*group).context()->open_sibling() : nullptr;
}

// A context that wants TLS must not get a runtime without it, nor the other way round.
bool has_tls_as_wanted(Runtime& runtime, const Settings& settings) {
  const Loop::Lock access(runtime.loop());
  return runtime.stack().messenger().roster().self().uses_tls == settings.tls;
}

// A new group of `context` with the members of `group`.
Group form_copy(const ContextPointer& context, const Group& group, std::string name,
                Seconds timeout) {
  const GroupId parent = GroupHandle::of(group).channel().id();
  return GroupHandle::form(context, {parent, std::move(name), group.members()}, timeout);
}

// The syncs and the controller belong to the runtime. A new context must not take over the
// requests, or the unfinished sync, of an earlier context.
bool has_leftovers(Runtime& runtime) {
  const Loop::Lock access(runtime.loop());
  ProtocolStack& stack = runtime.stack();
  return stack.controller_rpc().has_issued() || stack.cluster_sync().was_abandoned();
}

// The new world, on the runtime of `options.share`. Nothing unless that group's members are the job
// that `options` describes. Every rank comes to the same conclusion: all see the same size, and
// they compare ranks before they go on.
std::optional<Group> join_same_job(const ContextOptions& options, const Settings& settings) {
  const ContextPointer context = share_with(options.share);
  if (!context || options.rank.has_value() != options.size.has_value()) return {};
  const Group& group = *options.share;
  Runtime& runtime = context->runtime();
  const Roster& roster = runtime.stack().messenger().roster();
  bool has_its_rank = options.rank == group.rank();
  if (!options.size) {
    // Compare with the roster, which lists all ranks that the runtime started with, so that a group
    // which was shrunk still stands for the launcher's job.
    const Launch launch = Launch::from_environment().value_or(Launch{});
    if (launch.size != roster.size()) return {};
    has_its_rank = launch.rank == roster.self().rank;
  } else if (*options.size != group.size() || *options.rank < 0 || *options.rank >= group.size()) {
    return {};
  }
  try {
    const bool fits = has_its_rank && has_tls_as_wanted(runtime, settings);
    std::array<int32_t, 1> agreed = {fits && !has_leftovers(runtime) ? 1 : 0};
    form_copy(context, group, "init", settings.timeout).all_reduce(agreed, ReduceOp::min);
    if (agreed[0] == 0) return {};
    return form_copy(context, group, kWorldName, settings.timeout);
  } catch (const PeerError& error) {
    // A peer that has closed its context is starting a new runtime, and waits there for this rank.
    // So only a lost peer is an error.
    const Loop::Lock access(runtime.loop());
    if (std::ranges::any_of(error.ranks(), [&](Rank rank) { return roster.is_lost(rank); })) throw;
    return {};
  }
}

// How a rank offers to share its runtime: "<job> <rank>", where <job> is equal on exactly the ranks
// of that runtime. Empty if the runtime has lost a rank, which the new job might include again.
std::string offer_of(Runtime& runtime) {
  const Loop::Lock access(runtime.loop());
  const Roster& roster = runtime.stack().messenger().roster();
  if (roster.has_losses()) return {};
  const uint64_t job = hash_mix(hash_text(roster[0].address + roster[0].host_name), roster[0].pid);
  return str_format("{} {}", to_hex(job), roster.self().rank);
}

// If all ranks offer the same runtime: a unique word, then the rank of each in that runtime.
// Otherwise empty.
std::string members_of(const std::vector<std::string>& offers) {
  const std::string job = offers[0].substr(0, offers[0].find(' ') + 1);
  std::string members = random_hex();
  for (const std::string& offer : offers) {
    if (job.empty() || !offer.starts_with(job)) return {};
    members += ' ' + offer.substr(job.size());
  }
  return members;
}

// Forms the group that members_of() has described.
Group form_members(const ContextPointer& context, const std::string& text, Rank rank,
                   Seconds timeout) {
  const std::string unique = text.substr(0, text.find(' '));
  const std::vector<Rank> members = parse_ranks(text.substr(unique.size()));
  Reader::require(context != nullptr && rank < std::ssize(members));
  const Roster& roster = context->runtime().stack().messenger().roster();
  Reader::require(members[rank] == roster.self().rank);
  roster.require_ranks(members);
  // The parent's id is made up, to keep the request apart from all others of this name.
  return GroupHandle::form(context, {GroupId{hash_text(unique)}, kWorldName, members}, timeout);
}

Group join_through_store(ContextOptions options, const Settings& settings) {
  StoreExchange exchange(options, settings);
  const Rank rank = options.rank.value_or(0);
  ContextPointer context = share_with(options.share);
  if (context && !has_tls_as_wanted(context->runtime(), settings)) context.reset();
  const std::string offer = context ? offer_of(context->runtime()) : "";
  if (rank == 0) {
    if (const std::string members = members_of(exchange.gather(offer)); !members.empty()) {
      exchange.answer(kMembersFollow + members);
      return form_members(context, members, rank, settings.timeout);
    }
    options.broadcast = [&](const std::string& info) {
      exchange.answer(kBootstrapInfoFollows + info);
      return info;
    };
  } else {
    const std::string answer = exchange.ask(offer);
    const std::string rest = answer.substr(1);
    if (answer[0] == kMembersFollow) return form_members(context, rest, rank, settings.timeout);
    options.broadcast = [rest](const std::string&) { return std::string(rest); };
  }
  context.reset();
  return start_runtime(options, settings);
}

// The rank for which a newcomer was started. A process that only joins is no second rank 0.
std::optional<Rank> launch_rank(const ContextOptions& options, bool join_only) {
  std::optional<Rank> rank = options.rank;
  try {
    if (const auto launch = rank ? std::nullopt : Launch::from_environment()) rank = launch->rank;
  } catch (const ArgumentError&) {  // NOLINT(bugprone-empty-catch): only a start needs them.
  }
  return join_only && rank == 0 ? std::nullopt : rank;
}

// For a job that takes newcomers. Nothing for any other.
std::optional<Group> join_or_start(const ContextOptions& options, const Settings& settings) {
  const bool has_store = options.store.set || options.store.find;
  // Libraries pass a broadcast or a store, and the settings are not meant for their contexts.
  const bool uses_settings = !options.broadcast && !has_store;
  const std::string where = options.join.value_or(uses_settings ? settings.join : "");
  if (where.empty()) {
    if (options.join_only.value_or(uses_settings && !options.join && settings.join_only)) {
      throw ArgumentError(options.join_only ? "join_only is set, but neither join nor PLAIT_JOIN is"
                                            : "PLAIT_JOIN_ONLY is set, but PLAIT_JOIN is not");
    }
    return std::nullopt;
  }
  if (has_store) throw ArgumentError("join and store cannot both be set");
  JoinRequest request{.settings = std::make_shared<const JoinSettings>(JoinSettings{
                          JoinAddress::parse(options.join ? "join" : "PLAIT_JOIN", where, settings),
                          settings,
                          {options.check_interrupt, options.call_site}}),
                      .timeout = settings.timeout};
  const bool join_only = options.join_only.value_or(settings.join_only);
  request.launch_rank = launch_rank(options, join_only);
  if (!join_only) {
    request.start_job = [&](const std::function<bool()>& job_is_running) {
      Group world = start_runtime(options, settings, {.give_up = job_is_running});
      GroupHandle::of(world).context()->take_newcomers(request.settings, /*origin=*/nullptr);
      return world;
    };
  }
  return enter_job(request);
}

Group join_job(const ContextOptions& options) {
  allocate_thread_locals();
  Settings settings = Settings::from_environment();
  settings.timeout = options.timeout.value_or(settings.timeout);
  require_timeout(settings.timeout);
  settings.check_tls();
  if (std::optional<Group> world = join_or_start(options, settings)) return std::move(*world);
  if (options.broadcast) return start_runtime(options, settings);
  if (options.store.set || options.store.find) return join_through_store(options, settings);
  std::optional<Group> world = join_same_job(options, settings);
  return world ? std::move(*world) : start_runtime(options, settings);
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is public.
Context::Context(ContextOptions options) : Context(join_job(options)) {}

Context::Context(Group world)
    : runtime_(GroupHandle::of(world).runtime()), world_(std::move(world)) {
  GroupHandle::of(world_).mark_as_world();
}

Context Context::within(const Group& group, const GroupOptions& options) {
  GroupHandle::of(group).runtime()->require_own_process();
  const Seconds timeout = GroupHandle::of(group).timeout_or_default(options.timeout);
  const ContextPointer context = share_with(group);
  if (!context) context_closed().raise();
  const std::string_view name = options.name.empty() ? kWorldName : std::string_view(options.name);
  return Context(form_copy(context, group, std::string(shorten(name, kMaxNameBytes)), timeout));
}

}  // namespace plait
