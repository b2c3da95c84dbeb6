#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "base/poller.h"

namespace plait {
namespace {

// Echoes a counter that other threads raise, as a transport reads its messages.
class Echo final : public Loop::Pollable {
 public:
  std::atomic<int> asked{0};
  std::atomic<int> answered{0};
  EventCount on_answer;

 private:
  bool poll() override {
    const int latest = asked;
    if (answered.exchange(latest) == latest) return false;
    on_answer.notify();
    return true;
  }
  Topics topics() const override { return kUrgentTopic; }  // This causes no ticks.
};

TEST(Loop, ItsThreadLosesNoNotificationWhileWaitersComeAndGo) {
  constexpr int kRounds = 2000;
  const SystemClock clock;
  Doorbell doorbell;
  Poller poller;
  Loop loop(clock, doorbell, [&] { poller.wake(); });
  Echo echo;
  {
    const Loop::Lock lock(loop);
    loop.activate(echo);
  }
  poller.start(loop);
  std::jthread waiter([&] {
    for (int round = 1; round <= kRounds / 2; round += 3) {
      Loop::Waiter(loop).wait([&] { return echo.answered >= round; });
    }
  });
  for (int round = 1; round <= kRounds; ++round) {
    echo.asked = round;
    EventCount::full_fence();
    if (doorbell.notify_fenced(kUrgentTopic)) poller.wake();
    wait_until(echo.on_answer, SpinPolicy::none(), [&] { return echo.answered == round; });
  }
  waiter.join();
  poller.stop();
  EXPECT_EQ(echo.answered, kRounds);
}

TEST(Loop, DeferredActionsRunWithoutTheLock) {
  const SystemClock clock;
  Doorbell doorbell;
  Loop loop(clock, doorbell, [] {});
  bool ran = false;
  {
    const Loop::Lock lock(loop);
    loop.defer([&] {
      const Loop::Lock again(loop);
      ran = true;
    });
    EXPECT_FALSE(ran);
  }
  EXPECT_TRUE(ran);
}

}  // namespace
}  // namespace plait
