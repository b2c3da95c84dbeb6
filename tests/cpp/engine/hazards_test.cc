// Checks Hazards against a comparison of every pair of accesses, on ranges that overlap heavily.

#include "engine/hazards.h"

#include <gtest/gtest.h>

#include <bitset>
#include <random>
#include <vector>

#include "engine/fixture.h"

namespace plait::detail {
namespace {

constexpr size_t kAccesses = 400;

struct TestAccess {
  MemoryRange range;
  bool writes = false;
  bool weak = false;  // A send, a receive or a keyed call; else an instruction.

  bool must_follow(const TestAccess& earlier) const {
    return range.begin < earlier.range.end && earlier.range.begin < range.end &&
           (writes || earlier.writes) && !(weak && earlier.weak);
  }
};

void check_dependencies(int seed) {
  static const std::array<std::byte, 2048> memory{};
  std::mt19937 random(seed);
  const size_t write_odds = 2 + random() % 30;
  Hazards hazards;
  std::vector<Node> nodes(kAccesses);
  std::vector<TestAccess> history(kAccesses);
  size_t oldest = 0;
  for (size_t index = 0; index < kAccesses; ++index) {
    while (oldest < index && random() % 4 == 0) nodes[oldest++].serial = 0;
    const size_t size_bytes = 1 + random() % (size_t{1} << random() % 11);
    const TestAccess& access = history[index] = {
        {&memory[random() % 1024], size_bytes}, random() % write_odds == 0, random() % 3 == 0};
    Node& node = nodes[index];
    node.serial = index + 1;
    CallAccesses accesses;
    (access.writes ? accesses.writes : accesses.reads).push_back(access.range);
    if (access.weak) {
      node.reported = std::make_shared<std::atomic<bool>>(false);
      const bool clear = hazards.is_clear(accesses);
      hazards.add(node, accesses);
      ASSERT_EQ(clear, node.blockers == 0) << index;
    } else {
      hazards.add(node, accesses.reads, accesses.writes);
    }
  }

  // Each dependency is a conflict, and each conflict is a chain of dependencies.
  std::vector<std::bitset<kAccesses>> followers(kAccesses);
  for (size_t index = kAccesses; index-- > oldest;) {
    nodes[index].for_each_dependant([&](const Dependant& dependant) {
      const size_t later = dependant.node - nodes.data();
      EXPECT_TRUE(history[later].must_follow(history[index])) << later << " after " << index;
      followers[index] |= followers[later];
      followers[index].set(later);
    });
    for (size_t later = index + 1; later < kAccesses; ++later) {
      ASSERT_TRUE(followers[index][later] || !history[later].must_follow(history[index]))
          << later << " does not wait for " << index;
    }
  }
}

TEST(OverlappingAccesses, WaitForExactlyTheirConflicts) {
  for (int seed = 0; seed < rounds(40, 3000) && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    check_dependencies(seed);
  }
}

}  // namespace
}  // namespace plait::detail
