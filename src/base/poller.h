#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/fd.h"
#include "base/loop.h"

namespace plait {

// Periodic timers (timerfd). A timer becomes readable every `period`, or never if that is zero.
Fd create_timer();
void set_timer(const Fd& timer, Duration period);
// Returns whether the timer has fired since the last call.
bool take_timer(const Fd& timer);

// The loop's own thread ("plait-loop"). It sleeps in epoll, and whenever it wakes it runs the
// handlers of readable descriptors and serves the loop. It ends at stop(), or when the loop fails.
// The event loop's lock guards the state, except where a field says otherwise. Callers hold that
// lock where a method says so. See loop.h for clients, turns and Waiters.
class Poller final : private Loop::IoWatcher {
 public:
  Poller();
  ~Poller() override { stop(); }

  void start(Loop& loop);
  // Joins the thread. The loop's lock must not be held.
  void stop();
  // Closes the poller's descriptors. Call it after stop(), under the loop's lock.
  void close();

  // Makes the thread serve the loop. Safe on any thread. Other processes wake it by calling
  // signal() on their copy of wake_fd().
  void wake() const { signal(wake_fd_); }
  const Fd& wake_fd() const { return wake_fd_; }
  static void signal(const Fd& event_fd);

  // These three need the loop's lock, under which the handlers run. A handler may be called
  // spuriously. The caller keeps the descriptor, and unwatches it before closing it.
  void watch(const Fd& fd, std::function<void()> on_readable);
  // If `accept` throws Error, as when descriptors run out, it is tried again after a short delay.
  void watch_listener(const Fd& listener, std::function<void()> accept);
  void unwatch(const Fd& fd);

  // For a descriptor that a client of the loop reads in its poll(). When it is readable this thread
  // turns the loop. While Waiters keep turning the loop the descriptor is not watched, so this
  // thread stays asleep. `before_sleep`, if any, runs whenever a thread is about to rely on the
  // descriptor to be woken. It must call wake() if events are already pending. Call these two under
  // the loop's lock too, and only after start().
  void watch_polled(int fd, std::function<void()> before_sleep = nullptr);
  void unwatch_polled(int fd);

 private:
  void run(Loop& loop);
  void pause_listener(int listener);
  void resume_listeners();
  void pause() override;
  void resume(bool has_pending_work) override;
  void set_watching(bool watching);

  Loop* loop_ = nullptr;
  Fd epoll_;
  Fd wake_fd_;
  std::unordered_map<int, std::function<void()>> handlers_;
  std::unordered_map<int, std::function<void()>> polled_;
  Fd resume_timer_ = create_timer();  // Runs while `watching_` is false.
  bool watching_ = true;              // Whether epoll watches the descriptors in `polled_`.
  bool waiter_polled_ = false;        // A Waiter has polled since the timer last fired.
  // Listeners that failed to accept, and when to watch them again. Only the loop's thread uses
  // these.
  std::vector<int> paused_listeners_;
  Time accept_retry_at_ = kNever;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace plait
