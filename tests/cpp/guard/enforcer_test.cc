#include "guard/enforcer.h"

#include <gtest/gtest.h>

#include <future>

namespace plait::guard {
namespace {

TEST(Enforcer, AbortsAlthoughTheDriverBlocksQuestionsUntilThen) {
  std::promise<void> abort;
  const std::shared_future<void> aborted = abort.get_future();
  std::atomic<bool> gave_up{false};
  GuardOptions options;
  options.abort = [&](uint64_t) { abort.set_value(); };
  options.mark_devices = [&] {
    if (aborted.wait_for(std::chrono::seconds(30)) != std::future_status::ready) gave_up = true;
    return [] { return true; };
  };
  Enforcer enforcer(options);
  EXPECT_FALSE(enforcer.devices_finish(Seconds(0.01)));
  enforcer.free_rank(Seconds(0.01), {1}, [] { return false; }, "the report");
  enforcer.await_aborts();
  EXPECT_EQ(aborted.wait_for(Seconds::zero()), std::future_status::ready);
  EXPECT_TRUE(enforcer.devices_finish(Seconds(30)));
  EXPECT_FALSE(gave_up);
}

}  // namespace
}  // namespace plait::guard
