#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/fd.h"
#include "base/loop.h"

namespace plait {

// A descriptor that becomes readable every `period`, or never if that is zero.
Fd create_timer();
void set_timer(const Fd& timer, Duration period);
// Says whether it has fired since the last call.
bool take_timer(const Fd& timer);

// The loop's own thread: sleeps in epoll, and serves the loop whenever it wakes. It ends when
// the loop fails.
class Poller final : private Loop::Lookout {
 public:
  Poller();
  ~Poller() override { stop(); }

  void start(Loop& loop);
  // Joins the thread. The loop's lock must not be held.
  void stop();
  // Gives back the descriptors. Follows stop(), and needs the loop's lock.
  void close();

  // From any thread. Other processes do the same by writing to wake_fd().
  void wake() const { signal(wake_fd_); }
  const Fd& wake_fd() const { return wake_fd_; }
  static void signal(const Fd& event_fd);

  // These three need the loop's lock, under which the handlers run. They may run for no reason.
  void watch(const Fd& fd, std::function<void()> on_readable);
  // If `accept` throws Error, as for want of descriptors, it is tried again after a moment.
  void watch_listener(const Fd& listener, std::function<void()> accept);
  void unwatch(const Fd& fd);

  // For a descriptor that a client of the loop reads in its poll(). When it is readable the loop
  // turns, but this thread is left asleep while waiters keep turning it. `before_sleep`, if any,
  // runs whenever the descriptor is about to be relied on; if that is too late it calls wake().
  // These two need the loop's lock too, and follow start().
  void watch_polled(int fd, std::function<void()> before_sleep = nullptr);
  void unwatch_polled(int fd);

 private:
  void run(Loop& loop);
  void rest(int listener);
  void end_rest();
  void relieve() override;
  void post(bool awaits) override;
  void set_posted(bool posted);

  Loop* loop_ = nullptr;
  Fd epoll_;
  Fd wake_fd_;
  std::unordered_map<int, std::function<void()>> handlers_;
  std::unordered_map<int, std::function<void()>> polled_;
  Fd relief_timer_ = create_timer();  // Runs while the lookout is relieved.
  bool posted_ = true;
  bool waiter_polled_ = false;  // Since the timer last fired.
  // Listeners that are left unwatched for now. Only this thread uses these two.
  std::vector<int> resting_;
  Time rest_end_ = kNever;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace plait
