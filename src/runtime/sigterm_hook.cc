// The SIGTERM handler, and the thread that runs the hooks for it. Signals concern the whole
// process, so the state is process-wide. The handler uses only atomics and async-signal-safe calls.
//
// The handler wakes the thread, waits for it, and then passes the signal on. Were it to return at
// once, the program could see a peer die meanwhile, and exit with another status. But the
// interrupted thread may hold a lock that a capture needs. So if the captures take long the handler
// does return, and a timer sends the signal again when they are done, or at the deadline.

#include "runtime/sigterm_hook.h"

#include <semaphore.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "plait/mutex.h"

namespace plait {
namespace {

using SignalAction = struct sigaction;
using SignalHandler = void (*)(int, siginfo_t*, void*);

constexpr Duration kCaptureWait = std::chrono::milliseconds(200);
constexpr Duration kSaveTimeout = std::chrono::seconds(10);
// A program may install a handler at any time, which replaces Plait's. The thread looks this often.
constexpr Duration kReinstallPeriod = std::chrono::milliseconds(100);

// The program's actions that Plait's handler has replaced. Each has a handler function of its own,
// since a program's handler may in turn call the one that it has replaced. An entry never changes
// once its function has been installed.
constexpr size_t kMaxReplacedActions = 8;
std::array<SignalAction, kMaxReplacedActions> replaced_actions;
size_t replaced_count = 0;

timespec to_timespec(std::chrono::nanoseconds time) {
  return {time.count() / 1'000'000'000, time.count() % 1'000'000'000};
}

SignalAction sigterm_action() {
  SignalAction action{};
  ::sigaction(SIGTERM, nullptr, &action);
  return action;
}

bool is_same_action(const SignalAction& a, const SignalAction& b) {
  return a.sa_handler == b.sa_handler && a.sa_flags == b.sa_flags;
}

void reset_sigterm() {
  SignalAction action{};
  action.sa_handler = SIG_DFL;
  ::sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

class SigtermHook::Watcher {
 public:
  // This process's watcher. It is never destroyed, since a handler may be using it.
  static Watcher& get() {
    Watcher* known = instance_.load();
    if (known != nullptr && known->pid_ == ::getpid()) return *known;
    auto* const made = new Watcher();
    if (instance_.compare_exchange_strong(known, made)) return *made;
    ::timer_delete(made->timer_);
    delete made;
    return *known;
  }

  void add(SigtermHook& hook) {
    const ScopedLock changing(thread_mutex_);
    const ScopedLock lock(mutex_);
    hooks_.reserve(hooks_.size() + 1);
    if (hooks_.empty()) thread_ = start_thread("plait-sigterm", [this] { run(); });
    hooks_.push_back(&hook);
    serving_ = true;
    install();
  }

  void finish(SigtermHook& hook, const std::function<void()>& last) {
    const ScopedLock lock(mutex_);
    hook.capture_ = nullptr;
    last();
  }

  void remove(SigtermHook& hook) {
    const ScopedLock changing(thread_mutex_);
    {
      const ScopedLock lock(mutex_);
      std::erase(hooks_, &hook);
      if (!hooks_.empty()) return;
      if (const auto index = index_of(sigterm_action())) {
        ::sigaction(SIGTERM, &replaced_actions[*index], nullptr);
      }
    }
    ::sem_post(&wake_);
    thread_.join();
  }

 private:
  Watcher() {
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGTERM;
    event.sigev_value.sival_ptr = this;
    if (::timer_create(CLOCK_MONOTONIC, &event, &timer_) != 0) {
      throw_system_error("cannot create a timer");
    }
    ::sem_init(&wake_, 0, 0);
  }

  template <size_t index>
  static void handle(int /*number*/, siginfo_t* info, void* context) {
    const int error = errno;
    on_signal(index, info, context);
    errno = error;
  }
  static SignalHandler handler(size_t index) {
    static constexpr std::array<SignalHandler, kMaxReplacedActions> kHandlers = {
        handle<0>, handle<1>, handle<2>, handle<3>, handle<4>, handle<5>, handle<6>, handle<7>};
    return kHandlers[index];
  }
  // Nothing unless the action is one of Plait's.
  static std::optional<size_t> index_of(const SignalAction& action) {
    for (size_t index = 0; index < kMaxReplacedActions; ++index) {
      if (action.sa_sigaction == handler(index)) return index;
    }
    return std::nullopt;
  }

  // Puts Plait's handler in front of the program's action, unless it is there already.
  void install() PLAIT_REQUIRES(mutex_) {
    const SignalAction current = sigterm_action();
    if (current.sa_handler == SIG_IGN || index_of(current)) return;
    size_t index = 0;
    while (index < replaced_count && !is_same_action(replaced_actions[index], current)) ++index;
    if (index == kMaxReplacedActions) return;
    if (index == replaced_count) replaced_actions[replaced_count++] = current;
    SignalAction action = current;
    action.sa_sigaction = handler(index);
    action.sa_flags = static_cast<int>((current.sa_flags | SA_SIGINFO) & ~SA_RESETHAND);
    if (current.sa_handler == SIG_DFL) action.sa_flags |= SA_RESTART;
    SignalAction found{};
    ::sigaction(SIGTERM, &action, &found);
    // The program may have changed the action since it was read.
    if (!is_same_action(found, current)) ::sigaction(SIGTERM, &found, nullptr);
  }

  static void on_signal(size_t index, siginfo_t* info, void* context) {
    // If another handler is installed, this is a call from that one, and no new signal.
    const bool is_installed = index_of(sigterm_action()) == index;
    Watcher& watcher = *instance_.load();
    if (is_installed && watcher.pid_ == ::getpid() && !watcher.await_hooks(*info)) return;
    const SignalAction& action = replaced_actions[index];
    if (action.sa_handler == SIG_DFL) {
      if (!is_installed) return;
      reset_sigterm();
      ::raise(SIGTERM);
      return;
    }
    if (is_installed && (action.sa_flags & SA_RESETHAND) != 0) reset_sigterm();
    if ((action.sa_flags & SA_SIGINFO) != 0) return action.sa_sigaction(SIGTERM, info, context);
    action.sa_handler(SIGTERM);
  }

  // Has the hooks run, and waits for them. Returns false if the signal will come again instead.
  // When it does, `info` becomes that of the original.
  bool await_hooks(siginfo_t& info) {
    if (info.si_code == SI_TIMER && info.si_value.sival_ptr == this) {
      info = postponed_info_;
      await(saved_, requested_, postponed_deadline_);
      return true;
    }
    const Time start = std::chrono::steady_clock::now();
    const uint64_t request = ++requested_;
    ::sem_post(&wake_);
    if (await(captured_, request, start + kCaptureWait)) {
      await(saved_, request, start + kSaveTimeout);
      return true;
    }
    // A signal merges with one that is postponed already, as pending ones do.
    if (is_postponed() || postponing_.exchange(true)) return false;
    postponed_info_ = info;
    postponed_deadline_ = start + kSaveTimeout;
    resend_after(kSaveTimeout - kCaptureWait);
    resend_due_ = true;
    postponing_ = false;
    if (captured_ >= request) resend_now();
    return false;
  }

  // Returns false if `deadline` passes before `counter` reaches `request`.
  bool await(const std::atomic<uint64_t>& counter, uint64_t request, Time deadline) const {
    const timespec pause = to_timespec(std::chrono::milliseconds(1));
    while (counter < request && serving_) {
      if (std::chrono::steady_clock::now() >= deadline) return false;
      ::nanosleep(&pause, nullptr);
    }
    return true;
  }

  void resend_after(Duration delay) const {
    const itimerspec setting{.it_interval = {}, .it_value = to_timespec(delay)};
    ::timer_settime(timer_, 0, &setting, nullptr);
  }
  bool is_postponed() const {
    return resend_due_ && std::chrono::steady_clock::now() < postponed_deadline_.load();
  }
  void resend_now() {
    if (is_postponed() && resend_due_.exchange(false)) resend_after(std::chrono::nanoseconds(1));
  }

  void run() {
    while (true) {
      const timespec until =
          to_timespec(std::chrono::system_clock::now().time_since_epoch() + kReinstallPeriod);
      ::sem_timedwait(&wake_, &until);
      const ScopedLock lock(mutex_);
      if (const uint64_t request = requested_; request != saved_) run_hooks(request);
      if (hooks_.empty()) break;
      install();
    }
    serving_ = false;
    resend_now();
  }

  void run_hooks(uint64_t request) PLAIT_REQUIRES(mutex_) {
    // Destroyed last, since freeing memory may need a lock that the interrupted thread holds.
    std::vector<Save> saves;
    try {
      for (const SigtermHook* hook : hooks_) {
        if (hook->capture_) saves.push_back(hook->capture_());
      }
      captured_ = request;
      resend_now();
      for (const Save& save : saves) save();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the signal goes on anyway.
    }
    captured_ = saved_ = request;
    resend_now();
  }

  static inline std::atomic<Watcher*> instance_{nullptr};

  const pid_t pid_ = ::getpid();
  sem_t wake_{};
  timer_t timer_{};
  std::atomic<bool> serving_{false};
  // The number of the latest signal, and of the latest for which each step is done.
  std::atomic<uint64_t> requested_{0};
  std::atomic<uint64_t> captured_{0};
  std::atomic<uint64_t> saved_{0};
  // A signal that the timer will send again. The handler that sets `postponing_` writes the rest.
  std::atomic<bool> postponing_{false};
  std::atomic<bool> resend_due_{false};
  std::atomic<Time> postponed_deadline_{};
  siginfo_t postponed_info_{};

  Mutex thread_mutex_;  // Taken before `mutex_`.
  std::thread thread_ PLAIT_GUARDED_BY(thread_mutex_);
  Mutex mutex_;  // Held while hooks run. Also guards the adding of replaced actions.
  std::vector<SigtermHook*> hooks_ PLAIT_GUARDED_BY(mutex_);
};

SigtermHook::SigtermHook(Capture capture) : watcher_(Watcher::get()), capture_(std::move(capture)) {
  watcher_.add(*this);
}

SigtermHook::~SigtermHook() { watcher_.remove(*this); }

void SigtermHook::finish(const std::function<void()>& last) { watcher_.finish(*this, last); }

}  // namespace plait
