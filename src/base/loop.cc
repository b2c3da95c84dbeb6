// The event loop that polls a rank's protocols and transports (its clients). A "turn" polls each
// client once, and a "tick" checks deadlines. Waiting threads and the loop's own thread take turns
// under `mutex_`, which guards the clients too. Atomics tell them, without the lock, who is waiting
// and for which events (Topics).

#include "base/loop.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <utility>

namespace plait {
namespace {

// Whether any client awaits something. Transports always listen for urgent messages, and that alone
// is no reason to spin or tick.
bool has_work(Topics topics) { return (topics & ~kUrgentTopic) != 0; }

// After this many checks that find no postponed work, the loop's thread sleeps until it is woken.
constexpr int kIdleChecks = 3;

// Deletes itself when it has run.
class DeferredFunction final : public Loop::DeferredAction {
 public:
  explicit DeferredFunction(std::function<void()> function) : function_(std::move(function)) {}

  void run() override {
    const std::unique_ptr<DeferredFunction> self(this);
    function_();
  }

 private:
  std::function<void()> function_;
};

std::exception_ptr context_failed(std::string_view cause) {
  return std::make_exception_ptr(
      Error(str_format("{}: this rank's context has failed and left the job", cause)));
}

}  // namespace

Loop::Loop(const Clock& clock, Doorbell& doorbell, std::function<void()> wake_thread)
    : clock_(clock),
      doorbell_(doorbell),
      wake_thread_(std::move(wake_thread)),
      out_of_memory_(context_failed("out of memory")) {}

void Loop::end_postponement() {
  if (postponed_.exchange(false) && has_work(topics_.load())) wake_thread_();
}

void Loop::check_owner() const {
  if (owner_.load(std::memory_order_relaxed) == std::this_thread::get_id()) return;
  std::fputs("plait: a bug: this thread does not hold the loop's lock\n", stderr);
  std::abort();
}

void Loop::set_owner([[maybe_unused]] std::thread::id owner) {
#ifndef NDEBUG
  owner_.store(owner, std::memory_order_relaxed);
#endif
}

void Loop::activate(Pollable& client) {
  assert_held();
  if (client.active_) return;
  clients_.push_back(&client);
  client.active_ = true;
}

// Destructors call this without the lock, once the loop's threads have ended.
PLAIT_NO_THREAD_SAFETY_ANALYSIS void Loop::remove(Pollable& client) {
  // The slot stays until the end of the turn, which may be walking the list.
  if (std::exchange(client.active_, false)) *std::ranges::find(clients_, &client) = nullptr;
  std::erase(unflushed_, &client);
}

void Loop::flush_later(Pollable& client) {
  assert_held();
  unflushed_.push_back(&client);
}

void Loop::set_io_watcher(IoWatcher* watcher) {
  assert_held();
  io_watcher_ = watcher;
}

void Loop::defer(std::function<void()> action) { defer(*new DeferredFunction(std::move(action))); }

void Loop::defer(DeferredAction& action) noexcept {
  assert_held();
  deferred_.push_back(action);
}

void Loop::on_failure(std::function<void(const Failure&)> handler) {
  assert_held();
  on_failure_ = std::move(handler);
}

void Loop::fail() noexcept {
  if (failure_) return;
  // Both `text`s fit std::string's inline buffer, so they need no allocation.
  failure_ = {Failure::Kind::system, "out of memory", {}, out_of_memory_};
  try {
    try {
      throw;
    } catch (const std::bad_alloc&) {
      throw;
    } catch (...) {
      failure_->prepared = context_failed(describe_cause(std::current_exception()));
      failure_->text = "context failed";
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): failure_ reports it.
  }
  if (on_failure_) on_failure_(*failure_);
  topics_.store(0);
  failed_.store(true, std::memory_order_release);
  doorbell_.wakeup.notify();
  wake_thread_();
}

void Loop::flush() {
  for (Pollable* const client : unflushed_) client->flush();
  unflushed_.clear();
}

// Returns whether any client made progress. Drops the clients that wait for nothing.
bool Loop::poll_clients() {
  // Flush first: a peer may be waiting for the data, and the polls take system calls.
  flush();
  bool progressed = false;
  for (size_t i = 0; i < clients_.size(); ++i) {  // Polls may add clients.
    if (clients_[i] != nullptr) progressed |= clients_[i]->poll();
  }
  flush();
  Topics topics = 0;
  std::erase_if(clients_, [&](Pollable* client) {
    if (client == nullptr) return true;
    const Topics wanted = client->topics();
    topics |= wanted;
    client->active_ = wanted != 0;
    return wanted == 0;
  });
  if (topics != topics_.load(std::memory_order_relaxed)) topics_.store(topics);
  return progressed;
}

bool Loop::turn() noexcept {
  bool progressed = false;
  guarded([&] {
    mutex_.assume_held();
    progressed = poll_clients();
  });
  return progressed;
}

void Loop::tick_if_due() noexcept {
  assert_held();
  const Time now = clock_.now();
  if (now < next_tick_.load()) return;
  next_tick_ = now + kTick;
  turn();  // Handle what has arrived before any deadline can expire.
  guarded([&] {
    mutex_.assume_held();
    for (size_t i = 0; i < clients_.size(); ++i) {
      if (clients_[i] != nullptr) clients_[i]->tick(now);
    }
    pending_.tick(now);  // After the clients, so that a lost peer is named rather than timed out.
  });
  doorbell_.wakeup.notify(kLocalTopic);
}

void Loop::resume_io_watcher(bool has_pending_work) noexcept {
  if (IoWatcher* const watcher = io_watcher_) guarded([&] { watcher->resume(has_pending_work); });
}

// Asks peers to wake the loop's thread, then turns once for what they sent before they could see
// that request. Returns whether the turn made progress.
bool Loop::arm_doorbell() noexcept {
  const Topics topics = waiters_.load() == 0 ? topics_.load() : 0;
  if (has_work(topics)) postponed_.store(false, std::memory_order_relaxed);
  doorbell_.thread_topics.store(topics | kUrgentTopic);
  EventCount::full_fence();
  if (turn()) return true;
  resume_io_watcher(has_work(topics));
  return false;
}

void Loop::lock() {
  if (!mutex_.try_lock()) {
    contenders_.fetch_add(1, std::memory_order_relaxed);
    mutex_.lock();
    contenders_.fetch_sub(1, std::memory_order_relaxed);
  }
  set_owner(std::this_thread::get_id());
}

// Also runs the deferred actions, after unlocking.
void Loop::unlock() noexcept {
  set_owner({});
  IntrusiveQueue<DeferredAction> actions = std::exchange(deferred_, {});
  mutex_.unlock();
  while (!actions.empty()) {
    try {
      actions.pop_front().run();
    } catch (...) {
      lock();
      fail();
      unlock();
    }
  }
}

// Turns once, unless another thread holds or wants the lock. Returns whether there was progress.
bool Loop::try_turn(bool as_waiter) {
  if (contenders_.load(std::memory_order_relaxed) != 0 || !mutex_.try_lock()) return false;
  set_owner(std::this_thread::get_id());
  if (io_watcher_ != nullptr && as_waiter && sleepers_.load(std::memory_order_relaxed) == 0) {
    io_watcher_->pause();
  }
  const bool progressed = turn();
  if (progressed) doorbell_.wakeup.notify(kLocalTopic);
  unlock();
  return progressed;
}

Time Loop::serve(const std::function<void()>& handle_events) {
  lock();
  thread_awake_ = true;
  doorbell_.thread_topics.store(0, std::memory_order_relaxed);
  if (handle_events) guarded(handle_events);
  tick_if_due();
  while (true) {
    const bool progressed = turn() || arm_doorbell();
    if (progressed || handle_events) doorbell_.wakeup.notify(kLocalTopic);
    if (!progressed) break;
    doorbell_.thread_topics.store(0, std::memory_order_relaxed);
    unlock();
    // More may follow soon, so spin for it, unless a Waiter takes over.
    Spinner spinner(spin_policy());
    while (waiters_.load(std::memory_order_relaxed) == 0 && has_work(topics_.load())) {
      if (try_turn(/*as_waiter=*/false)) {
        spinner.reset();
        if (clock_.now() >= next_tick_.load()) break;
      } else if (!spinner.pause()) {
        break;
      }
    }
    lock();
    tick_if_due();
  }
  thread_awake_ = false;
  thread_ticks_ = has_work(topics_.load());
  Time next = thread_ticks_ ? next_tick_.load() : kNever;
  if (checks_left_.load() > 0) {
    checks_left_.fetch_sub(1);
    next = std::min(next, clock_.now() + kHandOverDelay);
  }
  unlock();
  return next;
}

// Clang's thread-safety analysis cannot tell that two references name one loop, so callers use
// assert_held().
PLAIT_NO_THREAD_SAFETY_ANALYSIS Loop::Lock::Lock(Loop& loop) : loop_(loop) { loop_.lock(); }

Loop::Lock::~Lock() {
  loop_.assert_held();
  loop_.turn();
  bool wake = false;
  if (has_work(loop_.topics_.load()) && loop_.waiters_.load() == 0 && !loop_.thread_awake_) {
    wake = loop_.arm_doorbell() || !loop_.thread_ticks_;
  }
  loop_.doorbell_.wakeup.notify(kLocalTopic);
  if (wake) loop_.wake_thread_();
  loop_.unlock();
}

Loop::Waiter::Waiter(Loop& loop)
    : loop_(loop),
      may_postpone_(!has_work(loop.topics_.load()) ||
                    loop.postponed_.load(std::memory_order_relaxed)) {
  loop_.waiters_.fetch_add(1);
  std::atomic<Topics>& thread_topics = loop_.doorbell_.thread_topics;
  if (has_work(thread_topics.load(std::memory_order_relaxed))) thread_topics &= kUrgentTopic;
}

Loop::Waiter::~Waiter() {
  if (loop_.waiters_.fetch_sub(1) != 1 || !has_work(loop_.topics_.load())) return;
  if (!postpones_) {
    const Lock hand_over(loop_);
    return;
  }
  loop_.postponed_.store(true, std::memory_order_relaxed);
  if (loop_.checks_left_.exchange(kIdleChecks) == 0) loop_.wake_thread_();
}

// Turns once, and sleeps if that made no progress. Returns whether it made progress. The turn
// follows listen(), because a peer that notified before listen() would not wake this thread.
bool Loop::Waiter::turn_or_sleep(const std::function<bool()>& done, Time deadline) {
  loop_.lock();
  const uint32_t epoch = loop_.wakeup().listen(loop_.topics_.load() | kLocalTopic);
  if (loop_.turn()) {
    loop_.wakeup().notify(kLocalTopic);
    loop_.unlock();
    return true;
  }
  loop_.sleepers_.fetch_add(1, std::memory_order_relaxed);
  loop_.resume_io_watcher(/*has_pending_work=*/true);
  loop_.unlock();
  if (!done() && !loop_.failed()) {
    loop_.wakeup().sleep(epoch, std::min(deadline, loop_.next_tick_.load()));
  }
  loop_.sleepers_.fetch_sub(1, std::memory_order_relaxed);
  return false;
}

bool Loop::Waiter::wait(const std::function<bool()>& done, Time deadline,
                        const std::function<void()>& on_tick) {
  constexpr int kTurnsPerClockRead = 16;
  const SpinPolicy policy = loop_.spin_policy();
  Spinner spinner(deadline == kNever ? policy : policy.at_most(deadline - loop_.now()));
  Time next_on_tick = kNever;
  for (int turns = 0; !done();) {
    if (loop_.try_turn(/*as_waiter=*/true)) {
      spinner.reset();
      if (++turns % kTurnsPerClockRead != 0) continue;
    } else if (spinner.pause()) {
      continue;
    } else if (turn_or_sleep(done, deadline)) {
      spinner.reset();
    }
    if (loop_.failed() && !done()) loop_.raise_if_failed();
    const Time now = loop_.now();
    if (now >= loop_.next_tick_.load()) {
      loop_.lock();
      loop_.tick_if_due();
      loop_.unlock();
    }
    if (now >= deadline) return done();
    if (next_on_tick == kNever) next_on_tick = now + kTick / 2;
    if (now >= next_on_tick && on_tick && !done()) {
      next_on_tick = now + kTick / 2;
      on_tick();
    }
  }
  return true;
}

}  // namespace plait
