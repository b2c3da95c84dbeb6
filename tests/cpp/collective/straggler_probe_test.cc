// The StragglerProbe of member 0 of 4, which waits for member 1. The test plays the others.

#include "collective/hosts/straggler_probe.h"

#include "collective/fixture.h"

namespace plait::fake {
namespace {

class StragglerProbeTest : public testing::Test {
 protected:
  using State = Straggler::State;

  static std::vector<Rank> members_of(const std::vector<Straggler>& stragglers) {
    std::vector<Rank> members;
    members.reserve(stragglers.size());
    for (const Straggler& straggler : stragglers) members.push_back(straggler.member);
    return members;
  }
  std::vector<Rank> blamed() const { return members_of(probe.stragglers(awaited)); }

  void answer_from_1(uint64_t call, const std::vector<Straggler>& found) {
    feed(probe, 1, MessageKind::stragglers, Writer().put(call).put_list(found).bytes(), awaited);
  }
  std::vector<Straggler> ask_as_3(uint64_t call) {
    feed(probe, 3, MessageKind::probe, bytes_of(call), awaited);
    const auto answer = member.take(3, MessageKind::stragglers);
    Reader reader(answer);
    reader.get<CallOrder>();
    EXPECT_EQ(reader.get<uint64_t>(), call);
    return reader.get_list<Straggler>();
  }
  // Returns how many probes were sent.
  size_t tick(int times) {
    for (int i = 0; i < times; ++i) probe.tick(awaited);
    return std::exchange(member.transport.sent, {}).size();
  }

  Member member{0, 4};
  StragglerProbe probe{member.channel, CallOrder::ordered};
  const std::vector<Rank> awaited{1};
  const Fingerprint fingerprint{.operation = Operation::broadcast, .sequence = 1, .root = 2};
};

TEST_F(StragglerProbeTest, AsksOnlyDuringACallAndThenLessOften) {
  EXPECT_EQ(tick(3), 0U);
  probe.begin(fingerprint, 0);
  probe.tick(awaited);
  member.take(1, MessageKind::probe);
  EXPECT_EQ(tick(19), 19U);
  EXPECT_EQ(tick(20), 4U);
  member.transport.room = false;
  EXPECT_EQ(tick(20), 0U);
  member.transport.room = true;
  probe.end();
  EXPECT_EQ(tick(20), 0U);
}

TEST_F(StragglerProbeTest, BlamesWhomThePartnerBlamesUntilThatFallsSilent) {
  probe.begin(fingerprint, 0);
  EXPECT_THAT(blamed(), testing::ElementsAre(1));
  answer_from_1(1, {{3}, {0}, {2}});
  EXPECT_THAT(blamed(), testing::ElementsAre(2, 3));  // Never itself.
  tick(2);
  EXPECT_THAT(blamed(), testing::ElementsAre(2, 3));
  tick(1);
  EXPECT_THAT(blamed(), testing::ElementsAre(1));

  EXPECT_FALSE(probe.has_gone_quiet(awaited));  // The call is too young.
  tick(8);
  EXPECT_TRUE(probe.has_gone_quiet(awaited));
  answer_from_1(1, {});
  EXPECT_FALSE(probe.has_gone_quiet(awaited));
}

TEST_F(StragglerProbeTest, IgnoresAnswersAboutAnEarlierCall) {
  probe.begin(fingerprint, 0);
  answer_from_1(1, {{2}});
  probe.end();
  probe.begin(fingerprint, 0);
  answer_from_1(1, {{3}});
  EXPECT_THAT(blamed(), testing::ElementsAre(1));
}

TEST_F(StragglerProbeTest, RefusesAnAnswerThatNamesNoMember) {
  EXPECT_THROW(answer_from_1(0, {{4}}), Error);
  EXPECT_THROW(answer_from_1(0, {{-1}}), Error);
}

TEST_F(StragglerProbeTest, AnswersWithItselfOnlyIfItIsLateAndWaitsForNobody) {
  EXPECT_EQ(ask_as_3(1).at(0).state, State::before_first_call);
  EXPECT_TRUE(probe.is_awaited());

  probe.begin(fingerprint, 77);
  EXPECT_THAT(members_of(ask_as_3(1)), testing::ElementsAre(1));
  probe.end();
  EXPECT_TRUE(ask_as_3(1).empty());
  EXPECT_FALSE(probe.is_awaited());

  const Straggler late = ask_as_3(2).at(0);
  EXPECT_EQ(Rank(late.member), 0);
  EXPECT_EQ(late.state, State::after_call);
  EXPECT_TRUE(late.last_call == fingerprint);
  EXPECT_EQ(late.last_count, 77U);
  EXPECT_TRUE(probe.is_awaited());

  probe.begin(fingerprint, 0);
  EXPECT_THAT(members_of(ask_as_3(3)), testing::ElementsAre(1));  // It waits in an earlier call.
}

}  // namespace
}  // namespace plait::fake
