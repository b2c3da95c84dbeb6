#include "cluster/liveness/failure_log.h"

#include "cluster/fixture.h"

namespace plait::cluster_test {
namespace {

Failure timeout_on(Rank late) {
  return {Failure::Kind::timeout, str_format("{} is late", late), {late}};
}

Writer report_body(uint64_t number, const Ranks& accused, const Failure& cause) {
  return with_failure(Writer().put(number).put_list(accused), cause);
}

// Rank 0 of four on one host.
class FailureLogTest : public testing::Test {
 protected:
  void note(const Failure& failure) {
    rank.act([&] { log.note(failure); });
  }
  Ranks failed() const { return log.failed_among(Ranks{0, 1, 2, 3}); }

  TestRank rank{0, {0, 0, 0, 0}};
  FailureLog& log = rank.messenger.failure_log();
};

TEST_F(FailureLogTest, ATimeoutAccusesTheLateRankBeforeAllRanksOnce) {
  note(timeout_on(2));
  note(timeout_on(2));
  const auto reports = rank.take(Kind::report);
  ASSERT_EQ(TestRank::receivers(reports), (Ranks{1, 2, 3}));
  Reader body = reports[0].reader();
  EXPECT_EQ(body.get<uint64_t>(), 1);
  EXPECT_EQ(body.get_list<Rank>(), Ranks{2});
  EXPECT_EQ(Failure::read(body).text, "2 is late");
  EXPECT_EQ(failed(), Ranks{2});
}

TEST_F(FailureLogTest, AMismatchAccusesNobody) {
  note({Failure::Kind::mismatch, "calls differ", {1}});
  EXPECT_TRUE(rank.transport.sent.empty());
  EXPECT_EQ(failed(), Ranks{});
}

TEST_F(FailureLogTest, TheBlameMovesOnWhenTheAccusedRankHasACause) {
  note(timeout_on(1));
  rank.receive(1, Kind::report, report_body(1, {3}, timeout_on(3)));
  EXPECT_EQ(failed(), Ranks{3});
  ASSERT_NE(log.cause(0, {}), nullptr);
  EXPECT_EQ(log.cause(0, {})->text, "3 is late");
}

TEST_F(FailureLogTest, ARankBackFromAPauseDoesNotAccuseItsAccusers) {
  rank.receive(1, Kind::report, report_body(1, {0}, timeout_on(0)));
  note(timeout_on(1));
  EXPECT_EQ(failed(), Ranks{0});
}

TEST_F(FailureLogTest, IgnoresAReportThatANewerOneHasOvertaken) {
  rank.receive(1, Kind::report, report_body(2, {3}, timeout_on(3)));
  rank.receive(1, Kind::report, report_body(1, {2}, timeout_on(2)));
  EXPECT_EQ(failed(), Ranks{3});
}

TEST_F(FailureLogTest, ExplainsAnErrorOnlyByCausesAfterTheMark) {
  const FailureLog::Mark before = log.mark();
  rank.receive(1, Kind::report, report_body(1, {3}, timeout_on(3)));
  const Failure left{Failure::Kind::peer, "1 left", {1}};
  EXPECT_EQ(log.explain(left, before).text, "3 is late; after that, 1 left");
  EXPECT_EQ(log.explain(left, before).ranks, Ranks{3});
  EXPECT_EQ(log.explain(left, log.mark()).text, "1 left");
}

TEST_F(FailureLogTest, ALaterCollectiveWithTheAccusedRankClearsIt) {
  FakeCalls calls;
  const auto channel = rank.open({kGroup, "g", {0, 2}}, calls);
  calls.issued = calls.succeeded = 5;
  note(timeout_on(2));
  rank.advance(2 * kTick);
  EXPECT_EQ(failed(), Ranks{2});
  calls.issued = calls.succeeded = 6;
  rank.advance(2 * kTick);
  EXPECT_EQ(failed(), Ranks{});
}

TEST_F(FailureLogTest, AShrinkClearsItsSurvivorsAndAccusesTheRest) {
  rank.receive(1, Kind::report, report_body(1, {2}, timeout_on(2)));
  rank.act([&] { log.note_shrink(Ranks{0, 1, 2}, Ranks{3}); });
  EXPECT_EQ(failed(), Ranks{3});
  EXPECT_EQ(log.cause(1, {}), nullptr);
}

TEST_F(FailureLogTest, RefusesAReportOfARankOutsideTheJob) {
  EXPECT_THROW(rank.receive(1, Kind::report, report_body(1, {4}, timeout_on(2))), Error);
  EXPECT_THROW(rank.receive(1, Kind::report, report_body(1, {2}, timeout_on(-1))), Error);
}

}  // namespace
}  // namespace plait::cluster_test
