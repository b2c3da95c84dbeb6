// Connects the guard's protocol to a real process: it opens a runtime of its own, and blocks the
// program's threads for verifications. A call that needs no verification takes only the Recorder's
// lock. The event loop's lock guards the agent.

#include "plait/guard.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "base/scope_exit.h"
#include "base/thread.h"
#include "guard/aborter.h"
#include "guard/agent.h"
#include "runtime/group_handle.h"

namespace plait::guard {
namespace {

using std::chrono::milliseconds;

constexpr Seconds kMaxGracePeriod{5};
constexpr Duration kClosingWait = std::chrono::seconds(2);
// How long a backend's error waits for a finding that explains it. The short wait applies to a
// launch, which mostly fails because of a bad argument. It also applies once a departure is known:
// that explains the error, unless a mismatch has caused the departure.
constexpr Duration kExplanationWait = milliseconds(1500);
constexpr Duration kShortExplanationWait = 3 * kTick;

// The loop's thread handles a batch on every tick, and must not take the program's core afterwards.
SpinPolicy spin_policy() { return on_plait_thread() ? SpinPolicy::none() : SpinPolicy::crowded(); }

int own_thread() {
  struct Cached {
    int id = ::gettid();
    ForkGuard fork_guard;
  };
  thread_local Cached cached;
  if (cached.fork_guard.in_child()) cached = {};
  return cached.id;
}

// The agent ticks for ever, which would slow the calls of another context on its runtime.
Context open_own_runtime(const ContextOptions& given) {
  return Context({given.rank, given.size, given.timeout, given.broadcast, given.check_interrupt,
                  given.call_site, given.store, /*share=*/std::nullopt, /*join=*/""});
}

}  // namespace

class Guard::Impl final : private Agent::Delegate {
 public:
  Impl(const ContextOptions& context, GuardOptions options, const Settings& settings)
      : options_(std::move(options)),
        recorder_(settings.check_call_sites),
        context_(open_own_runtime(context)),
        runtime_(*GroupHandle::of(context_.world()).runtime()),
        loop_(runtime_.loop()),
        aborter_(options_) {
    recorder_.add_thread(first_thread_);
    loop_.set_spin_policy(spin_policy);
    loop_.locked([&] {
      runtime_.stack().add_role("guard");
      runtime_.stack().set_guarded_collectives([this] { return recorder_.collectives(); });
      agent_.emplace(
          runtime_.stack().messenger(), recorder_, static_cast<Delegate&>(*this),
          Policy{options_.mode, std::min(settings.warn_after, kMaxGracePeriod), settings.warn_after,
                 options_.mode == Mode::warn ? warn : print_report});
    });
    try {
      context_.cluster_sync();  // A message to a rank without an agent would be dropped.
    } catch (...) {
      stop();
      throw;
    }
  }
  ~Impl() override { stop(); }

  ProcessId rank() const { return context_.world().rank(); }
  Recorder& recorder() { return recorder_; }
  int thread(bool in_backward) const { return in_backward ? first_thread_ : own_thread(); }
  bool acts() const { return options_.mode != Mode::warn && !closed_; }

  void check(const WatchedGroup* group) {
    if (!recorder_.has_failure() || !acts()) return;
    if (const std::optional<Failure> failure = recorder_.take_failure(group)) failure->raise();
  }

  RecordPtr record(const std::shared_ptr<WatchedGroup>& group, Call call, bool in_backward) {
    check(group.get());
    RecordPtr record = recorder_.record(group, std::move(call), loop_.pending().find_call_site(),
                                        loop_.now(), thread(in_backward));
    if (options_.mode == Mode::strict && acts()) {
      if (!await(WaitState::Kind::launch, record, thread(in_backward))) {
        check(group.get());
      }
    } else if (recorder_.wants_flush()) {
      flush();
    }
    return record;
  }

  void complete(const RecordPtr& record, Rank source) {
    recorder_.complete(record, source);
    if (Trace& trace = runtime_.stack().trace(); trace.on()) {
      trace.record("collective", describe(record->call, record->group->members), record->event.time,
                   loop_.now(), record->call_site, record->group->name, record->group->id);
    }
  }

  void verify() {
    if (!acts()) return;
    if (!recorder_.has_failure() && recorder_.is_verified()) return;
    await(WaitState::Kind::verification, nullptr, own_thread());
    check(nullptr);
  }

  std::optional<std::string> explain(const RecordPtr& record, Stage stage) {
    if (closed_ || on_plait_thread()) return std::nullopt;
    if (stage == Stage::launch && is_transfer(record->call.operation)) {
      recorder_.lose_track_of_transfers();
    }
    const std::optional<Failure> cause = await_cause(record, stage);
    if (acts()) {
      const auto failure = recorder_.take_failure(record ? record->group.get() : nullptr);
      if (failure) return failure->text;
      if (cause && cause->kind == Failure::Kind::peer) return cause->text;
    }
    if (cause) warn(cause->text);
    return std::nullopt;
  }

  void await_aborts() {
    if (!acts()) return;
    compare_last_calls();
    // The agent holds this lock from a finding until it has called abort_groups().
    loop_.locked_noexcept([] {});
    aborter_.await_aborts();
  }

  std::optional<std::string> close() {
    if (closed_) return std::nullopt;
    const ScopeExit end([this] { stop(); });
    compare_last_calls();
    // After a finding for the whole job, every rank frees itself.
    if (!recorder_.job_has_failed() &&
        (recorder_.has_failure() || !aborter_.devices_finish(kClosingWait))) {
      loop_.locked_noexcept([&] { agent_->abandon_calls(); });
    }
    const auto failure = recorder_.job_has_failed() ? recorder_.unraised_failure() : std::nullopt;
    return failure ? std::optional(failure->text) : std::nullopt;
  }

 private:
  bool has_finding(const RecordPtr& record) const {
    return agent_->findings() > 0 || (record && recorder_.has_failed(*record->group));
  }

  void compare_last_calls() {
    if (!recorder_.has_failure() && !recorder_.is_verified() && !loop_.failed()) {
      await(WaitState::Kind::verification, nullptr, own_thread(), kClosingWait);
    }
  }

  void flush() {
    loop_.locked([&] { agent_->send_update(); });
  }

  // Waits for a finding. Failing that, it returns the departures of the call's partners, or else
  // the ranks that the call lacked.
  std::optional<Failure> await_cause(const RecordPtr& record, Stage stage) {
    const auto departures = [&] {
      return record ? loop_.locked([&] { return agent_->blame_departures(*record); })
                    : std::nullopt;
    };
    if (stage == Stage::timed_wait) return departures();
    // Only for a wait does the coordinator say which ranks are missing.
    const uint64_t wait =
        record ? recorder_.begin_wait(WaitState::Kind::backend, record, own_thread(), true) : 0;
    const ScopeExit end([&] { recorder_.end_wait(wait); });
    Time deadline =
        loop_.now() + (stage == Stage::launch ? kShortExplanationWait : kExplanationWait);
    Loop::Waiter waiter(loop_);
    flush();
    while (!waiter.wait([&] { return has_finding(record); }, loop_.now() + kTick / 5)) {
      std::optional<Failure> departed = departures();
      if (departed) deadline = std::min(deadline, loop_.now() + kShortExplanationWait);
      if (loop_.now() < deadline) continue;
      if (departed || stage == Stage::launch) return departed;
      return loop_.locked([&] { return agent_->blame_late_ranks(wait); });
    }
    return std::nullopt;
  }

  // Ends once the coordinator lets the wait pass, or has found something. Returns whether it
  // passed. It returns false after `limit`. Without a limit, it throws at its timeout.
  bool await(WaitState::Kind kind, const RecordPtr& record, int thread,
             std::optional<Seconds> limit = std::nullopt) {
    std::atomic<bool> passed{false};
    const uint64_t wait = recorder_.begin_wait(kind, record, thread, limit.has_value(), &passed,
                                               record ? "" : loop_.pending().find_call_site());
    const ScopeExit end([&] { recorder_.end_wait(wait); });
    Loop::Waiter waiter(loop_);
    flush();
    const auto ends_within = [&, start = loop_.now()](Seconds timeout) {
      return waiter.wait([&] { return passed || closed_ || recorder_.job_has_failed(); },
                         deadline_after(start, timeout), runtime_.hooks().check_interrupt);
    };
    if (ends_within(limit.value_or(context_.world().timeout())) || limit ||
        ends_within(options_.longest_timeout())) {
      return passed;
    }
    loop_.locked([&] { return agent_->blame_late_ranks(wait); })
        .value_or(Failure{Failure::Kind::timeout, "the guard's check timed out"})
        .raise();
  }

  // The agent stays, for threads that are still in a call, but hears nothing more.
  void stop() {
    if (closed_.exchange(true)) return;
    aborter_.close();
    context_.close();
  }

  void on_failure(const Failure& failure, const WatchedGroup* group) override {
    const auto is_stuck = [this, id = group != nullptr ? std::optional(group->id) : std::nullopt] {
      return std::ranges::any_of(recorder_.waits([](int) { return true; }), [&](const Wait& wait) {
        return wait.state.kind == WaitState::Kind::backend && (!id || wait.state.group == *id);
      });
    };
    if (group != nullptr) {  // The rank has already been stuck for the grace period.
      aborter_.abort_groups(Seconds::zero(), {group->id}, is_stuck, failure.text);
    } else {
      aborter_.abort_groups(agent_->policy().grace_period, recorder_.group_ids(), is_stuck,
                            failure.text);
    }
  }
  void probe_devices() override {
    aborter_.probe_devices(agent_->policy().grace_period, [this](bool drained) {
      loop_.locked_noexcept([&] { agent_->on_probed(drained); });
    });
  }
  bool is_thread_alive(int thread) const override { return ::tgkill(::getpid(), thread, 0) == 0; }

  const GuardOptions options_;
  const int first_thread_ = own_thread();
  Recorder recorder_;
  const Context context_;
  Runtime& runtime_;
  Loop& loop_;
  std::optional<Agent> agent_;
  Aborter aborter_;
  std::atomic<bool> closed_{false};
};

Guard::Guard(const ContextOptions& context, GuardOptions options)
    : impl_(std::make_unique<Impl>(context, std::move(options), Settings::from_environment())) {}

Guard::~Guard() = default;

std::shared_ptr<WatchedGroup> Guard::watch(std::string_view id, std::string name,
                                           std::vector<Rank> members) {
  return impl_->recorder().watch(id, std::move(name), std::move(members), impl_->rank());
}

uint64_t Guard::id_of(const WatchedGroup& group) { return group.id; }

RecordPtr Guard::record(const std::shared_ptr<WatchedGroup>& group, Call call, bool in_backward) {
  return impl_->record(group, std::move(call), in_backward);
}

uint64_t Guard::begin_wait(const RecordPtr& call, bool has_timeout, bool in_backward) {
  return impl_->recorder().begin_wait(WaitState::Kind::backend, call, impl_->thread(in_backward),
                                      has_timeout);
}

void Guard::end_wait(uint64_t wait) noexcept { impl_->recorder().end_wait(wait); }

void Guard::complete(const RecordPtr& call, Rank source) { impl_->complete(call, source); }

void Guard::complete_unseen(const RecordPtr& call) { impl_->recorder().complete_unseen(call); }

std::optional<std::string> Guard::explain(const RecordPtr& call, Stage stage) {
  return impl_->explain(call, stage);
}

void Guard::check(const RecordPtr& call) { impl_->check(call->group.get()); }

void Guard::verify() { impl_->verify(); }

void Guard::await_aborts() { impl_->await_aborts(); }

std::optional<std::string> Guard::close() { return impl_->close(); }

}  // namespace plait::guard
