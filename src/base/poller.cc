// The loop's own thread: it sleeps in epoll, runs the handlers of readable descriptors, and serves
// the loop. It stops watching the network's descriptors while a waiting thread polls them itself.
// The event loop's lock guards the handlers and flags; `stopping_` is atomic, and only this thread
// uses the paused listeners.

#include "base/poller.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/thread.h"
#include "plait/error.h"

namespace plait {
namespace {

// After a waiting thread's last poll, the network stays unwatched for one to two of these periods.
// Calls that follow one another closely then need no epoll_ctl() and no wake-up.
constexpr Duration kResumeDelay = std::chrono::milliseconds(2);

// A listener that cannot accept stays readable, and would keep this thread spinning. So it is left
// unwatched for this long.
constexpr Duration kAcceptRetryDelay = std::chrono::milliseconds(100);

// A timeout for epoll_wait(), where -1 means none.
int milliseconds_until(Time deadline, Time now) {
  if (deadline == kNever) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - now);
  return static_cast<int>(std::max<int64_t>(left.count(), 0));
}

void add(const Fd& epoll, int fd, uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = fd}};
  if (::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    throw_system_error("cannot watch a descriptor");
  }
}

void set_watched(const Fd& epoll, int fd, bool watched) {
  epoll_event event{.events = watched ? uint32_t{EPOLLIN} : 0, .data = {.fd = fd}};
  ::epoll_ctl(epoll.get(), EPOLL_CTL_MOD, fd, &event);
}

}  // namespace

Fd create_timer() {
  return Fd::checked(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK),
                     "cannot create a timer");
}

void set_timer(const Fd& timer, Duration period) {
  const auto nanoseconds = std::chrono::nanoseconds(period).count();
  const timespec every{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  const itimerspec setting{.it_interval = every, .it_value = every};
  ::timerfd_settime(timer.get(), 0, &setting, nullptr);
}

bool take_timer(const Fd& timer) {
  uint64_t count = 0;
  return ::read(timer.get(), &count, sizeof(count)) > 0;
}

Poller::Poller()
    : epoll_(Fd::checked(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll instance")),
      wake_fd_(Fd::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd")) {
  // Edge-triggered: every write wakes epoll, so the eventfd's counter never has to be read.
  add(epoll_, wake_fd_.get(), EPOLLIN | EPOLLET);
  watch(resume_timer_, [this] {
    if (take_timer(resume_timer_) && !std::exchange(waiter_polled_, false))
      resume(/*has_pending_work=*/true);
  });
}

void Poller::start(Loop& loop) {
  loop_ = &loop;
  thread_ = start_thread("plait-loop", [this, &loop] { run(loop); });
}

void Poller::stop() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  wake();
  if (thread_.get_id() != std::this_thread::get_id()) thread_.join();
}

void Poller::close() {
  epoll_ = {};
  wake_fd_ = {};
  resume_timer_ = {};
}

void Poller::signal(const Fd& event_fd) { ::eventfd_write(event_fd.get(), 1); }

void Poller::watch(const Fd& fd, std::function<void()> on_readable) {
  if (loop_ != nullptr) loop_->assert_held();
  add(epoll_, fd.get(), EPOLLIN);
  handlers_[fd.get()] = std::move(on_readable);
}

void Poller::watch_listener(const Fd& listener, std::function<void()> accept) {
  watch(listener, [this, fd = listener.get(), accept = std::move(accept)] {
    try {
      accept();
    } catch (const Error&) {
      pause_listener(fd);
    }
  });
}

void Poller::pause_listener(int listener) {
  set_watched(epoll_, listener, /*watched=*/false);
  paused_listeners_.push_back(listener);
  accept_retry_at_ = loop_->now() + kAcceptRetryDelay;
}

void Poller::resume_listeners() {
  for (const int listener : std::exchange(paused_listeners_, {})) {
    if (handlers_.contains(listener)) set_watched(epoll_, listener, /*watched=*/true);
  }
  accept_retry_at_ = kNever;
}

void Poller::unwatch(const Fd& fd) {
  if (handlers_.erase(fd.get()) != 0) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd.get(), nullptr);
}

void Poller::watch_polled(int fd, std::function<void()> before_sleep) {
  loop_->assert_held();
  if (polled_.empty()) loop_->set_io_watcher(this);
  add(epoll_, fd, watching_ ? uint32_t{EPOLLIN} : 0);
  polled_[fd] = std::move(before_sleep);
  wake();
}

void Poller::unwatch_polled(int fd) {
  if (polled_.erase(fd) == 0) return;
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  if (!polled_.empty()) return;
  loop_->set_io_watcher(nullptr);
  set_watching(true);
}

void Poller::pause() {
  waiter_polled_ = true;
  if (watching_) set_watching(false);
}

void Poller::resume(bool has_pending_work) {
  if (!watching_ && !has_pending_work) return;
  if (!watching_) set_watching(true);
  for (const auto& [fd, before_sleep] : polled_) {
    if (before_sleep) before_sleep();
  }
}

void Poller::set_watching(bool watching) {
  watching_ = watching;
  for (const auto& [fd, before_sleep] : polled_) set_watched(epoll_, fd, watching);
  set_timer(resume_timer_, watching ? Duration::zero() : kResumeDelay);
}

void Poller::run(Loop& loop) {
  std::array<epoll_event, 64> events{};
  int count = 0;
  const auto handle_events = [&] {
    if (!paused_listeners_.empty() && loop.now() >= accept_retry_at_) resume_listeners();
    for (int i = 0; i < count; ++i) {
      const auto found = handlers_.find(events[i].data.fd);
      // A copy, since the handler may unwatch itself.
      if (found != handlers_.end()) std::function<void()>(found->second)();
    }
  };
  while (!stopping_) {
    const Time next = loop.serve(std::cref(handle_events));  // Allocates nothing.
    if (loop.failed()) return;  // Nobody would read the descriptors that are ready.
    count = ::epoll_wait(epoll_.get(), events.data(), events.size(),
                         milliseconds_until(std::min(next, accept_retry_at_), loop.now()));
  }
}

}  // namespace plait
