// Paces the polls of a thread that waits, until it is time to sleep. A Spinner belongs to one
// thread.

#include "base/wait.h"

#include <sched.h>

namespace plait {
namespace {

// Reading the clock costs more than a poll, so the first polls and most later ones skip it.
constexpr uint32_t kPollsPerClockRead = 32;

void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

bool Spinner::pause() {
  if (polls_++ == 0) {
    yielding_ = policy_.busy == Duration::zero();
    start_ = Time();
  }
  if (!yielding_ && polls_ % kPollsPerClockRead != 0) {
    relax_cpu();
    return true;
  }
  const Time now = std::chrono::steady_clock::now();
  if (start_ == Time()) start_ = now;
  yielding_ = now - start_ >= policy_.busy;
  if (now - start_ >= policy_.busy + policy_.yielding) return false;
  if (yielding_) ::sched_yield();
  return true;
}

}  // namespace plait
