#include "guard/deadlocks.h"

#include <gmock/gmock.h>

namespace plait::guard {
namespace {

using testing::ElementsAre;

TEST(FindDeadlocks, FindsEachCycleOnceAndLeavesOutThoseWhoOnlyWaitForIt) {
  const std::vector<Deadlock> found = find_deadlocks({{3}, {3}, {1}, {2}, {5}, {4}, {}});
  ASSERT_EQ(found.size(), 2U);
  EXPECT_THAT(found[0].cycle, ElementsAre(1, 3, 2));
  EXPECT_THAT(found[0].ranks, testing::UnorderedElementsAre(1, 2, 3));
  EXPECT_THAT(found[1].cycle, ElementsAre(4, 5));
}

TEST(FindDeadlocks, ACycleThatAlsoWaitsForAFreeRankIsNone) {
  EXPECT_THAT(find_deadlocks({{1}, {0, 2}, {3}, {}}), testing::IsEmpty());
}

}  // namespace
}  // namespace plait::guard
