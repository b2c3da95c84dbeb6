#include "cluster/groups/shrink.h"

#include "base/hash.h"
#include "cluster/fixture.h"

namespace plait::cluster_test {
namespace {

// A view, as in a `survivors` message: 0 counted, 1 left out, 2 excluded by name, 3 fenced.
using View = std::vector<uint8_t>;

// A rank with one group of the whole job, in which members and ranks are the same.
class ShrinkingRank final : public TestRank, private FakeCalls {
 public:
  using TestRank::TestRank;

  void start(const Ranks& exclude = {}) {
    act([&] { shrink.start(exclude, "smaller", 2s, result.callback()); });
  }
  void receive_view(Rank from, const View& view) {
    receive(from, Kind::survivors, Writer().put_list(view), kGroup);
  }
  void receive_vote(Rank from, const View& view) {
    receive(from, Kind::survivors, Writer().put_list(view).put(uint8_t{1}), kGroup);
  }
  void receive_announcement(Rank from, const Ranks& members) {
    const RequestId request{hash_mix(static_cast<uint64_t>(kGroup), 0), /*rank=*/-1};
    receive(from, Kind::formed, Writer().put(request).put(GroupId{1234}).put_list(members));
  }
  // Starts a shrink with one of Shrink's options.
  void start_with(void (Shrink::*option)()) {
    act([&] {
      shrink.start(/*exclude=*/{}, "smaller", 2s, result.callback());
      (shrink.*option)();
    });
  }
  // The latest view that was sent to each rank.
  std::map<Rank, View> take_views() {
    std::map<Rank, View> views;
    for (const auto& sent : take(Kind::survivors))
      views[sent.to] = sent.reader().get_list<uint8_t>();
    return views;
  }

  FormedResult result;
  GroupResolver resolver{messenger};
  Channel channel{messenger, {kGroup, "g", messenger.roster().ranks()}, *this};
  Shrink shrink{channel, resolver};

 private:
  void on_message(MemberIndex member, Kind /*kind*/, Reader& body) override {
    shrink.on_survivors(member, body);
  }
};

TEST(Shrink, FormsTheGroupOnceAllSurvivorsHaveSentTheSameView) {
  ShrinkingRank rank(0, {0, 0, 0, 0});
  rank.disconnect(3);
  rank.start();
  EXPECT_TRUE(rank.channel.has_failed());
  EXPECT_EQ(rank.take_views()[2], (View{0, 0, 0, 1}));
  rank.receive_view(1, {0, 0, 0, 1});
  rank.receive_view(2, {0, 0, 0, 0});
  EXPECT_TRUE(rank.result.pending());
  rank.receive_view(2, {0, 0, 0, 1});
  EXPECT_EQ(rank.result.group.value().members, (Ranks{0, 1, 2}));
  EXPECT_EQ(rank.take_receivers(Kind::formed), (Ranks{1, 2}));
}

TEST(Shrink, SendsItsViewDirectlyToEveryMemberOfEveryHost) {
  ShrinkingRank rank(1, {0, 0, 1, 1});
  rank.start();
  EXPECT_EQ(rank.take_receivers(Kind::survivors), (Ranks{0, 2, 3}));
}

TEST(Shrink, AdoptsANarrowerViewAndNeverWidensItAgain) {
  ShrinkingRank rank(0, {0, 0, 0, 0});
  rank.start();
  rank.receive_view(1, {0, 0, 0, 1});
  rank.receive_view(2, {0, 0, 0, 0});
  EXPECT_EQ(rank.take_views()[2], (View{0, 0, 0, 1}));
}

TEST(Shrink, AMemberThatIsLeftOutLeaves) {
  ShrinkingRank rank(2, {0, 0, 0});
  rank.start();
  rank.receive_view(0, {0, 0, 1});
  EXPECT_TRUE(rank.channel.has_left());
  EXPECT_THAT(rank.result.failure.value().text, HasSubstr("shrinks group \"g\" without rank 2"));
}

TEST(Shrink, AtTheDeadlineAMajorityLeavesTheSilentOut) {
  ShrinkingRank rank(0, {0, 0, 0});
  rank.start();
  rank.receive_view(1, {0, 0, 0});
  rank.advance(1900ms);
  EXPECT_EQ(rank.take_views()[1], (View{0, 0, 0}));
  rank.advance(200ms);
  EXPECT_EQ(rank.take_views()[1], (View{0, 0, 1}));
  EXPECT_EQ(rank.take_receivers(Kind::not_formed), Ranks{2});
}

TEST(Shrink, AfterANarrowerViewAtTheDeadlineTheOthersHaveTimeToAnswer) {
  ShrinkingRank rank(1, {0, 0, 0, 0, 0});
  rank.start();
  for (const Rank other : {0, 2, 3}) rank.receive_view(other, {0, 0, 0, 0, 0});
  rank.stall(2s);
  // The loop's thread reads the views, and ticks before this member has sent its own.
  const View narrower{0, 0, 0, 0, 1};
  rank.loop.serve([&] {
    const Writer body = Writer().put_list(narrower);
    for (const Rank other : {0, 2}) {
      Reader reader(body.bytes());
      rank.shrink.on_survivors(other, reader);
    }
  });
  ASSERT_TRUE(rank.result.pending());
  EXPECT_EQ(rank.take_views()[0], narrower);
  rank.receive_view(3, narrower);
  EXPECT_EQ(rank.result.group.value().members, (Ranks{0, 1, 2, 3}));
}

TEST(Shrink, UnreachableMembersCountAgainstTheQuorumAndDeadOnesDoNot) {
  ShrinkingRank cut_off(0, {0, 1});
  cut_off.disconnect(1, DisconnectCause::unreachable);
  cut_off.start();
  cut_off.advance(3s);
  EXPECT_THAT(cut_off.result.failure.value().text, HasSubstr("only a majority"));

  ShrinkingRank last(1, {0, 0});
  last.disconnect(0);
  last.start();
  EXPECT_EQ(last.result.group.value().members, Ranks{1});
}

TEST(Shrink, FollowsAnAnnouncementOnlyOfAMemberThatItStillCounts) {
  ShrinkingRank rank(0, {0, 1, 0, 0});
  rank.start();
  rank.receive_view(2, {0, 1, 0, 0});
  rank.receive_announcement(1, {0, 1, 2, 3});
  EXPECT_TRUE(rank.result.pending());
  rank.receive_announcement(3, {0, 1, 2, 3});
  EXPECT_EQ(rank.result.group.value().members, (Ranks{0, 1, 2, 3}));
}

TEST(Shrink, AnExcludedMemberThatHasGoneOnCountsAlthoughItLeaves) {
  ShrinkingRank rank(1, {0, 1});
  rank.start({0});
  rank.receive_announcement(0, {0, 1});
  rank.receive(0, Kind::leave, {}, kGroup);
  rank.advance(3s);
  EXPECT_EQ(rank.result.failure.value().kind, Failure::Kind::timeout);
}

TEST(Shrink, AMemberThatIsCutOffDoesNotWaitForTheDeadline) {
  ShrinkingRank rank(1, {0, 1});
  rank.disconnect(0, DisconnectCause::unreachable);
  rank.start_with(&Shrink::exclude_late);
  rank.advance(200ms);
  EXPECT_THAT(rank.result.failure.value().text, HasSubstr("cut off from the majority"));
}

TEST(Shrink, AMemberThatGaveUpBeforeTheAnnouncementCannotShrinkAgain) {
  ShrinkingRank rank(1, {0, 1});
  rank.start();
  rank.advance(3s);
  ASSERT_EQ(rank.result.failure.value().kind, Failure::Kind::timeout);
  rank.receive_announcement(0, {0, 1});
  EXPECT_TRUE(rank.channel.has_left());
}

TEST(Shrink, DecidesToGrowOnlyIfAllSurvivorsVoteForIt) {
  for (const bool is_unanimous : {false, true}) {
    ShrinkingRank rank(0, {0, 0, 0, 0});
    rank.disconnect(3);
    rank.start_with(&Shrink::vote_to_grow);
    rank.receive_vote(1, {0, 0, 0, 1});
    is_unanimous ? rank.receive_vote(2, {0, 0, 0, 1}) : rank.receive_view(2, {0, 0, 0, 1});
    EXPECT_EQ(Shrink::grows(rank.result.group.value().id), is_unanimous);
  }
}

TEST(Shrink, ExcludesTheLateOnlyIfThatMakesAQuorum) {
  ShrinkingRank same_host(2, {0, 0, 0});
  ShrinkingRank lower_half(0, {0, 1});
  ShrinkingRank upper_half(1, {0, 1});
  for (ShrinkingRank* const rank : {&same_host, &lower_half, &upper_half}) {
    rank->start_with(&Shrink::exclude_late);
    rank->advance(2100ms);
  }
  EXPECT_EQ(same_host.result.group.value().members, Ranks{2});
  EXPECT_EQ(lower_half.result.group.value().members, Ranks{0});
  EXPECT_EQ(upper_half.result.failure.value().kind, Failure::Kind::timeout);
  EXPECT_EQ(upper_half.take_views()[0], (View{0, 0}));
}

TEST(Shrink, AHalfIsAQuorumOnlyWithTheLowestMember) {
  ShrinkingRank lower(0, {0, 1});
  lower.start({1});
  EXPECT_EQ(lower.result.group.value().members, Ranks{0});

  ShrinkingRank upper(1, {0, 1});
  upper.start({0});
  EXPECT_TRUE(upper.result.pending());
  upper.act([&] { upper.shrink.force(); });
  EXPECT_EQ(upper.result.group.value().members, Ranks{1});
}

TEST(Shrink, FencesAnExcludedMemberOfItsHostUnlessThatHasABacklog) {
  for (const bool backlog : {false, true}) {
    ShrinkingRank rank(1, {0, 0});
    rank.transport.backlog = backlog;
    rank.start({0});
    EXPECT_EQ(rank.take_views()[0], (backlog ? View{2, 0} : View{3, 0}));
    EXPECT_EQ(rank.result.pending(), backlog);
  }
}

TEST(Shrink, WouldEndWithAResetUntilARemoteMemberAcknowledgesItsEviction) {
  ShrinkingRank rank(0, {0, 0, 1});
  rank.start({2});
  EXPECT_EQ(rank.transport.reset_at_end, std::set{2});
  rank.receive(2, Kind::evict_ack);
  EXPECT_TRUE(rank.transport.reset_at_end.empty());
}

TEST(Shrink, RefusesAMalformedView) {
  ShrinkingRank rank(0, {0, 0});
  EXPECT_THROW(rank.receive_view(1, {0}), Error);
  EXPECT_THROW(rank.receive_view(1, {0, 4}), Error);
}

TEST(ShrinkAlerts, FailAGroupOnlyIfItWaitsForACallThatTheShrinkingRankHasNotIssued) {
  ShrinkingRank rank(0, {0, 0});
  FakeCalls calls;
  const auto other = rank.open({GroupId{101}, "other", {0, 1}}, calls);
  Writer alert = with_failure(Writer().put(kGroup), {Failure::Kind::peer, "the cause"});
  alert.put(uint32_t{1}).put(other->id()).put(IssuedCalls{.collectives = 5});
  calls.running = 5;
  rank.receive(1, Kind::shrinking, alert);
  rank.advance(kTick);
  EXPECT_FALSE(other->has_failed());
  calls.running = 6;
  rank.advance(kTick);
  EXPECT_THAT(other->failure().value().text, HasSubstr("the cause; after that, rank 1"));
}

}  // namespace
}  // namespace plait::cluster_test
