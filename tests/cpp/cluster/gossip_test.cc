#include "cluster/liveness/gossip.h"

#include "cluster/fixture.h"

namespace plait::cluster_test {
namespace {

constexpr Envelope kSomeNotice{kGroup, Kind::failed};
constexpr Envelope kGoodbye{kNoGroup, Kind::goodbye};

// A Gossip alone, in a job of four hosts with three ranks each: ranks 0-2, 3-5, 6-8 and 9-11.
class GossipRank final : public VirtualLoop, public Gossip::Delegate {
 public:
  explicit GossipRank(Rank self)
      : topology(std::vector<uint64_t>{0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3}, self) {
    act([&] { gossip.emplace(loop, topology, self, 12, *this); });
  }

  void form_world() {
    act([&] { gossip->on_world_formed(); });
  }
  void receive(Rank from, Kind kind, const Writer& body = {}) {
    Reader reader(body.bytes());
    act([&] { gossip->on_message(from, kind, reader); });
  }
  Ranks take_receivers(Kind kind) { return std::exchange(receivers[kind], {}); }

  void send_gossip(ProcessId to, Kind kind, Bytes /*body*/) override {
    receivers[kind].push_back(to);
  }
  void on_notice(const Notice& notice) override {
    Reader::require(notice.body.empty());
    authors.push_back(notice.author);
  }

  const Topology topology;
  std::optional<Gossip> gossip;
  std::map<Kind, Ranks> receivers;
  Ranks authors;  // Of the notices that were delivered.
};

TEST(Gossip, BuildsTheStarFirstAndTheRingOnceTheWorldHasFormed) {
  GossipRank first(6);
  GossipRank last(11);
  EXPECT_EQ(first.take_receivers(Kind::gossip_hello), Ranks{0});
  EXPECT_EQ(last.take_receivers(Kind::gossip_hello), Ranks{9});
  first.form_world();
  last.form_world();
  EXPECT_EQ(first.take_receivers(Kind::gossip_hello), Ranks{8});
  EXPECT_EQ(last.take_receivers(Kind::gossip_hello), (Ranks{2, 8}));
}

TEST(Gossip, PassesANoticeOnOnceAndNotBackToItsSource) {
  GossipRank rank(5);
  rank.form_world();
  rank.receive(2, Kind::gossip, notice(1, 1, kSomeNotice));
  rank.receive(8, Kind::gossip, notice(1, 1, kSomeNotice));
  EXPECT_EQ(rank.authors, Ranks{1});
  EXPECT_EQ(rank.take_receivers(Kind::gossip), (Ranks{3, 8}));
}

TEST(Gossip, ClosesTheRingAroundALostHostAndSendsTheNewPartnerItsLog) {
  GossipRank rank(5);
  rank.form_world();
  rank.act([&] { rank.gossip->publish(kSomeNotice, {}, {}); });
  rank.receivers.clear();
  rank.act([&] {
    for (const Rank lost : {6, 7, 8}) rank.gossip->exclude(lost);
  });
  EXPECT_EQ(rank.take_receivers(Kind::gossip_hello), Ranks{11});
  EXPECT_EQ(rank.take_receivers(Kind::gossip), Ranks{11});
}

TEST(Gossip, DoesNotPassOnAMalformedNotice) {
  GossipRank rank(5);
  rank.form_world();
  EXPECT_THROW(rank.receive(2, Kind::gossip, notice(1, 1, kSomeNotice, Writer().put(1))), Error);
  EXPECT_THROW(rank.receive(2, Kind::gossip, notice(12, 1, kSomeNotice)), Error);
  rank.advance(kTick);
  EXPECT_EQ(rank.take_receivers(Kind::gossip), Ranks{});
}

TEST(Gossip, HasHandedOverOnceItsGoodbyeIsAcknowledged) {
  GossipRank rank(4);
  rank.act([&] { rank.gossip->publish(kGoodbye, {}, {}); });
  EXPECT_EQ(rank.take_receivers(Kind::gossip), Ranks{3});
  EXPECT_FALSE(rank.gossip->handed_over());
  rank.receive(3, Kind::gossip_ack);
  EXPECT_TRUE(rank.gossip->handed_over());
  rank.act([&] { rank.gossip->publish(kSomeNotice, {}, {}); });
  EXPECT_EQ(rank.take_receivers(Kind::gossip), Ranks{});
}

TEST(Gossip, AcknowledgesAGoodbyeOnlyIfItStaysItself) {
  GossipRank rank(3);
  rank.receive(4, Kind::gossip, notice(4, 1, kGoodbye));
  rank.act([&] { rank.gossip->publish(kGoodbye, {}, {}); });
  rank.receive(5, Kind::gossip, notice(5, 1, kGoodbye));
  EXPECT_EQ(rank.take_receivers(Kind::gossip_ack), Ranks{4});
}

}  // namespace
}  // namespace plait::cluster_test
