#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <new>
#include <stdexcept>

#include "base/loop.h"

namespace plait {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// Throws in one of a client's methods.
class Thrower final : public Loop::Pollable {
 public:
  enum class Place : uint8_t { poll, tick, flush };

  explicit Thrower(Place place) : place_(place) {}

  int calls_after_throwing = -1;

 private:
  void reach(Place place) {
    if (calls_after_throwing >= 0) ++calls_after_throwing;
    if (place != place_) return;
    calls_after_throwing = 0;
    throw std::bad_alloc();
  }
  bool poll() override {
    reach(Place::poll);
    return false;
  }
  void tick(Time /*now*/) override { reach(Place::tick); }
  void flush() override { reach(Place::flush); }
  Topics topics() const override { return kLocalTopic; }

  const Place place_;
};

class LoopFailure : public testing::Test {
 protected:
  LoopFailure() {
    loop.locked([&] { loop.on_failure([this](const Failure&) { ++failures; }); });
  }

  void expect_failed_with(const char* text) {
    const auto throws_it = ThrowsMessage<Error>(HasSubstr(text));
    EXPECT_THAT([&] { Loop::Waiter(loop).wait([] { return false; }); }, throws_it);
    EXPECT_THAT([&] { loop.locked([] { ADD_FAILURE(); }); }, throws_it);
    loop.locked_noexcept([] { ADD_FAILURE(); });
    EXPECT_TRUE(Loop::Waiter(loop).wait([] { return true; }));
    EXPECT_EQ(failures, 1);
  }

  const SystemClock clock;
  Doorbell doorbell;
  Loop loop{clock, doorbell, [] {}};
  int failures = 0;
};

class LoopFailureIn : public LoopFailure, public testing::WithParamInterface<Thrower::Place> {};

TEST_P(LoopFailureIn, AClientEndsAllWaitsAndNoClientRunsAgain) {
  Thrower thrower(GetParam());
  loop.locked([&] {
    loop.activate(thrower);
    loop.flush_later(thrower);
  });
  expect_failed_with("out of memory");
  EXPECT_EQ(loop.serve(), kNever);
  EXPECT_EQ(thrower.calls_after_throwing, 0);
}

INSTANTIATE_TEST_SUITE_P(, LoopFailureIn,
                         testing::Values(Thrower::Place::poll, Thrower::Place::tick,
                                         Thrower::Place::flush));

TEST_F(LoopFailure, AnEventHandlerGivesItsMessage) {
  loop.serve([] { throw Error("no such event"); });
  expect_failed_with("no such event");
}

TEST_F(LoopFailure, ADeferredActionDoesNotLoseTheNext) {
  bool ran = false;
  loop.locked([&] {
    loop.defer([] { throw std::logic_error("deferred"); });
    loop.defer([&] { ran = true; });
  });
  EXPECT_TRUE(ran);
  expect_failed_with("deferred");
}

TEST_F(LoopFailure, ARefusalLeavesTheLoopRunningButBadAllocDoesNot) {
  EXPECT_THROW(loop.locked([] { throw ArgumentError("refused"); }), ArgumentError);
  EXPECT_FALSE(loop.failed());
  EXPECT_THROW(loop.locked([] { throw std::bad_alloc(); }), Error);
  expect_failed_with("out of memory");
}

#ifndef NDEBUG
using LoopOwnershipDeathTest = LoopFailure;

TEST_F(LoopOwnershipDeathTest, AThreadWithoutTheLockIsCaught) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(loop.defer([] {}), "does not hold the loop's lock");
}
#endif

}  // namespace
}  // namespace plait
