#include "pipeline/driver.h"

#include <ctime>
#include <tuple>
#include <utility>

#include "base/thread.h"
#include "base/trace.h"
#include "runtime/group_handle.h"

namespace plait::pipeline {
namespace {

constexpr Duration kQuickFiring = std::chrono::milliseconds(20);

// Up to a few milliseconds behind, but it costs a tenth of a hop instead of most of one.
Time coarse_now() {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return Time(std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec));
}

}  // namespace

// Releases the driver's lock for a scope.
class PLAIT_SCOPED_CAPABILITY Driver::Unlocked {
 public:
  Unlocked(Mutex& mutex, const Loop& loop) PLAIT_RELEASE(mutex) PLAIT_NO_THREAD_SAFETY_ANALYSIS
      : mutex_(mutex),
        loop_(loop) {
    mutex_.unlock();
  }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  // The lock is held for far less time than it takes to sleep on it. For the analysis, the end of
  // a scope undoes its start.
  ~Unlocked() PLAIT_RELEASE() PLAIT_NO_THREAD_SAFETY_ANALYSIS {
    for (Spinner spinner(loop_.spin_policy()); !mutex_.try_lock();) {
      if (spinner.pause()) continue;
      mutex_.lock();
      break;
    }
  }

 private:
  Mutex& mutex_;
  const Loop& loop_;
};

Driver::Driver(Plan plan, Group group, const RunnerOptions& options)
    : plan_(std::move(plan)),
      group_(std::move(group)),
      runtime_(GroupHandle::of(group_).runtime()),
      has_peers_(group_.size() > 1),
      post_(GroupHandle::of(group_).core(),
            [this](Rank peer, Packet packet) {
              mutex_.assume_held();
              actors_.receive(peer, std::move(packet));
              announce_change();
            }),
      actors_(plan_, {group_.rank(), group_.members(), &post_, options.fixed_order,
                      &runtime_->loop().bell()}) {
  {
    const Loop::Access access(runtime_->loop());
    runtime_->node().add_role(concat("pipeline rank ", group_.rank()));
  }
  try {
    for (uint32_t lane = 0; lane < plan_.lanes.size(); ++lane) {
      if (plan_.lanes[lane].rank != group_.rank()) continue;
      if (plan_.lanes[lane].thread == 0) {
        callers_lane_ = lane;
      } else {
        start_worker(lane);
      }
    }
  } catch (...) {
    stop_workers();
    throw;
  }
}

void Driver::start_worker(uint32_t lane) {
  workers_.reserve(workers_.size() + 1);
  workers_.push_back(start_thread("plait-actor", [this, lane, served = uint64_t{0}]() mutable {
    while (true) {
      wait_until(bell_, runtime_->loop().spin_policy(),
                 [&] { return closing_.load() || steps_.load() != served; });
      if (closing_.load()) return;
      ++served;
      work(lane, false);
      --busy_workers_;
      bell_.ring();
    }
  }));
}

void Driver::stop_workers() {
  closing_ = true;
  bell_.ring();
  for (std::thread& worker : workers_) worker.join();
}

void Driver::step(std::optional<int64_t> microbatches, std::optional<Seconds> timeout) {
  runtime_->require_own_process();
  if (timeout) require_timeout(*timeout);
  if (stepping_.exchange(true)) throw ArgumentError("step: this runner is already in a step");
  const std::unique_ptr<std::atomic<bool>, void (*)(std::atomic<bool>*)> until_return(
      &stepping_, [](std::atomic<bool>* stepping) { *stepping = false; });
  runtime_->loop().raise_if_failed();
  if (const std::exception_ptr error = group_.error()) std::rethrow_exception(error);

  open_step(microbatches, timeout.value_or(group_.timeout()));
  work(callers_lane_, true);
  await_workers();

  const ScopedLock lock(mutex_);
  wait_.reset();
  post_.close_step();
  if (!fatal_) return actors_.end();
  actors_.clear();
  std::rethrow_exception(std::exchange(fatal_, nullptr));
}

void Driver::open_step(std::optional<int64_t> microbatches, Seconds timeout) {
  const ScopedLock lock(mutex_);
  timeout_ = timeout;
  wait_.emplace(runtime_->loop(), timeout);
  wait_is_shown_ = false;
  try {
    post_.open_step();
    actors_.begin(microbatches);
  } catch (...) {
    give_up();
  }
  busy_workers_ = static_cast<int>(workers_.size());
  ++steps_;
  bell_.ring();
}

// Nothing can end this wait early, since the workers' nodes use the step's messages.
void Driver::await_workers() {
  const auto left = [&] { return busy_workers_.load() == 0; };
  if (left()) return;
  BlockingWait wait(runtime_->loop());
  const auto report = [] {
    return WaitReport{.subject = "the end of a pipeline's step", .detail = " for its own nodes"};
  };
  while (!wait_until(bell_, runtime_->loop().spin_policy(), left, wait.wake_at())) {
    try {
      std::ignore = wait.check(report, false);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): only the report is lost.
    }
  }
}

void Driver::work(uint32_t lane, bool is_caller) {
  Shift shift{lane, is_caller, coarse_now() + kTick};
  const ScopedLock lock(mutex_);
  try {
    work(shift);
  } catch (...) {
    give_up();
  }
}

void Driver::work(Shift& shift) {
  while (!fatal_) {
    post_.deliver();
    if (Actor* const actor = shift.lane == kNoLane ? nullptr : actors_.start(shift.lane)) {
      fire_from(*actor, shift);
    } else if (actors_.over() && post_.flushed()) {
      return announce_change();
    } else {
      idle(shift);
    }
    if (coarse_now() >= shift.next_look) look_around(shift);
  }
}

// Fires `first`, and then the lane's next nodes for as long as that needs no lock.
void Driver::fire_from(Actor& first, Shift& shift) {
  if (wait_is_shown_) restart_wait();
  Actor* actor = &first;
  std::optional<std::string> thrown;
  {
    const Unlocked unlocked(mutex_, runtime_->loop());
    while (actor != nullptr) {
      thrown = fire(*actor, shift);
      if (thrown || !unlocked_actors().can_carry_on(*actor) || unlocked_post().has_news() ||
          coarse_now() >= shift.next_look) {
        break;
      }
      actor = unlocked_actors().carry_on(*actor);
    }
  }
  if (fatal_) return;
  if (actor == nullptr) {
    actors_.rest(shift.lane);
  } else if (thrown) {
    actors_.fail(*actor, *thrown);
  } else {
    actors_.finish(*actor);
  }
  announce_change();
  if (has_peers_) const Loop::Access take_in_what_came(runtime_->loop());
}

// A thread that stays the loop's waiter while it fires spares the loop's thread a wake-up for every
// message, which costs more than a small firing. The rank's other work then moves only between
// firings and at each tick, so this is for nodes that have been quick, and for short packets.
// A thread that carries on does not turn the loop at all.
std::optional<std::string> Driver::fire(Actor& actor, Shift& shift) {
  Time start;
  if (has_peers_) start = coarse_now();
  const GroupPost& post = unlocked_post();
  if (!actor.was_quick || unlocked_actors().can_carry_on(actor) || post.carries_bulk() ||
      !post.flushed()) {
    shift.waiter.reset();
  } else if (!shift.waiter) {
    shift.waiter.emplace(runtime_->loop());
  }
  std::optional<std::string> thrown;
  if (Trace& trace = runtime_->node().trace(); trace.on()) {
    TraceSpan span(&trace, "pipeline", actor.node->name);
    span.set_detail(concat("step ", actor.firing.step, ", micro-batch ", actor.firing.microbatch));
    thrown = actor.fire();
  } else {
    thrown = actor.fire();
  }
  if (has_peers_) actor.was_quick = coarse_now() - start < kQuickFiring;
  return thrown;
}

void Driver::idle(Shift& shift) {
  const uint64_t seen = changes_.load(std::memory_order_relaxed);
  const bool flushing = actors_.over();
  Loop& loop = runtime_->loop();
  const Unlocked unlocked(mutex_, loop);
  if (!shift.waiter) shift.waiter.emplace(loop);
  const auto has_news = [&] {
    return changes_.load(std::memory_order_relaxed) != seen || unlocked_post().has_news() ||
           (flushing && unlocked_post().flushed()) ||
           (shift.lane != kNoLane && unlocked_actors().has_mail(shift.lane));
  };
  shift.waiter->wait(has_news, std::max(shift.next_look, loop.now() + kTick / 4));
}

void Driver::look_around(Shift& shift) {
  shift.next_look = coarse_now() + kTick;
  if (shift.is_caller) {
    const Unlocked unlocked(mutex_, runtime_->loop());
    runtime_->loop().pending().check_interrupt();
  }
  if (actors_.over() && post_.flushed()) return;
  if (const std::exception_ptr error = group_.error()) std::rethrow_exception(error);
  post_.deliver();  // What has arrived counts before the deadline does.
  if (actors_.over() && post_.flushed()) return;
  if (std::exchange(changes_at_last_look_, changes_.load()) != changes_.load()) restart_wait();
  check_wait();
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): there is a wait throughout a step.
void Driver::restart_wait() {
  const Time deadline = wait_->deadline();
  Loop& loop = runtime_->loop();
  wait_.emplace(loop, deadline == kNever ? Seconds::max() : Seconds(deadline - loop.now()));
  wait_is_shown_ = false;
}

void Driver::check_wait() {
  std::vector<Rank> missing;
  const auto report = [&] {
    mutex_.assume_held();
    wait_is_shown_ = true;
    Actors::Waits waits = actors_.waits();
    if (actors_.over()) waits.ranks = post_.unflushed_ranks();
    // A rank whose node is running holds the others up, whatever its other nodes wait for.
    if (!actors_.is_firing()) missing = std::move(waits.ranks);
    return WaitReport{.subject = concat("step ", actors_.step()),
                      .group = group_.name(),
                      .missing = missing,
                      .detail = ", and no node has fired meanwhile" + waits.nodes};
  };
  std::optional<Failure> failure = wait_->check(report, false);
  if (!failure) return;
  // Unless the registry has found a cause beyond those ranks, the nodes tell it best.
  if (failure->ranks == missing) {
    const Actors::Waits waits = actors_.waits();
    if (missing.empty()) failure->ranks = waits.ranks;
    failure->text = concat("rank ", group_.members()[group_.rank()],
                           failure->ranks.empty() ? " is still at work"
                                                  : " waits for " + describe_ranks(failure->ranks),
                           waits.nodes);
  }
  failure->text =
      concat("step ", actors_.step(), " did not end in ", describe(timeout_), ": ", failure->text);
  failure->raise();
}
// NOLINTEND(bugprone-unchecked-optional-access)

// Breaks the group with the exception that is being handled.
void Driver::give_up() noexcept {
  try {
    throw;
  } catch (const std::exception&) {
    if (!fatal_) fatal_ = std::current_exception();
  } catch (...) {
    fatal_ = std::current_exception();  // An interrupt comes before any error.
  }
  GroupHandle::of(group_).core().give_up();
  announce_change();
}

void Driver::announce_change() {
  changes_.store(changes_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  if (!workers_.empty()) runtime_->loop().bell().ring(kLocalTopic);
}

}  // namespace plait::pipeline
