// The controller's side of replacing dead workers; replacement.h has the steps. It runs on the
// calling thread, and takes the event loop's lock of the old world or of the new one, never both.

#include "controller/replacement.h"

#include <algorithm>
#include <list>
#include <map>
#include <utility>

#include "base/blocking_wait.h"
#include "base/scope_exit.h"
#include "base/text.h"
#include "runtime/controller_world.h"
#include "runtime/growth.h"
#include "runtime/members_file.h"
#include "runtime/newcomer.h"

namespace plait {
namespace {

using Phase = ControllerRpc::Phase;

// The least time that the new world gets to form, however near the deadline is.
constexpr Seconds kMinFormingTime{1};

// Issues a request whose failure the next cluster_sync() does not throw. Needs the loop's lock.
std::shared_ptr<PendingRpc> ask(ControllerRpc& rpc, const std::vector<Rank>& workers,
                                RpcMessage::Kind kind, std::string_view text = {}) {
  auto pending = rpc.issue("replace", RpcMessage::encode(kind, text), workers);
  pending->reported = true;
  return pending;
}

// The newcomers that wait at the controller, the oldest first. Those that are still here when this
// is destroyed apply again.
class Applicants {
 public:
  using Invited = std::map<Rank, JoinConnection>;

  // A newcomer dials again and again, so its newest connection replaces the one before. A process
  // that was started as rank 0 would be a second controller.
  void update(std::vector<JoinConnection> arrivals) {
    for (JoinConnection& arrival : arrivals) {
      if (launch_rank(arrival) == ControllerRpc::kController) continue;
      auto place = std::ranges::find(waiting_, id(arrival), id);
      if (place != waiting_.end()) place = waiting_.erase(place);
      waiting_.insert(place, std::move(arrival));
    }
    waiting_.remove_if([](const JoinConnection& each) { return each.has_ended(); });
  }

  size_t size() const { return waiting_.size(); }

  // Gives each of `ranks` a newcomer; size() must be at least their number. A process that was
  // started for one of those ranks gets that rank.
  Invited invite(const std::vector<Rank>& ranks) {
    Invited invited;
    const auto take = [&](Rank rank, std::list<JoinConnection>::iterator applicant) {
      if (invited.contains(rank) || applicant == waiting_.end()) return;
      invited.emplace(rank, std::move(*applicant));
      waiting_.erase(applicant);
    };
    for (const Rank rank : ranks) {
      take(rank, std::ranges::find(waiting_, std::optional(rank), launch_rank));
    }
    for (const Rank rank : ranks) take(rank, waiting_.begin());
    return invited;
  }

 private:
  static uint64_t id(JoinConnection& applicant) { return applicant.handshake().peer_id(); }
  static std::optional<Rank> launch_rank(JoinConnection& applicant) {
    return launch_rank_of(id(applicant));
  }

  std::list<JoinConnection> waiting_;
};

// One call of Controller::replace(). All its waits share one deadline.
class Replacement {
 public:
  Replacement(const Group& world, const ReplaceOptions& options,
              const std::function<bool()>& is_closed)
      : world_(world),
        options_(options),
        is_closed_(is_closed),
        wait_(loop_, old_->timeout_or_default(options.timeout)) {}

  std::vector<Rank> run() {
    loop_.locked([&] { begin(); });
    const ScopeExit end([&] {
      loop_.locked_noexcept([&] { rpc_.set_phase(has_moved_ ? Phase::moved : Phase::open); });
    });
    if (dead_.empty()) return {};
    while (true) {
      await_newcomers();
      pause_and_await_survivors();
      if (has_enough_newcomers() && try_to_move()) return dead_;
      loop_.locked([&] { rpc_.set_phase(Phase::replacing); });
    }
  }

 private:
  // These three need the loop's lock.
  void begin() {
    if (rpc_.phase() != Phase::open) throw ArgumentError("replace: another thread is in replace()");
    require_open();
    find_dead();
    if (!dead_.empty() && !settings_) {
      throw ArgumentError(
          str_format("replace: {}, but the job takes no newcomers; start it with `plait run "
                     "--restart`, with PLAIT_JOIN or with Controller.launch()",
                     describe_dead(*old_, dead_)));
    }
    rpc_.set_phase(Phase::replacing);
  }

  void require_open() const {
    old_->context()->require_open();
    if (is_closed_()) throw CancelledError("replace: the controller is closed");
  }

  void find_dead() {
    survivors_ = worker_ranks(world_);
    dead_ = dead_among(*old_, survivors_);
    std::erase_if(survivors_, [&](Rank rank) { return std::ranges::binary_search(dead_, rank); });
  }

  bool has_enough_newcomers() {
    applicants_.update(runtime_.take_applicants());
    loop_.locked([&] {
      require_open();
      find_dead();
    });
    return applicants_.size() >= dead_.size();
  }

  // Step 1.
  void await_newcomers() {
    const auto report = [&] {
      std::string detail =
          str_format(" to be replaced; {} of {} new processes wait at {}", applicants_.size(),
                     dead_.size(), quote(settings_->address.text));
      if (!last_failure_.empty()) detail += "; the last attempt failed: " + last_failure_;
      return WaitReport{
          .subject = "replace", .missing = dead_, .detail = detail, .who = "the controller"};
    };
    while (true) {
      const bool has_enough = has_enough_newcomers();
      if (!has_enough && options_.supply) options_.supply(dead_);
      if (const auto failure = wait_.check(report)) failure->raise();
      if (has_enough) return;
      Loop::Waiter(loop_).wait([&] { return runtime_.waiting_newcomers() > 0; }, wait_.wake_at());
    }
  }

  // Step 2.
  void pause_and_await_survivors() {
    const auto ping = loop_.locked([&] {
      require_open();
      rpc_.set_phase(Phase::paused);
      return ask(rpc_, survivors_, RpcMessage::Kind::ping);
    });
    const auto failure = await(*ping, &PendingRpc::all_answered);
    if (failure) failure->raise();
  }

  // Also ends once a late worker has closed its context, since that one will never answer.
  std::optional<Failure> await(const PendingRpc& request, bool (PendingRpc::*ready)() const) {
    try {
      return wait_.until([&] { return (request.*ready)(); },
                         [&] { return old_->require_open_contexts(rpc_.describe_wait(request)); });
    } catch (const PeerError&) {
      return std::nullopt;
    }
  }

  // Steps 3 and 4. Returns false if the attempt has failed.
  bool try_to_move() {
    Applicants::Invited invited = applicants_.invite(dead_);
    std::shared_ptr<PendingRpc> prepare;
    const ScopeExit cancel([&] {
      if (!prepare || has_moved_) return;
      loop_.locked_noexcept([&] { ask(rpc_, survivors_, RpcMessage::Kind::cancel); });
    });
    std::optional<Group> next;
    try {
      next = form_world(invited, prepare);
      if (const auto failure = await(*prepare, &PendingRpc::done)) failure->raise();
      loop_.locked([&] {
        if (prepare->has_error) std::rethrow_exception(prepare->error());
      });
      require_all_alive(*old_, survivors_);
      require_all_alive(GroupHandle::of(*next), worker_ranks(world_));
    } catch (const ArgumentError&) {
      throw;
    } catch (const Error& error) {
      last_failure_ = Failure::from(error).text;
      loop_.locked([&] {
        if (prepare && prepare->has_error) last_failure_ = describe_cause(prepare->error());
      });
      return false;
    }
    loop_.pending().check_interrupt();
    commit(*next);
    return true;
  }

  // Sets `prepare` once the offers have gone out.
  Group form_world(Applicants::Invited& invited, std::shared_ptr<PendingRpc>& prepare) {
    const Roster& roster = old_->channel().messenger().roster();
    const Seconds left = wait_.deadline() - loop_.now();
    const JoinOffer own{
        .forming_seconds = std::clamp(left, kMinFormingTime, kLongestForming).count(),
        .timeout_seconds = world_.timeout().count(),
        .size = static_cast<int16_t>(world_.size()),
        .spans_hosts = settings_->address.port != 0 || roster.topology().host_count() > 1,
        .purpose = JoinPurpose::worker};
    std::vector<Ip> reached;
    for (const auto& [rank, connection] : invited) {
      reached.push_back(Ip::local_end(connection.socket()).value_or(Ip()));
    }
    const auto give_up = [&] {
      return (prepare && prepare->has_error) ||
             std::ranges::any_of(invited, [](const auto& each) { return each.second.has_ended(); });
    };
    const auto send_offers = [&](const std::string& ticket) {
      JoinOffer offer = own;
      ticket.copy(offer.ticket.data(), offer.ticket.size());
      const std::string_view text(reinterpret_cast<const char*>(&offer), sizeof(offer));
      prepare =
          loop_.locked([&] { return ask(rpc_, survivors_, RpcMessage::Kind::prepare, text); });
      for (auto& [rank, connection] : invited) {
        offer.rank = rank;
        connection.write(bytes_of(offer));
      }
      return ticket;
    };
    return form_grown_world(settings_, ContextCore::origin_of(old_->context()), own, world_.name(),
                            {.give_up = give_up, .preferred = preferred_ips(roster, reached)},
                            send_offers);
  }

  static void require_all_alive(const GroupHandle& world, const std::vector<Rank>& workers) {
    const Loop::Lock access(world.own_loop());
    const std::vector<Rank> dead = dead_among(world, workers);
    if (!dead.empty()) throw PeerError(describe_dead(world, dead), dead);
  }

  // Step 4. Other threads find the new world ready, since the redirection comes last.
  void commit(const Group& next) {
    ControllerRpc::History history = loop_.locked([&] {
      rpc_.commit(survivors_);
      return rpc_.history();
    });
    Runtime& runtime = *GroupHandle::of(next).runtime();
    runtime.loop().locked_noexcept([&] {
      ControllerRpc& rpc = runtime.stack().controller_rpc();
      rpc.continue_from(std::move(history));
      rpc.set_role(ControllerRpc::Role::controller);
      runtime.stack().add_role("controller");
      ask(rpc, dead_, RpcMessage::Kind::ping);
    });
    GroupHandle::redirect(world_, next);
    has_moved_ = true;
    runtime_.retire();
    record_members(next);
  }

  const Group& world_;
  const ReplaceOptions& options_;
  const std::function<bool()>& is_closed_;
  const std::shared_ptr<GroupHandle> old_ = GroupHandle::hold(world_);
  const std::shared_ptr<const JoinSettings> settings_ = old_->context()->join_settings();
  Runtime& runtime_ = *old_->runtime();
  Loop& loop_ = old_->own_loop();
  ControllerRpc& rpc_ = runtime_.stack().controller_rpc();
  BlockingWait wait_;

  std::vector<Rank> dead_;
  std::vector<Rank> survivors_;
  Applicants applicants_;
  std::string last_failure_;
  bool has_moved_ = false;
};

}  // namespace

std::vector<Rank> dead_among(const GroupHandle& world, const std::vector<Rank>& workers) {
  const Channel& channel = world.channel();
  std::vector<Rank> dead;
  for (const Rank rank : workers) {
    if (channel.messenger().roster().has_departed(rank) ||
        has_rank(channel.closed_contexts(), rank)) {
      dead.push_back(rank);
    }
  }
  std::ranges::sort(dead);
  return dead;
}

std::string describe_dead(const GroupHandle& world, const std::vector<Rank>& dead) {
  const Roster& roster = world.channel().messenger().roster();
  const Departure* const departure = roster.departure(dead[0]);
  std::string text = roster.describe(
      dead[0], departure != nullptr ? *departure : Departure{Departure::Kind::left_job});
  if (dead.size() > 1) text += str_format(" ({} are gone)", describe_ranks(dead));
  return text;
}

std::vector<Rank> replace_workers(const Group& world, const ReplaceOptions& options,
                                  const std::function<bool()>& is_closed) {
  return Replacement(world, options, is_closed).run();
}

}  // namespace plait
