#include "base/loop.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace plait {
namespace {

// A transport always listens for urgent messages; that alone is no reason to spin or tick.
bool has_work(Topics topics) { return (topics & ~kUrgentTopic) != 0; }

}  // namespace

Loop::Loop(const Clock& clock, Doorbell& doorbell, std::function<void()> wake_thread)
    : clock_(clock), doorbell_(doorbell), wake_thread_(std::move(wake_thread)) {}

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
  if (!std::exchange(client.active_, true)) clients_.push_back(&client);
}

void Loop::remove(Client& client) {
  // The slot stays until the end of the turn, which may be walking the list.
  if (std::exchange(client.active_, false)) *std::ranges::find(clients_, &client) = nullptr;
  std::erase(unflushed_, &client);
}

void Loop::flush() {
  for (Client* const client : unflushed_) client->flush();
  unflushed_.clear();
}

bool Loop::turn() {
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

void Loop::tick_if_due() {
  const Time now = clock_.now();
  if (now < next_tick_.load()) return;
  next_tick_ = now + kTick;
  turn();  // What has arrived counts before any deadline does.
  for (size_t i = 0; i < clients_.size(); ++i) {
    if (clients_[i] != nullptr) clients_[i]->tick(now);
  }
  pending_.tick(now);  // After the clients, so that a lost peer is named rather than timed out.
  doorbell_.bell.ring(kLocalTopic);
}

// Asks peers to wake the loop's thread, then looks for what came before they could know.
// Returns whether there was something.
bool Loop::arm() {
  const Topics topics = waiters_.load() == 0 ? topics_.load() : 0;
  doorbell_.thread_topics.store(topics | kUrgentTopic);
  Bell::full_fence();
  if (turn()) return true;
  if (lookout_ != nullptr) lookout_->post(has_work(topics));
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

void Loop::unlock() {
  set_owner({});
  if (deferred_.empty()) return mutex_.unlock();
  const auto actions = std::exchange(deferred_, {});
  mutex_.unlock();
  for (const auto& action : actions) action();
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
  if (handle_events) handle_events();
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

Loop::Access::Access(Loop& loop) : loop_(loop) { loop_.lock(); }

Loop::Access::~Access() {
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
        if (loop_.lookout_ != nullptr) loop_.lookout_->post(true);
      }
      loop_.unlock();
      if (progressed) {
        spinner.reset();
      } else {
        if (!done()) loop_.bell().sleep(ticket, std::min(deadline, loop_.next_tick_.load()));
        loop_.sleepers_.fetch_sub(1, std::memory_order_relaxed);
      }
    }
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
