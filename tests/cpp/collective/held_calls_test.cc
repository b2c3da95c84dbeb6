// The order in which HeldCalls lets calls go. The test plays the engine.

#include "group/held_calls.h"

#include "collective/fixture.h"

namespace plait::fake {
namespace {

class HeldCallsTest : public testing::Test {
 protected:
  // A call that adds its name to `posted`, and then runs `action`.
  std::shared_ptr<HeldCalls::Held> hold(
      char name, HeldCalls::QueueKey queue, bool ready,
      const std::function<void()>& action = [] {}) {
    const auto request = std::make_shared<Request>(Call(Operation::recv));
    completions[name] = request->completion;
    const auto post = [this, name, action](Request& /*request*/) {
      posted += name;
      action();
    };
    return held.hold({request, post, queue, ready});
  }

  GroupMember member{0, 2};
  HeldCalls held{member.services, member.channel};
  std::map<char, std::shared_ptr<Completion>> completions;
  std::string posted;
};

TEST_F(HeldCallsTest, AQueueLetsItsCallsGoInOrder) {
  const auto a = hold('a', 1, false);
  hold('b', 1, true);
  const auto c = hold('c', 1, false);
  const auto d = hold('d', 1, false);
  held.release(*d, {});
  EXPECT_EQ(posted, "");
  held.release(*a, {});
  EXPECT_EQ(posted, "ab");
  EXPECT_EQ(held.pending(), 2U);
  held.release(*c, {});
  EXPECT_EQ(posted, "abcd");
  EXPECT_EQ(held.pending(), 0U);
}

TEST_F(HeldCallsTest, QueuesDoNotHoldUpEachOther) {
  hold('a', 1, false);
  const auto b = hold('b', 2, false);
  EXPECT_TRUE(held.occupied(2));
  held.release(*b, {});
  EXPECT_EQ(posted, "b");
  EXPECT_TRUE(held.occupied(1));
  EXPECT_FALSE(held.occupied(2));
  EXPECT_TRUE(held.describe(completions['a']->operation).value().local);
  EXPECT_FALSE(held.describe(completions['b']->operation).has_value());
}

TEST_F(HeldCallsTest, AFailureWhilePostingEndsTheCallsBehind) {
  const auto a = hold('a', 1, false, [&] { held.fail_all({Failure::Kind::peer, "gone"}); });
  const auto b = hold('b', 1, true);
  hold('c', 2, false);
  held.release(*a, {});
  EXPECT_EQ(posted, "a");
  EXPECT_TRUE(completions['b']->failure && completions['c']->failure);
  EXPECT_EQ(b->request, nullptr);  // So its instruction will not release it.
  EXPECT_EQ(held.pending(), 0U);
}

}  // namespace
}  // namespace plait::fake
