#include "base/wait.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>

namespace plait {
namespace {

// Nobody spins, and no tick or deadline covers for a lost wake-up: it would hang the test.
TEST(EventCount, LosesNoNotification) {
  constexpr int kRounds = 2000;
  EventCount wakeup;
  std::atomic<int> turn{0};
  const auto play = [&](int first) {
    for (int mine = first; mine < 2 * kRounds; mine += 2) {
      wait_until(wakeup, SpinPolicy::none(), [&] { return turn == mine; });
      turn = mine + 1;
      wakeup.notify();
    }
  };
  std::thread other(play, 1);
  play(0);
  other.join();
  EXPECT_EQ(turn, 2 * kRounds);
}

}  // namespace
}  // namespace plait
