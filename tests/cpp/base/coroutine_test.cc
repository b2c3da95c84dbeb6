#include "base/coroutine.h"

#include <gtest/gtest.h>

#include <memory>

#include "plait/error.h"

namespace plait {
namespace {

Coroutine<int> inner_routine(const int& gate, std::shared_ptr<int> held) {
  co_await Until([&gate] { return gate != 0; });
  if (gate < 0) throw Error("closed");
  co_return *held;
}

Coroutine<int> outer_routine(const int& gate, std::shared_ptr<int> held) {
  Coroutine<int> inner = inner_routine(gate, std::move(held));
  co_return 1 + co_await inner;
}

TEST(Coroutine, PassesValuesAndErrorsUpAndCanEndAnywhere) {
  const auto held = std::make_shared<int>(41);
  for (const int opened : {1, -1, 0}) {
    {
      int gate = 0;
      Coroutine<int> routine = outer_routine(gate, held);
      EXPECT_TRUE(routine.poll());
      EXPECT_FALSE(routine.poll());
      gate = opened;
      routine.poll();
      ASSERT_EQ(routine.done(), opened != 0);
      if (opened > 0) {
        EXPECT_EQ(routine.result(), 42);
      } else if (opened < 0) {
        EXPECT_THROW(routine.result(), Error);
      }
    }
    EXPECT_EQ(held.use_count(), 1);
  }
}

}  // namespace
}  // namespace plait
