// Workspace's steps and agreement check, with all members as views of one plain buffer.

#include "collective/fixture.h"

namespace plait::fake {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr Fingerprint kAllReduce{.operation = Operation::all_reduce, .sequence = 1};
constexpr Fingerprint kAllToAll{.operation = Operation::all_to_all, .sequence = 1};

Coroutine<bool> one_step(Workspace& workspace) {
  co_await workspace.step();
  co_return true;
}

class WorkspaceTest : public testing::Test {
 protected:
  void step_all() {
    for (Workspace& member : members) std::ignore = member.step();
  }

  // How many members find agreement if member 2 publishes the second call, and the others the
  // first.
  int agreeing(Fingerprint usual, Extent usual_extent, Fingerprint last, Extent last_extent) {
    members[0].begin(usual, usual_extent);
    members[1].begin(usual, usual_extent);
    members[2].begin(last, last_extent);
    step_all();
    return static_cast<int>(std::ranges::count_if(members, &Workspace::agreed));
  }

  PrivateWorkspace memory;
  std::array<Workspace, 3> members{memory.view(0, 3), memory.view(1, 3), memory.view(2, 3)};
};

TEST_F(WorkspaceTest, AStepEndsOnlyWhenAllHavePublished) {
  Coroutine<bool> step = one_step(members[1]);
  EXPECT_FALSE(run_until_blocked(step));
  EXPECT_EQ(memory.window.notifications, 1);
  EXPECT_THAT(members[1].missing(), ElementsAre(0, 2));
  std::ignore = members[2].step();
  EXPECT_FALSE(run_until_blocked(step));
  EXPECT_THAT(members[1].missing(), ElementsAre(0));
  std::ignore = members[0].step();
  EXPECT_TRUE(run_until_blocked(step));
  EXPECT_THAT(members[1].missing(), IsEmpty());
}

TEST_F(WorkspaceTest, AMemberOneStepAheadOverwritesNothingThatOthersRead) {
  for (const size_t size : {size_t{1}, Workspace::kHeaderPayloadBytes,
                            Workspace::kHeaderPayloadBytes + 1, PrivateWorkspace::kSlotBytes}) {
    for (int member = 0; member < 3; ++member) {
      std::memset(members[member].send_buffer(size), 10 + member, size);
    }
    step_all();
    std::memset(members[0].send_buffer(size), 99, size);
    std::ignore = members[0].step();
    for (int member = 0; member < 3; ++member) {
      EXPECT_THAT(std::span(members[1].peer_buffer(member, size), size),
                  testing::Each(std::byte(10 + member)))
          << size << " bytes of member " << member;
    }
    EXPECT_THAT(members[1].missing(), IsEmpty());
    std::ignore = members[1].step();
    std::ignore = members[2].step();
    EXPECT_EQ(members[1].peer_buffer(0, size)[size - 1], std::byte{99});
  }
}

TEST_F(WorkspaceTest, AllSeeADifferenceInAnyField) {
  EXPECT_EQ(agreeing(kAllReduce, {8}, kAllReduce, {8}), 3);
  EXPECT_EQ(agreeing(kAllReduce, {8}, kAllReduce, {9}), 0);
  std::array<Fingerprint, 5> others;
  others.fill(kAllReduce);
  others[0].operation = Operation::reduce;
  others[1].type = DataType::float32;
  others[2].reduce_op = ReduceOp::max;
  others[3].sequence = 2;
  others[4].root = 0;
  for (const Fingerprint& other : others) EXPECT_EQ(agreeing(kAllReduce, {8}, other, {8}), 0);
  EXPECT_EQ(agreeing(kAllReduce, {8}, kAllReduce, {8}), 3);
}

TEST_F(WorkspaceTest, RefusedCallsDoNotEvenAgreeWithEachOther) {
  Fingerprint refused = kAllReduce;
  refused.refused = 1;
  EXPECT_EQ(agreeing(refused, {}, refused, {}), 0);
}

TEST_F(WorkspaceTest, CallsWithPartsAgreeByTheirBalanceAndNotTheirCount) {
  EXPECT_EQ(agreeing(kAllToAll, {8, 5}, kAllToAll, {3, uint64_t{0} - 10}), 3);
  EXPECT_EQ(agreeing(kAllToAll, {8, 5}, kAllToAll, {8, 5}), 0);
}

TEST_F(WorkspaceTest, KnowsTheLastCallOfAMissingMember) {
  members[0].begin(kAllReduce, {8});
  std::ignore = members[0].step();
  EXPECT_FALSE(members[0].last_call(2).has_value());
  std::ignore = members[1].step();
  members[2].begin(kAllToAll, {7});
  std::ignore = members[2].step();

  std::ignore = members[0].step();
  const auto last = members[0].last_call(2);
  ASSERT_TRUE(last.has_value());
  EXPECT_TRUE(last->fingerprint == kAllToAll);
  EXPECT_EQ(last->extent.count, 7U);
}

TEST_F(WorkspaceTest, AllSeeThatOneHasAbandonedACall) {
  EXPECT_FALSE(members[0].abandoned());
  members[2].abandon();
  EXPECT_TRUE(members[0].abandoned());
  EXPECT_TRUE(members[1].abandoned());
}

}  // namespace
}  // namespace plait::fake
