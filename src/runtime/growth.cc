// The calls that replace a group: shrink(), grow() and rejoin(). They run on the calling thread.
//
// A grown group is the world of a new Runtime, so no table of a runtime ever grows, and nothing of
// the job's history is kept. The members
//
//   1. gather the newcomers that wait at any of them, and send each an offer;
//   2. form the new world with them, and leave it unused;
//   3. shrink the old group, and vote to grow if they have the new world;
//   4. go on with the new world if all survivors have voted so, and else with the survivors.
//
// There is never a second job, since the old group's quorum alone decides (see Shrink). A newcomer
// uses the new world only after a barrier there, which members enter in step 4.

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/limits.h"
#include "base/text.h"
#include "runtime/growth.h"
#include "runtime/members_file.h"
#include "runtime/newcomer.h"

namespace plait {
namespace {

// A member that gives up forming may need this long to close the new runtime.
constexpr Seconds kClosingTime{2};

struct Application {
  uint64_t id = 0;  // 0 for padding.
  Ip reached = {};  // The address at which the newcomer has reached the member, if by TCP.
};

std::shared_ptr<const JoinSettings> require_join_settings(const GroupHandle& group,
                                                          std::string_view call) {
  group.context()->require_open();
  if (auto settings = group.context()->join_settings()) return settings;
  throw ArgumentError(
      str_format("{}: the job of {} takes no newcomers; start it with `join` or PLAIT_JOIN", call,
                 group.channel().title()));
}

// The addresses at which the job's ranks have been reached.
std::vector<Ip> ips_of(std::span<const Process> processes) {
  std::vector<Ip> ips;
  for (const Process& process : processes) {
    if (process.network_address.empty()) continue;
    const std::vector<Ip> own = Endpoint::parse(process.network_address).ips;
    if (!own.empty() && std::ranges::count(ips, own[0]) == 0) ips.push_back(own[0]);
  }
  return ips;
}

// One member's part in steps 1 and 2.
class Growth {
 public:
  Growth(const Group& group, const GroupOptions& options)
      : group_(group),
        handle_(GroupHandle::of(group)),
        settings_(handle_.context()->join_settings()),
        name_(options.name.empty() ? group.name() : options.name),
        call_{.timeout = options.timeout} {}

  // Returns whether any newcomer waits. A newcomer keeps closing its older connections, so those
  // are taken only once all members are here.
  bool gather() {
    std::array<int64_t, 1> most = {handle_.runtime()->waiting_newcomers()};
    group_.all_reduce(most, ReduceOp::max, call_);
    if (most[0] == 0) return false;
    applicants_ = handle_.runtime()->take_applicants();
    while (std::ssize(applicants_) > most[0]) applicants_.pop_back();
    std::vector<Application> own(most[0]);
    std::ranges::transform(applicants_, own.begin(), [](JoinConnection& applicant) {
      return Application{applicant.handshake().peer_id(),
                         Ip::local_end(applicant.socket()).value_or(Ip())};
    });
    std::vector<Application> all(own.size() * group_.size());
    group_.all_gather(as_array(all), as_array(own), call_);
    assign_ranks(all);
    return size_ > group_.size();
  }

  Group form(JoinPurpose purpose) {
    const Roster& roster = handle_.channel().messenger().roster();
    const bool spans_hosts = settings_->address.port != 0 || roster.topology().host_count() > 1;
    const JoinOffer own{.forming_seconds = forming_time().count(),
                        .timeout_seconds = group_.timeout().count(),
                        .rank = group_.rank(),
                        .size = static_cast<int16_t>(size_),
                        .spans_hosts = spans_hosts,
                        .purpose = purpose};
    const auto give_up = [&] {
      return group_.error() || std::ranges::any_of(invited_, [](const auto& invited) {
               return invited.second.has_ended();
             });
    };
    return form_grown_world(settings_, ContextCore::origin_of(handle_.context()), own, name_,
                            {.give_up = give_up, .preferred = preferred_ips(roster, reached_)},
                            [&](const std::string& ticket) { return send_offers(own, ticket); });
  }

 private:
  template <typename T>
  static Array as_array(T& values) {
    return {values.data(), std::span(values).size_bytes(), DataType::uint8};
  }

  Seconds forming_time() const {
    return std::min(call_.timeout.value_or(group_.timeout()), kLongestForming);
  }

  // A newcomer may wait at several members. The first of them invites it.
  void assign_ranks(const std::vector<Application>& all) {
    const size_t each = all.size() / group_.size();
    std::unordered_set<uint64_t> seen = {0};
    for (size_t index = 0; index < all.size() && size_ < kMaxRanks; ++index) {
      if (!seen.insert(all[index].id).second) continue;
      reached_.push_back(all[index].reached);
      if (std::cmp_equal(index / each, group_.rank())) {
        invited_.emplace_back(size_, std::move(applicants_[index % each]));
      }
      ++size_;
    }
  }

  // Spreads rank 0's ticket to the members, and from those to the newcomers.
  std::string send_offers(JoinOffer offer, const std::string& ticket) {
    ticket.copy(offer.ticket.data(), offer.ticket.size());
    group_.broadcast(as_array(offer.ticket), /*root=*/0, call_);
    for (auto& [rank, connection] : invited_) {
      offer.rank = rank;
      connection.write(bytes_of(offer));
    }
    return offer.ticket_text();
  }

  const Group& group_;
  GroupHandle& handle_;
  const std::shared_ptr<const JoinSettings> settings_;
  const std::string name_;
  const CallOptions call_;
  int size_ = group_.size();
  std::vector<JoinConnection> applicants_;
  std::vector<std::pair<Rank, JoinConnection>> invited_;
  std::vector<Ip> reached_;
};

// Steps 3 and 4. A plain shrink comes here too, so it pairs with the others' grow(), and takes up a
// grow() that had no quorum.
Group replace(const Group& group, const std::vector<Rank>& exclude, const GroupOptions& options) {
  const std::shared_ptr<GroupHandle> current = GroupHandle::hold(group);
  GroupHandle& handle = *current;
  const std::shared_ptr<Runtime>& runtime = handle.runtime();
  const Seconds timeout = options.timeout.value_or(group.timeout());
  const std::optional<Group> grown = handle.grown_world();
  Group survivors = GroupHandle::wrap(handle.context(), runtime->form([&] {
    auto pending = runtime->stack().shrink(
        handle.core(), exclude, options.name.empty() ? group.name() : options.name, timeout);
    Shrink& shrink = handle.core().shrink();
    if (options.force) shrink.force();
    if (options.exclude_late) shrink.exclude_late();
    if (grown) shrink.vote_to_grow();
    return pending;
  }));
  if (group.takes_newcomers()) record_survivors(group, survivors);
  group.close();
  if (!grown || !Shrink::grows(GroupHandle::of(survivors).channel().id())) {
    if (ContextCore::origin_of(handle.context())->latest_world() == current) {
      GroupHandle::of(survivors).mark_as_latest();
    }
    return survivors;
  }
  survivors.close();
  runtime->retire();
  GroupHandle::of(*grown).mark_as_latest();
  record_members(*grown);
  try {
    grown->barrier({.timeout = std::min(timeout, kLongestForming)});
  } catch (const PeerError&) {     // NOLINT(bugprone-empty-catch): the next call throws it.
  } catch (const TimeoutError&) {  // NOLINT(bugprone-empty-catch): so does this one.
  }
  return *grown;
}

}  // namespace

std::vector<Ip> preferred_ips(const Roster& roster, const std::vector<Ip>& reached) {
  std::vector<Ip> preferred = ips_of({&roster.self(), 1});
  const bool is_proven = roster.topology().host_count() > 1;
  preferred.insert(is_proven ? preferred.end() : preferred.begin(), reached.begin(), reached.end());
  return preferred;
}

Group Group::shrink(const std::vector<Rank>& exclude, const GroupOptions& options) const {
  check_group_options(options);
  if (check_members(*this, "shrink: exclude", exclude)) {
    throw ArgumentError(
        str_format("shrink: exclude holds this rank, {}; only the survivors call it", rank()));
  }
  return replace(*this, exclude, options);
}

Group Group::grow(const GroupOptions& options) const {
  return plait::grow(*this, options, JoinPurpose::member);
}

Group grow(const Group& group, const GroupOptions& options, JoinPurpose purpose) {
  check_group_options(options);
  require_join_settings(GroupHandle::of(group), "grow");
  GroupOptions shrink_options = options;
  bool is_forming = false;
  try {
    Growth growth(group, options);
    is_forming = growth.gather();
    if (is_forming) GroupHandle::of(group).set_grown_world(growth.form(purpose));
  } catch (const Error& error) {
    const Failure failure = Failure::from(error);
    using Kind = Failure::Kind;
    // After a mismatch in the first collective the group is intact.
    if (failure.kind == Kind::mismatch && !is_forming) throw;
    if (is_forming)
      shrink_options.timeout = options.timeout.value_or(group.timeout()) + kClosingTime;
    const bool is_shared = failure.kind == Kind::peer || failure.kind == Kind::timeout ||
                           failure.kind == Kind::cancelled;
    if (!is_shared || (is_forming && group.rank() == 0))
      warn("grow: no newcomer is admitted this time: " + failure.text);
  }
  return replace(group, /*exclude=*/{}, shrink_options);
}

Group Group::rejoin(std::optional<Seconds> timeout) const {
  JoinRequest request{.settings = require_join_settings(GroupHandle::of(*this), "rejoin"),
                      .timeout = GroupHandle::of(*this).timeout_or_default(timeout),
                      .origin = ContextCore::origin_of(GroupHandle::of(*this).context())};
  if (request.settings->address.port != 0) {
    request.known_ips = ips_of(GroupHandle::of(*this).channel().messenger().roster().processes());
  }
  close();
  GroupHandle::of(*this).runtime()->retire();
  Group world = enter_job(request);
  GroupHandle::of(world).mark_as_latest();
  return world;
}

bool Group::takes_newcomers() const {
  return GroupHandle::of(*this).context()->join_settings() != nullptr;
}

int Group::waiting() const { return GroupHandle::of(*this).runtime()->waiting_newcomers(); }

}  // namespace plait
