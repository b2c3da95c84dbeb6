// Starts named threads that block all signals but faults, and have their thread-local storage
// allocated in advance. The only state is a thread-local flag.

#include "base/thread.h"

#include <pthread.h>
#include <semaphore.h>

#include <csignal>
#include <exception>
#include <system_error>
#include <utility>

#include "base/scope_exit.h"
#include "base/text.h"
#include "plait/error.h"

namespace plait {
namespace {

thread_local bool is_plait_thread = false;

}  // namespace

void allocate_thread_locals() {
  // Each library has its own block of storage, so touch Plait's and the C++ runtime's.
  [[maybe_unused]] const volatile bool of_plait = is_plait_thread;
  [[maybe_unused]] const volatile int of_the_runtime = std::uncaught_exceptions();
}

bool on_plait_thread() { return is_plait_thread; }

std::thread start_thread(const char* name, std::function<void()> body) {
  // A new thread inherits the signal mask of the one that starts it.
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  ::pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  const ScopeExit unblock([&] { ::pthread_sigmask(SIG_SETMASK, &previous, nullptr); });
  try {
    sem_t started;  // Unlike a promise, it never allocates.
    ::sem_init(&started, 0, 0);
    std::thread thread([body = std::move(body), &started] {
      allocate_thread_locals();
      is_plait_thread = true;
      ::sem_post(&started);
      body();
    });
    // Wait, or the caller could use up all memory before the thread has its thread-local storage.
    while (::sem_wait(&started) != 0) continue;
    ::pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& error) {
    throw Error(str_format("cannot start thread {}: {}", name, error.what()));
  }
}

}  // namespace plait
