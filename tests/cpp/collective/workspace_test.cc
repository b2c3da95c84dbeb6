// Workspace's steps and agreement check, with all members as views of one plain buffer.

#include <random>
#include <set>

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

TEST(WideWorkspace, OpensWithTheLastMemberInAnyOrderAndComparesAll) {
  std::mt19937 random(3);
  for (const auto& [size, fan_in] : {std::pair(9, 8), {13, 2}, {28, 3}, {64, 8}}) {
    PrivateWorkspace memory;
    std::vector<Workspace> members;
    std::vector<Rank> order;
    for (Rank member = 0; member < size; ++member) {
      members.push_back(memory.view(member, size, fan_in));
      order.push_back(member);
    }
    for (int step = 1; step <= 40; ++step) {
      std::ranges::shuffle(order, random);
      const Rank odd = step % 2 == 0 ? static_cast<Rank>(random() % size) : -1;
      members[order[0]].begin(kAllReduce, {order[0] == odd ? 9U : 8U});
      Coroutine<bool> first = one_step(members[order[0]]);
      for (int arrived = 1; arrived < size; ++arrived) {
        ASSERT_FALSE(run_until_blocked(first));
        ASSERT_THAT(members[order[0]].missing(),
                    testing::UnorderedElementsAreArray(order.begin() + arrived, order.end()));
        members[order[arrived]].begin(kAllReduce, {order[arrived] == odd ? 9U : 8U});
        std::ignore = members[order[arrived]].step();
      }
      ASSERT_TRUE(run_until_blocked(first));
      ASSERT_EQ(memory.window.notifications, step);
      ASSERT_EQ(std::ranges::count_if(members, &Workspace::agreed), odd < 0 ? size : 0);
      ASSERT_EQ(members[0].summary().extent.count, odd < 0 ? 8U : 9U);
    }
  }
}

TEST(WideWorkspace, AMemberReadsTheCallsOfItsOwnLeafOnly) {
  constexpr int kMembers = 1000;
  struct alignas(kFalseSharingBytes) Memory {
    std::array<std::byte, 32 << 10> bytes{};
  };
  const auto memory = std::make_unique<Memory>();
  ASSERT_LE(ArrivalTree::size_bytes(kMembers, 8), sizeof(Memory));
  for (Rank member = 0; member < kMembers; ++member) {
    const ArrivalTree tree(memory->bytes.data(), member, kMembers, 8);
    const bool opened = tree.arrive(1, [&](Rank other) {
      EXPECT_EQ(other / 8, member / 8);
      return CallSummary::of(kAllToAll, {0, 1});
    });
    ASSERT_EQ(opened, member == kMembers - 1);
    ASSERT_EQ(tree.is_open(1), opened);
    if (opened) {
      EXPECT_EQ(tree.summary().extent.balance, uint64_t{kMembers});
    }
  }
}

TEST(WideWorkspace, SpreadsTheSlotsOverTheSetsOfTheCache) {
  PrivateWorkspace memory;
  Workspace workspace = memory.view(0, 64);
  std::set<uintptr_t> sets;
  for (Rank member = 0; member < 64; ++member) {
    sets.insert(address_of(workspace.peer_buffer(member, 64)) / kCacheLineBytes % 64);
  }
  EXPECT_EQ(sets.size(), 64U);
}

}  // namespace
}  // namespace plait::fake
