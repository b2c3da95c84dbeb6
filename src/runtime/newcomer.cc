// A newcomer's side of joining: it waits for an offer, forms the grown job with the members, and
// uses that only once all of them have confirmed it. No shared state: all runs on the calling
// thread.

#include "runtime/newcomer.h"

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "base/scope_exit.h"
#include "base/text.h"
#include "rendezvous/join_dialler.h"
#include "runtime/controller_world.h"
#include "runtime/descriptor_limit.h"
#include "runtime/members_file.h"
#include "runtime/standalone_loop.h"
#include "transport/shm/unix_socket.h"

namespace plait {
namespace {

using Presence = JoinDialler::Presence;

constexpr Duration kLookupPeriod = std::chrono::seconds(2);
// A job that has been seen, and is then nowhere for this long, has ended.
constexpr Duration kEndedAfter = std::chrono::seconds(5);
// Between their forming and their confirmation the members shrink, which can take several timeouts.
constexpr int kFormingTimesToConfirm = 4;
constexpr int kMaxStartRetries = 6;

// One call of enter_job().
class Newcomer {
 public:
  explicit Newcomer(const JoinRequest& request)
      : request_(request), settings_(*request.settings), has_seen_job_(request.origin != nullptr) {
    loop_.pending().set_interrupt_check(settings_.hooks.check_interrupt);
    loop_.pending().set_call_site_hook(settings_.hooks.call_site);
    loop_.pending().set_warnings({.after = settings_.settings.warn_after});
    standalone_.start();
    waiter_.emplace(loop_, standalone_.poller(), request.timeout, settings_.settings);
    waiter_->set_awaited(BootstrapWaiter::Awaited::running_job);
  }

  Group enter() {
    while (true) {
      std::optional<JoinDialler::Admitted> admitted = await_offer();
      if (std::optional<Group> world = admitted ? accept(*admitted) : start_job()) return *world;
    }
  }

 private:
  // Nothing if no job runs, and this process may start one.
  std::optional<JoinDialler::Admitted> await_offer() {
    const ScopeExit stop_status([&] { standalone_.stop_status(); });
    standalone_.serve_status(/*rank=*/0, /*size=*/1);
    for (; loop_.now() < apply_at_; waiter_->pause(last_failure_)) require_open();

    JoinDialler dialler(settings_.address, kProtocolVersion, /*applies=*/true,
                        request_.launch_rank);
    Time next_lookup{};
    for (Time last_seen = loop_.now();; dialler.wait(kTick)) {
      if (loop_.now() >= next_lookup) {
        dialler.set_ips(look_up());
        next_lookup = loop_.now() + kLookupPeriod;
      }
      require_open();
      if (auto admitted = dialler.advance(loop_.now())) return admitted;
      const Presence presence = dialler.presence();
      has_seen_job_ |= presence == Presence::present;
      if (presence != Presence::absent) last_seen = loop_.now();
      if (presence == Presence::present) start_lock_ = {};
      if (presence == Presence::absent && request_.start_job) {
        if (may_start(dialler)) return std::nullopt;
      } else if (has_seen_job_ && loop_.now() >= last_seen + kEndedAfter) {
        throw PeerError(str_format("cannot join the job at {}: the job has ended ({})",
                                   quote(settings_.address.text), dialler.describe()),
                        {});
      }
      waiter_->check(describe(dialler));
    }
  }

  void require_open() const {
    if (request_.origin) request_.origin->require_open();
  }

  // Several processes of a host may be a rank 0, as when no launcher has started them. Only the one
  // that holds the lock, and has found no job since it took that, starts one.
  bool may_start(JoinDialler& dialler) {
    if (start_lock_ || request_.launch_rank.value_or(0) != 0) return true;
    start_lock_ = listen_unix(settings_.address.socket_name(JoinAddress::kStartLockSlot));
    if (start_lock_) dialler.forget_refusals();
    return false;
  }

  const std::vector<Ip>& look_up() {
    std::vector<Ip> ips = request_.known_ips;
    unknown_hosts_.clear();
    for (const std::string& host : settings_.address.hosts) {
      const std::vector<Ip> found = waiter_->resolve(host);
      if (found.empty()) unknown_hosts_ += str_format("; {}: no such host", quote(host));
      ips.insert(ips.end(), found.begin(), found.end());
    }
    if (settings_.address.port != 0) allow_descriptors_for(static_cast<int>(ips.size()));
    return ips_ = std::move(ips);
  }

  std::string describe(const JoinDialler& dialler) const {
    std::string text = str_format("at {}; {}{}", quote(settings_.address.text), dialler.describe(),
                                  shorten(unknown_hosts_, kMaxNameBytes));
    if (!last_failure_.empty()) text += "; " + last_failure_;
    if (dialler.presence() == Presence::present)
      return text + "; it admits nobody until it calls grow(), or its controller calls replace()";
    if (!request_.start_job) return text;
    return text + "; no new job starts while one may run where there is no answer, or is starting";
  }

  // Nothing if the members have not confirmed the grown job.
  std::optional<Group> accept(const JoinDialler::Admitted& admitted) {
    const JoinOffer& offer = admitted.offer;
    Reader::require(offer.rank > 0 && offer.rank < offer.size && offer.size <= kMaxRanks);
    try {
      Group world = form_grown_world(request_.settings, request_.origin, offer, "world",
                                     {.give_up = [&] { return admitted.connection.has_ended(); }},
                                     [&](const std::string&) { return offer.ticket_text(); });
      const Seconds confirming_time(kFormingTimesToConfirm * offer.forming_seconds);
      if (offer.purpose == JoinPurpose::worker) {
        prepare_workers(world, offer);
        await_controller(world, confirming_time);
      } else {
        world.barrier({.timeout = confirming_time});
      }
      GroupHandle::of(world).context()->mark_as_joined(offer.purpose);
      return world;
    } catch (const ArgumentError&) {
      throw;
    } catch (const Error& error) {
      back_off(error);
      return std::nullopt;
    }
  }

  // Each failed attempt has held the job up, so a newcomer that keeps failing applies ever later.
  void back_off(const Error& error) {
    constexpr int kFreeAttempts = 3;
    constexpr int kMaxDoublings = 6;
    last_failure_ = "the last attempt failed: " + Failure::from(error).text;
    if (++failures_ <= kFreeAttempts) return;
    apply_at_ = loop_.now() +
                std::chrono::seconds(1 << std::min(failures_ - kFreeAttempts - 1, kMaxDoublings));
  }

  // Nothing if the job turns out to run, or if the launcher may yet replace a rank that has died.
  std::optional<Group> start_job() {
    JoinDialler probe(settings_.address, kProtocolVersion, /*applies=*/false);
    probe.set_ips(ips_);
    const auto job_is_running = [&] {
      probe.advance(loop_.now());
      return probe.presence() == Presence::present;
    };
    waiter_->finish();  // The start has a wait of its own.
    try {
      return request_.start_job(job_is_running);
    } catch (const PeerError& error) {
      // A process manager serves one start only.
      if (find_process_manager() != ProcessManager::none || failures_ >= kMaxStartRetries) throw;
      warn(Failure::from(error).text + "; trying again");
      back_off(error);
    } catch (const Error&) {
      // Rank 0 of a running job refuses a restarted rank, perhaps before the probe has an answer.
      const Time deadline = loop_.now() + 10 * kTick;
      for (; !job_is_running(); probe.wait(kTick)) {
        if (loop_.now() >= deadline) throw;
      }
    }
    return std::nullopt;
  }

  const JoinRequest& request_;
  const JoinSettings& settings_;
  StandaloneLoop standalone_;
  Loop& loop_ = standalone_.loop();
  std::optional<BootstrapWaiter> waiter_;

  Fd start_lock_;
  bool has_seen_job_;
  std::vector<Ip> ips_;
  std::string unknown_hosts_;
  int failures_ = 0;
  std::string last_failure_;
  Time apply_at_{};
};

}  // namespace

Group enter_job(const JoinRequest& request) {
  // A port that another program has would show only once the job counts on this process.
  if (const uint16_t port = request.settings->address.port; port != 0) {
    TcpListener::open({.interface = request.settings->settings.interface,
                       .port = port,
                       .deferred = true,
                       .shared = true});
  }
  Group world = Newcomer(request).enter();
  record_members(world);
  return world;
}

Group form_grown_world(const std::shared_ptr<const JoinSettings>& settings,
                       const std::shared_ptr<ContextCore>& origin, const JoinOffer& offer,
                       const std::string& name, StartOptions start,
                       std::function<std::string(const std::string&)> broadcast) {
  const ContextOptions options{.rank = offer.rank,
                               .size = offer.size,
                               .broadcast = std::move(broadcast),
                               .check_interrupt = settings->hooks.check_interrupt,
                               .call_site = settings->hooks.call_site};
  Settings forming = settings->settings;
  forming.timeout = Seconds(offer.forming_seconds);
  forming.leader.reset();
  require_timeout(forming.timeout);
  forming.check_tls();
  start.spread = offer.spans_hosts != 0 ? Launch::Spread::many_hosts : Launch::Spread::one_host;
  start.world_name = name;
  if (origin) start.inherited = ContextCore::inheritance(origin);

  auto [runtime, core] = Runtime::start(options, forming, start);
  auto context =
      std::make_shared<ContextCore>(runtime, runtime->stack().world_services(), /*is_first=*/true);
  Group world = GroupHandle::wrap(context, std::move(core));
  world.set_timeout(Seconds(offer.timeout_seconds));
  if (origin) origin->adopt(context);
  context->take_newcomers(settings, origin);
  return world;
}

}  // namespace plait
