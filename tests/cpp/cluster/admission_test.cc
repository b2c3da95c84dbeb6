#include "cluster/admission/admission.h"

#include "cluster/fixture.h"

namespace plait::cluster_test {
namespace {

// A rank of a job of three that applies at rank 0.
class StartingRank : public TestRank {
 public:
  explicit StartingRank(Rank self) : TestRank(self) {
    act([&] {
      admission.emplace(messenger, resolver, process_of(self, 3), "0", "", 10s, result.callback());
    });
  }

  void apply(Rank peer, const Process& process) { receive(peer, Kind::apply, to_wire(process)); }
  // The text of the last refusal, which must have gone to exactly those peers.
  std::string take_refusal(const Ranks& peers) {
    const auto sent = take(Kind::refuse);
    EXPECT_EQ(receivers(sent), peers);
    if (sent.empty()) return "";
    Reader body = sent.back().reader();
    return Failure::read(body).text;
  }

  FormedResult result;
  GroupResolver resolver{messenger};
  std::optional<Admission> admission;
};

Writer roster_body(const Ranks& ranks) {
  Writer body;
  for (const Rank rank : ranks) process_of(rank, 3).write(body);
  return body;
}

TEST(Admission, TheLeaderSaysWhoIsAbsentAndThenSendsTheRoster) {
  StartingRank leader(0);
  leader.apply(2, process_of(2, 3));
  leader.advance(kTick);
  const auto absent = leader.take(Kind::absent);
  ASSERT_EQ(TestRank::receivers(absent), Ranks{2});
  EXPECT_TRUE(std::ranges::equal(absent[0].body, Writer().put(0).put_list(Ranks{1}).bytes()));
  EXPECT_TRUE(leader.messenger.roster().empty());

  leader.apply(1, process_of(1, 3));
  const auto roster = leader.take(Kind::roster);
  ASSERT_EQ(TestRank::receivers(roster), (Ranks{1, 2}));
  EXPECT_TRUE(std::ranges::equal(roster[0].body, roster_body({0, 1, 2}).bytes()));
}

TEST(Admission, AWrongWorldSizeFailsTheStartForAllAndForLatecomers) {
  StartingRank leader(0);
  leader.apply(1, process_of(1, 4));
  EXPECT_THAT(leader.take_refusal({1}), HasSubstr("its world size is 4, and rank 0's is 3"));
  EXPECT_TRUE(leader.result.pending());
  leader.apply(2, process_of(2, 3));
  EXPECT_THAT(leader.take_refusal({2}), HasSubstr("its world size is 4"));
  leader.advance(kTick);
  EXPECT_EQ(leader.result.failure.value().kind, Failure::Kind::mismatch);
}

TEST(Admission, OnceTheRosterIsOutADuplicateIsRefusedAlone) {
  StartingRank leader(0);
  for (const Rank rank : {1, 2}) leader.apply(rank, process_of(rank, 3));
  leader.apply(9, process_of(1, 3));
  EXPECT_THAT(leader.take_refusal({9}), HasSubstr("a duplicate of rank 1"));
  EXPECT_TRUE(leader.result.pending());
}

TEST(Admission, TheLeadersTimeoutBlamesTheAbsentRank) {
  StartingRank leader(0);
  leader.apply(1, process_of(1, 3));
  leader.advance(11s);
  EXPECT_EQ(leader.result.failure.value().ranks, Ranks{2});
  EXPECT_THAT(leader.take_refusal({1}), HasSubstr("for rank 2"));
}

TEST(Admission, ARankAppliesAgainIfItCouldNotConnect) {
  StartingRank rank(1);
  rank.advance(2 * kTick);
  EXPECT_EQ(rank.take_receivers(Kind::apply), Ranks{0});
  rank.disconnect(0, DisconnectCause::never_connected);
  rank.advance(2 * kTick);
  EXPECT_EQ(rank.take_receivers(Kind::apply), Ranks{0});
  rank.disconnect(0);
  EXPECT_THAT(rank.result.failure.value().text, HasSubstr("rank 0 ended before all ranks had"));
}

TEST(Admission, ARankJoinsTheWorldOnlyOnceConnectedToTheLowerRanksOfItsHost) {
  StartingRank rank(2);
  rank.transport.connected_peers = {0};
  rank.receive(0, Kind::roster, roster_body({0, 1}));
  rank.receive(0, Kind::roster, roster_body({2}));
  EXPECT_TRUE(has_rank(rank.transport.dialled, 1));
  EXPECT_EQ(rank.take_receivers(Kind::join), Ranks{});
  rank.act([&] { rank.transport.connected_peers = {0, 1}; });
  EXPECT_EQ(rank.take_receivers(Kind::join), Ranks{0});
}

TEST(Admission, AGatewayRelaysAnApplicationAndTheAnswer) {
  StartingRank gateway(1);
  gateway.take(Kind::apply);
  gateway.apply(2, process_of(2, 3, 77));
  const auto relayed = gateway.take(Kind::apply);
  ASSERT_EQ(TestRank::receivers(relayed), Ranks{0});
  Reader body = relayed[0].reader();
  const Process applicant = Process::read(body);
  EXPECT_TRUE(applicant.relayed);
  EXPECT_EQ(applicant.host_id, 0);  // The gateway's.
  gateway.receive(0, Kind::roster, roster_body({0, 1, 2}));
  EXPECT_EQ(gateway.take_receivers(Kind::roster), Ranks{2});
}

}  // namespace
}  // namespace plait::cluster_test
