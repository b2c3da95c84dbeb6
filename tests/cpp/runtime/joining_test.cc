// Newcomers, with processes as threads.

#include <gmock/gmock.h>

#include <array>
#include <latch>

#include "base/random.h"
#include "base/text.h"
#include "cluster/protocol.h"
#include "rendezvous/join_dialler.h"
#include "runtime/ranks.h"

namespace plait {
namespace {

Group grow_to(Group group, int size) {
  while (group.size() < size) {
    std::array<int32_t, 1> waiting = {group.waiting()};
    group.all_reduce(waiting, ReduceOp::max);
    if (waiting[0] > 0) group = group.grow();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::array<int32_t, 1> count = {1};
  group.all_reduce(count);
  EXPECT_EQ(count[0], size);
  return group;
}

TEST(Joining, AJobGrowsAndTakesBackARankThatItLeftOut) {
  const std::string name = random_hex();
  std::latch stepped(3);
  on_threads(3, [&](int index) {
    const Context context({.timeout = Seconds(60), .join = name, .join_only = index != 0});
    EXPECT_EQ(context.joined(), index != 0);
    Group group = grow_to(context.world(), 3);
    if (index == 0) {
      stepped.count_down();
      EXPECT_THROW(group.barrier(), PeerError);
      group = group.rejoin();
    } else {
      stepped.arrive_and_wait();
      group = group.shrink({0});
    }
    group = grow_to(group, 3);
    EXPECT_EQ(group.rank() == 2, index == 0);
    context.cluster_sync();
  });
}

TEST(Joining, AnotherProtocolVersionIsRefusedByName) {
  const std::string name = random_hex();
  const Context context({.join = name});
  const JoinAddress address = JoinAddress::parse("join", name, /*settings=*/{});
  JoinDialler dialler(address, kProtocolVersion + 1, /*applies=*/true);
  const auto apply = [&] {
    while (!dialler.advance(SystemClock().now())) dialler.wait(kTick);
  };
  EXPECT_THAT(apply, testing::ThrowsMessage<MismatchError>(testing::HasSubstr(
                         str_format("speaks protocol version {}, and this process version {}",
                                    kProtocolVersion, kProtocolVersion + 1))));
  EXPECT_EQ(context.world().waiting(), 0);
}

}  // namespace
}  // namespace plait
