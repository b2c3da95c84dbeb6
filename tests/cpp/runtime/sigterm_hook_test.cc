#include "runtime/sigterm_hook.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <mutex>

namespace plait {
namespace {

SigtermHook::Save print(const char* text) {
  return [text] { std::fputs(text, stderr); };
}

[[noreturn]] void sleep_for_good() {
  while (true) ::pause();
}

void raise_with_two_hooks() {
  const SigtermHook first([] { return print("one "); });
  const SigtermHook second([] { return print("two"); });
  std::raise(SIGTERM);
}

void raise_under_the_lock_of_a_capture() {
  std::mutex mutex;
  const SigtermHook hook([&] {
    const std::scoped_lock lock(mutex);
    return print("saved");
  });
  {
    const std::scoped_lock lock(mutex);
    std::raise(SIGTERM);
  }
  sleep_for_good();
}

void raise_while_finishing() {
  {
    SigtermHook hook([] { return print("captured "); });
    hook.finish([] {
      std::raise(SIGTERM);
      std::fputs("finished", stderr);
    });
  }
  sleep_for_good();
}

TEST(SigtermHookDeathTest, EveryHookSavesBeforeTheProcessDies) {
  EXPECT_EXIT(raise_with_two_hooks(), testing::KilledBySignal(SIGTERM), "one two");
}

TEST(SigtermHookDeathTest, TheInterruptedThreadMayHoldALockThatTheCaptureNeeds) {
  EXPECT_EXIT(raise_under_the_lock_of_a_capture(), testing::KilledBySignal(SIGTERM), "saved");
}

TEST(SigtermHookDeathTest, TheSignalWaitsForTheLastAction) {
  EXPECT_EXIT(raise_while_finishing(), testing::KilledBySignal(SIGTERM), "^finished$");
}

}  // namespace
}  // namespace plait
