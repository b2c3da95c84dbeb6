#include "base/thread.h"

#include <pthread.h>
#include <semaphore.h>

#include <csignal>
#include <exception>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "plait/error.h"

namespace plait {
namespace {

// A new thread inherits the signal mask of the one that starts it.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    ::pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

thread_local bool is_plait_thread = false;

}  // namespace

void allocate_thread_locals() {
  [[maybe_unused]] const volatile bool of_plait = is_plait_thread;
  [[maybe_unused]] const volatile int of_the_runtime = std::uncaught_exceptions();
}

bool on_plait_thread() { return is_plait_thread; }

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  try {
    sem_t started;  // Unlike a promise, it never allocates.
    ::sem_init(&started, 0, 0);
    std::thread thread([body = std::move(body), &started] {
      allocate_thread_locals();
      is_plait_thread = true;
      ::sem_post(&started);
      body();
    });
    // Else the caller could use up the memory before the thread has its own.
    while (::sem_wait(&started) != 0) continue;
    ::pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& error) {
    throw Error(concat("cannot start thread ", name, ": ", error.what()));
  }
}

}  // namespace plait
