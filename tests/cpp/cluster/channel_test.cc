#include "cluster/groups/channel.h"

#include "cluster/fixture.h"

namespace plait::cluster_test {
namespace {

// Rank 2 in a group whose members are ranks 3, 2 and 1, so that ranks and members differ.
class ChannelTest : public testing::Test {
 protected:
  static Writer failed_body(uint64_t finished_calls) {
    return with_failure(Writer().put(finished_calls), {Failure::Kind::peer, "3 gave up", {3}});
  }

  TestRank rank{2, {0, 0, 0, 0}};
  FakeCalls calls;
  const std::unique_ptr<Channel> channel = rank.open({kGroup, "g", {3, 2, 1}}, calls);
};

TEST_F(ChannelTest, TranslatesBetweenMembersAndRanks) {
  EXPECT_EQ(Rank{channel->self()}, 1);
  EXPECT_EQ(Rank{channel->leader()}, 2);
  rank.act([&] { channel->send(0, Kind::offer, Urgency::lazy); });
  EXPECT_EQ(rank.take_receivers(Kind::offer), Ranks{3});
  rank.receive(1, Kind::data, {}, kGroup);
  EXPECT_EQ(calls.messages, (std::vector{std::pair(2, Kind::data)}));
  EXPECT_THROW(rank.receive(0, Kind::data, {}, kGroup), Error);
}

TEST_F(ChannelTest, KeepsItsFirstFailureAndSendsItAsAPeerError) {
  rank.act([&] {
    channel->fail({Failure::Kind::cancelled, "aborted"});
    channel->fail({Failure::Kind::system, "second"});
  });
  EXPECT_EQ(channel->failure().value().text, "aborted");
  EXPECT_EQ(calls.errors, 1);
  const auto sent = rank.take(Kind::failed);
  ASSERT_EQ(TestRank::receivers(sent), (Ranks{3, 1}));
  Reader body = sent[0].reader();
  body.get<uint64_t>();
  const Failure failure = Failure::read(body);
  EXPECT_EQ(failure.kind, Failure::Kind::peer);
  EXPECT_EQ(failure.text, "rank 2 (host h0, pid 1002) gave up: aborted");
}

TEST_F(ChannelTest, AnotherMembersFailureWaitsForACallThatItHasFinished) {
  calls.running = 7;
  rank.receive(3, Kind::failed, failed_body(7), kGroup);
  EXPECT_FALSE(channel->has_failed());
  calls.running = 8;
  rank.act([&] { channel->resume_failure(); });
  EXPECT_EQ(channel->failure().value().text, "3 gave up");
}

TEST_F(ChannelTest, BlamesADeadMemberAndNotOneThatLeft) {
  rank.receive(3, Kind::leave, {}, kGroup);
  rank.disconnect(3);
  rank.disconnect(0);  // Not a member.
  EXPECT_EQ(channel->blame("a call", channel->gone()).text,
            "a call: rank 3 (host h0, pid 1003) left the group");
  rank.disconnect(1);
  EXPECT_EQ(channel->gone(), (Ranks{0, 2}));
  EXPECT_EQ(channel->blame("a call", channel->gone()).ranks, Ranks{1});
}

TEST_F(ChannelTest, LeavingPassesOnTheFailureAndEndsDelivery) {
  rank.receive(3, Kind::failed, failed_body(0), kGroup);
  rank.act([&] { channel->leave({Failure::Kind::cancelled, "closed"}); });
  const auto sent = rank.take(Kind::leave);
  ASSERT_EQ(TestRank::receivers(sent), (Ranks{3, 1}));
  EXPECT_TRUE(std::ranges::equal(sent[1].body, failed_body(0).bytes()));
  rank.receive(1, Kind::data, {}, kGroup);
  EXPECT_TRUE(calls.messages.empty());
}

}  // namespace
}  // namespace plait::cluster_test
