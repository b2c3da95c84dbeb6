#include "base/loop.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <utility>

namespace plait {
namespace {

// A transport always listens for urgent messages; that alone is no reason to spin or tick.
bool has_work(Topics topics) { return (topics & ~kUrgentTopic) != 0; }

// Owns itself until it runs.
class DeferredFunction final : public Loop::Action {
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
      Error(concat(cause, ": this rank's context has failed and left the job")));
}

}  // namespace

Loop::Loop(const Clock& clock, Doorbell& doorbell, std::function<void()> wake_thread)
    : clock_(clock),
      doorbell_(doorbell),
      wake_thread_(std::move(wake_thread)),
      out_of_memory_(context_failed("out of memory")) {}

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

void Loop::activate(Client& client) {
  assert_held();
  if (client.active_) return;
  clients_.push_back(&client);
  client.active_ = true;
}

// Destructors call it without the lock, once the threads have ended.
PLAIT_NO_THREAD_SAFETY_ANALYSIS void Loop::remove(Client& client) {
  // The slot stays until the end of the turn, which may be walking the list.
  if (std::exchange(client.active_, false)) *std::ranges::find(clients_, &client) = nullptr;
  std::erase(unflushed_, &client);
}

void Loop::flush_later(Client& client) {
  assert_held();
  unflushed_.push_back(&client);
}

void Loop::set_lookout(Lookout* lookout) {
  assert_held();
  lookout_ = lookout;
}

void Loop::defer(std::function<void()> action) { defer(*new DeferredFunction(std::move(action))); }

void Loop::defer(Action& action) noexcept {
  assert_held();
  deferred_.push_back(action);
}

void Loop::on_failure(std::function<void(const Failure&)> handler) {
  assert_held();
  on_failure_ = std::move(handler);
}

void Loop::fail() noexcept {
  if (failure_) return;
  // Both texts fit a std::string's own buffer.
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
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the failure says that.
  }
  if (on_failure_) on_failure_(*failure_);
  topics_.store(0);
  failed_.store(true, std::memory_order_release);
  doorbell_.bell.ring();
  wake_thread_();
}

void Loop::flush() {
  for (Client* const client : unflushed_) client->flush();
  unflushed_.clear();
}

bool Loop::poll_clients() {
  flush();  // A peer may be waiting for it, and polls take system calls.
  bool progressed = false;
  for (size_t i = 0; i < clients_.size(); ++i) {  // Polls may add clients.
    if (clients_[i] != nullptr) progressed |= clients_[i]->poll();
  }
  flush();
  Topics topics = 0;
  std::erase_if(clients_, [&](Client* client) {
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
  turn();  // What has arrived counts before any deadline does.
  guarded([&] {
    mutex_.assume_held();
    for (size_t i = 0; i < clients_.size(); ++i) {
      if (clients_[i] != nullptr) clients_[i]->tick(now);
    }
    pending_.tick(now);  // After the clients, so that a lost peer is named rather than timed out.
  });
  doorbell_.bell.ring(kLocalTopic);
}

void Loop::post_lookout(bool awaits) noexcept {
  if (Lookout* const lookout = lookout_) guarded([&] { lookout->post(awaits); });
}

// Asks peers to wake the loop's thread, then looks for what came before they could know.
// Returns whether there was something.
bool Loop::arm() noexcept {
  const Topics topics = waiters_.load() == 0 ? topics_.load() : 0;
  doorbell_.thread_topics.store(topics | kUrgentTopic);
  Bell::full_fence();
  if (turn()) return true;
  post_lookout(has_work(topics));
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

void Loop::unlock() noexcept {
  set_owner({});
  Queue<Action> actions = std::exchange(deferred_, {});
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

bool Loop::try_turn(bool as_waiter) {
  if (contenders_.load(std::memory_order_relaxed) != 0 || !mutex_.try_lock()) return false;
  set_owner(std::this_thread::get_id());
  if (lookout_ != nullptr && as_waiter && sleepers_.load(std::memory_order_relaxed) == 0) {
    lookout_->relieve();
  }
  const bool progressed = turn();
  if (progressed) doorbell_.bell.ring(kLocalTopic);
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
    const bool progressed = turn() || arm();
    if (progressed || handle_events) doorbell_.bell.ring(kLocalTopic);
    if (!progressed) break;
    doorbell_.thread_topics.store(0, std::memory_order_relaxed);
    unlock();
    Spinner spinner(spin_policy());
    while (waiters_.load(std::memory_order_relaxed) == 0 && has_work(topics_.load())) {
      if (try_turn(false)) {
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
  const Time next = thread_ticks_ ? next_tick_.load() : kNever;
  unlock();
  return next;
}

// The analysis cannot tell that two references name one loop, so callers use assert_held().
PLAIT_NO_THREAD_SAFETY_ANALYSIS Loop::Access::Access(Loop& loop) : loop_(loop) { loop_.lock(); }

Loop::Access::~Access() {
  loop_.assert_held();
  loop_.turn();
  bool wake = false;
  if (has_work(loop_.topics_.load()) && loop_.waiters_.load() == 0 && !loop_.thread_awake_) {
    wake = loop_.arm() || !loop_.thread_ticks_;
  }
  loop_.doorbell_.bell.ring(kLocalTopic);
  if (wake) loop_.wake_thread_();
  loop_.unlock();
}

Loop::Waiter::Waiter(Loop& loop) : loop_(loop) {
  loop_.waiters_.fetch_add(1);
  std::atomic<Topics>& thread_topics = loop_.doorbell_.thread_topics;
  if (has_work(thread_topics.load(std::memory_order_relaxed))) thread_topics &= kUrgentTopic;
}

Loop::Waiter::~Waiter() {
  if (loop_.waiters_.fetch_sub(1) == 1 && has_work(loop_.topics_.load())) {
    const Access hand_over(loop_);
  }
}

bool Loop::Waiter::wait(const std::function<bool()>& done, Time deadline,
                        const std::function<void()>& on_tick) {
  constexpr int kTurnsPerClockRead = 16;
  Spinner spinner(loop_.spin_policy());
  Time next_on_tick = kNever;
  for (int turns = 0; !done();) {
    if (loop_.try_turn(true)) {
      spinner.reset();
      if (++turns % kTurnsPerClockRead != 0) continue;
    } else if (spinner.pause()) {
      continue;
    } else {
      // Peers that rang before listen() are seen by this turn, which is why it cannot be skipped.
      loop_.lock();
      const uint32_t ticket = loop_.bell().listen(loop_.topics_.load() | kLocalTopic);
      const bool progressed = loop_.turn();
      if (progressed) loop_.bell().ring(kLocalTopic);
      if (!progressed) {
        loop_.sleepers_.fetch_add(1, std::memory_order_relaxed);
        loop_.post_lookout(true);
      }
      loop_.unlock();
      if (progressed) {
        spinner.reset();
      } else {
        if (!done() && !loop_.failed())
          loop_.bell().sleep(ticket, std::min(deadline, loop_.next_tick_.load()));
        loop_.sleepers_.fetch_sub(1, std::memory_order_relaxed);
      }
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
