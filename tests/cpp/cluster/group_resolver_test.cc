#include "cluster/groups/group_resolver.h"

#include "cluster/fixture.h"

namespace plait::cluster_test {
namespace {

class ResolvingRank : public TestRank {
 public:
  using TestRank::TestRank;

  void form(const Ranks& members) {
    act([&] { resolver.form({kNoGroup, "g", members}, 10s, result.callback()); });
  }
  // Request 1 of `member` arrives from `sender`.
  void join(Rank sender, Rank member, const Ranks& members) {
    receive(sender, Kind::join,
            Writer().put(RequestId{1, member}).put(kNoGroup).put_text("g").put_list(members));
  }
  // The leader's answer to request 1 of `member` arrives from rank 0.
  void answer(Rank member, const Ranks& members) {
    receive(0, Kind::formed, Writer().put(RequestId{1, member}).put(kGroup).put_list(members));
  }

  FormedResult result;
  GroupResolver resolver{messenger};
};

TEST(GroupLeader, SaysWhoIsMissingAndThenAnswersAllWithOneId) {
  ResolvingRank leader(0, {0, 0, 0});
  leader.form({0, 1, 2});
  leader.join(1, 1, {0, 1, 2});
  leader.advance(3 * kTick);
  const auto waiting = leader.take(Kind::waiting);
  ASSERT_EQ(TestRank::receivers(waiting), Ranks{1});
  EXPECT_TRUE(std::ranges::equal(waiting[0].body,
                                 Writer().put(RequestId{1, 1}).put_list(Ranks{2}).bytes()));
  leader.join(2, 2, {0, 1, 2});
  const auto formed = leader.take(Kind::formed);
  ASSERT_EQ(TestRank::receivers(formed), (Ranks{1, 2}));
  Reader body = formed[1].reader();
  body.get<RequestId>();
  EXPECT_EQ(body.get<GroupId>(), leader.result.group.value().id);
}

TEST(GroupLeader, RefusesBothOfTwoRequestsThatContradict) {
  ResolvingRank leader(0, {0, 0, 0});
  leader.form({0, 1, 2});
  leader.join(1, 1, {1, 0});
  EXPECT_EQ(leader.take_receivers(Kind::not_formed), Ranks{1});
  EXPECT_EQ(leader.result.failure.value().text,
            "ranks disagree on the members of group \"g\"\n"
            "  rank 0: ranks 0-2\n"
            "  rank 1: ranks 1, 0 in that order");
}

TEST(GroupLeader, AWithdrawnRequestNoLongerCounts) {
  ResolvingRank leader(0, {0, 0});
  leader.join(1, 1, {0, 1});
  leader.receive(1, Kind::withdraw, Writer().put(RequestId{1, 1}));
  leader.form({0, 1});
  EXPECT_TRUE(leader.result.pending());
}

TEST(GroupLeader, RefusesAllWhenAMemberDies) {
  ResolvingRank leader(0, {0, 0, 0});
  leader.form({0, 1, 2});
  leader.join(1, 1, {0, 1, 2});
  leader.disconnect(2);
  leader.advance(kTick);
  EXPECT_EQ(leader.take_receivers(Kind::not_formed), Ranks{1});
  EXPECT_EQ(leader.result.failure.value().ranks, Ranks{2});
}

TEST(GroupLeader, AnswersARelayAfterTheRanksBehindIt) {
  ResolvingRank leader(0, {0, 1, 1});
  for (const Rank member : {1, 2}) leader.join(1, member, {0, 1, 2});
  leader.form({0, 1, 2});
  const auto formed = leader.take(Kind::formed);
  ASSERT_EQ(TestRank::receivers(formed), (Ranks{1, 1}));
  EXPECT_EQ(Rank{formed[1].reader().get<RequestId>().rank}, 1);
}

TEST(GroupResolver, AsksARemoteLeaderThroughItsHostsRelay) {
  ResolvingRank member(2, {0, 1, 1});
  member.form({0, 1, 2});
  EXPECT_EQ(member.take_receivers(Kind::join), Ranks{1});

  ResolvingRank relay(1, {0, 1, 1});
  relay.join(2, 2, {0, 1, 2});
  EXPECT_EQ(relay.take_receivers(Kind::join), Ranks{0});
  relay.answer(2, {0, 1, 2});
  EXPECT_EQ(relay.take_receivers(Kind::formed), Ranks{2});
}

TEST(GroupResolver, ARelayRefusesItsMembersWhenTheLeaderIsLost) {
  ResolvingRank relay(1, {0, 1, 1});
  relay.join(2, 2, {0, 1, 2});
  relay.disconnect(0, DisconnectCause::unreachable);
  relay.advance(kTick);
  EXPECT_EQ(relay.take_receivers(Kind::not_formed), Ranks{2});
}

TEST(GroupResolver, WithdrawsAtItsDeadlineAndLeavesAGroupThatFormsTooLate) {
  ResolvingRank member(1, {0, 0, 0});
  member.form({0, 1, 2});
  member.receive(0, Kind::waiting, Writer().put(RequestId{1, 1}).put_list(Ranks{2}));
  member.advance(11s);
  EXPECT_EQ(member.result.failure.value().ranks, Ranks{2});
  EXPECT_EQ(member.take_receivers(Kind::withdraw), Ranks{0});
  member.answer(1, {0, 1, 2});
  EXPECT_EQ(member.take_receivers(Kind::leave), (Ranks{0, 2}));
}

}  // namespace
}  // namespace plait::cluster_test
