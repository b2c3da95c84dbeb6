#include "cluster/liveness/failure_detector.h"

#include "cluster/fixture.h"

namespace plait::cluster_test {
namespace {

std::string fate_of(const TestRank& rank, Rank other) {
  const Departure* const departure = rank.messenger.roster().departure(other);
  if (departure == nullptr) return "present";
  const std::string text = rank.messenger.roster().describe(other, *departure);
  return text.substr(text.find(") ") + 2);
}

Writer death_notice(Rank author, Rank dead) {
  return notice(author, 1, {kNoGroup, Kind::lost}, Writer().put(dead).put(uint8_t{0}).put_text(""));
}

TEST(FailureDetector, OnOneHostTheEndOfAConnectionDecidesAtOnce) {
  TestRank rank(0, {0, 0, 0});
  rank.receive(1, Kind::goodbye);
  EXPECT_EQ(fate_of(rank, 1), "present");
  rank.disconnect(1);
  EXPECT_EQ(fate_of(rank, 1), "left the job");
  EXPECT_FALSE(rank.messenger.roster().has_losses());
  rank.disconnect(2);
  EXPECT_EQ(fate_of(rank, 2), "died");
  EXPECT_TRUE(rank.messenger.roster().has_losses());
}

TEST(FailureDetector, AResetWithoutProofMakesTheWholeHostUnreachable) {
  TestRank rank(0, {0, 1, 1, 2});
  rank.disconnect(1, DisconnectCause::reset);
  rank.advance(1s);
  EXPECT_EQ(fate_of(rank, 1), "present");
  rank.advance(1s);
  EXPECT_EQ(fate_of(rank, 1), "is unreachable");
  EXPECT_EQ(fate_of(rank, 2), "is unreachable");
  EXPECT_EQ(fate_of(rank, 3), "present");
}

TEST(FailureDetector, ANoticeOfDeathExplainsAReset) {
  TestRank rank(0, {0, 1, 1});
  rank.disconnect(1, DisconnectCause::reset);
  rank.receive(2, Kind::gossip, death_notice(2, 1));
  rank.advance(2s);
  EXPECT_EQ(fate_of(rank, 1), "died");
  EXPECT_EQ(fate_of(rank, 2), "present");
}

TEST(FailureDetector, ANoticeOfDeathWaitsForTheEndOfAConnection) {
  TestRank rank(0, {0, 1, 1});
  rank.transport.connected_peers = {1};
  rank.receive(2, Kind::gossip, death_notice(2, 1));
  EXPECT_EQ(fate_of(rank, 1), "present");
  rank.disconnect(1, DisconnectCause::reset);
  EXPECT_EQ(fate_of(rank, 1), "died");
}

TEST(FailureDetector, DropsTheMessagesOfAnUnreachableHost) {
  TestRank rank(0, {0, 1, 1});
  FakeCalls calls;
  const auto channel = rank.open({kGroup, "g", {0, 1, 2}}, calls);
  rank.receive(2, Kind::offer, {}, kGroup);
  rank.disconnect(1, DisconnectCause::unreachable);
  rank.receive(2, Kind::offer, {}, kGroup);
  EXPECT_EQ(calls.messages.size(), 1);
}

TEST(FailureDetector, AfterLosingAHostItHoldsMessagesUntilAPingIsAnswered) {
  TestRank rank(0, {0, 1, 2});
  rank.disconnect(1, DisconnectCause::unreachable);
  rank.act([&] { rank.messenger.send(2, kGroup, Kind::offer, Urgency::lazy); });
  const auto pings = rank.take(Kind::ping);
  ASSERT_EQ(TestRank::receivers(pings), Ranks{2});
  const auto epoch = pings[0].reader().get<uint32_t>();
  rank.receive(2, Kind::pong, Writer().put(epoch - 1));
  EXPECT_EQ(rank.take_receivers(Kind::offer), Ranks{});
  rank.receive(2, Kind::pong, Writer().put(epoch));
  EXPECT_EQ(rank.take_receivers(Kind::offer), Ranks{2});
}

}  // namespace
}  // namespace plait::cluster_test
