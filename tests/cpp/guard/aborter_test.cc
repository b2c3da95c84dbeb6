#include "guard/aborter.h"

#include <gtest/gtest.h>

#include <future>

namespace plait::guard {
namespace {

TEST(Aborter, AbortsAlthoughTheDriverBlocksQuestionsUntilThen) {
  std::promise<void> abort;
  const std::shared_future<void> aborted = abort.get_future();
  std::atomic<bool> gave_up{false};
  GuardOptions options;
  options.abort = [&](uint64_t) { abort.set_value(); };
  options.mark_devices = [&] {
    if (aborted.wait_for(std::chrono::seconds(30)) != std::future_status::ready) gave_up = true;
    return [] { return true; };
  };
  Aborter aborter(options);
  EXPECT_FALSE(aborter.devices_finish(Seconds(0.01)));
  aborter.abort_groups(Seconds(0.01), {1}, [] { return false; }, "the report");
  aborter.await_aborts();
  EXPECT_EQ(aborted.wait_for(Seconds::zero()), std::future_status::ready);
  EXPECT_TRUE(aborter.devices_finish(Seconds(30)));
  EXPECT_FALSE(gave_up);
}

}  // namespace
}  // namespace plait::guard
