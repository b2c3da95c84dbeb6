#include "cluster/messenger.h"

#include "cluster/fixture.h"

namespace plait::cluster_test {
namespace {

struct RecordingMailbox final : GroupMailbox {
  std::vector<Kind> kinds;

  void on_message(ProcessId /*sender*/, Kind kind, Reader& /*body*/) override {
    kinds.push_back(kind);
  }
};

// In the order of the numbers on the wire, which must not change.
TEST(DispatchTable, GivesEachNumberItsHandler) {
  using enum MessageHandler;
  const std::vector<std::pair<MessageHandler, int>> runs = {{admission, 4},
                                                            {failure_detector, 7},
                                                            {failure_log, 1},
                                                            {group_resolver, 8},
                                                            {channel, 3},
                                                            {shrink, 1},
                                                            {point_to_point, 4},
                                                            {keyed_calls, 4},
                                                            {leader_streams, 2},
                                                            {straggler_probe, 2},
                                                            {leader_streams, 1},
                                                            {cluster_sync, 1},
                                                            {controller, 1},
                                                            {packet_streams, 1},
                                                            {point_to_point, 1},
                                                            {status, 1},
                                                            {guard, 1},
                                                            {ps, 1},
                                                            {none, 1}};
  uint32_t number = 0;
  for (const auto& [handler, count] : runs) {
    for (int i = 0; i < count; ++i, ++number)
      EXPECT_EQ(handler_of(Kind(number)), handler) << number;
  }
  EXPECT_EQ(handler_of(Kind(UINT32_MAX)), none);
}

TEST(Messenger, RefusesKindsThatHaveNoHandlerHere) {
  TestRank rank(0, {0, 0});
  const GroupResolver resolver(rank.messenger);
  const Writer answer = Writer().put(RequestId{1, 0}).put(kGroup).put_list(Ranks{0, 1});
  EXPECT_THROW(rank.receive(1, Kind(1000), answer), Error);
  EXPECT_THROW(rank.receive(1, Kind::gossip_hello), Error);  // One host has no gossip.
  EXPECT_NO_THROW(rank.receive(1, Kind::formed, answer));
}

TEST(Messenger, IgnoresAPeerThatIsNotOnTheRoster) {
  TestRank rank(0, {0, 0});
  RecordingMailbox mailbox;
  rank.messenger.mailboxes().attach(kGroup, mailbox);
  rank.receive(7, Kind::offer, {}, kGroup);
  rank.receive(1, Kind::data, {}, kGroup);
  EXPECT_EQ(mailbox.kinds, std::vector{Kind::data});
}

TEST(Messenger, KeepsMessagesThatComeBeforeTheRoster) {
  TestRank rank(0);
  RecordingMailbox mailbox;
  rank.messenger.mailboxes().attach(kGroup, mailbox);
  rank.receive(1, Kind::offer, {}, kGroup);
  EXPECT_TRUE(mailbox.kinds.empty());
  rank.set_roster({0, 0, 1});
  EXPECT_EQ(mailbox.kinds, std::vector{Kind::offer});
}

TEST(Messenger, AMulticastGossipsInsteadOfConnecting) {
  TestRank rank(0, {0, 0, 1, 1});
  rank.receive(2, Kind::gossip_hello);
  rank.act([&] { rank.messenger.multicast(Ranks{0, 1, 2}, kGroup, Kind::leave); });
  EXPECT_EQ(rank.take_receivers(Kind::leave), (Ranks{1, 2}));
  EXPECT_EQ(rank.take_receivers(Kind::gossip), Ranks{});
  rank.act([&] { rank.messenger.multicast(Ranks{3}, kGroup, Kind::leave); });
  EXPECT_EQ(rank.take_receivers(Kind::leave), Ranks{});
  EXPECT_EQ(rank.take_receivers(Kind::gossip), Ranks{2});
  EXPECT_FALSE(has_rank(rank.transport.dialled, 3));
}

TEST(Mailboxes, KeepEarlyMessagesOnlyWhileAGroupIsExpected) {
  TestRank rank(0, {0, 0});
  Mailboxes& mailboxes = rank.messenger.mailboxes();
  rank.receive(1, Kind::reject, {}, kGroup);
  mailboxes.expect_groups(true);
  rank.receive(1, Kind::offer, {}, kGroup);
  rank.receive(1, Kind::accept, {}, GroupId{101});
  rank.receive(1, Kind::data, {}, kGroup);
  RecordingMailbox mailbox;
  mailboxes.attach(kGroup, mailbox);
  mailboxes.deliver_early(kGroup);
  EXPECT_EQ(mailbox.kinds, (std::vector{Kind::offer, Kind::data}));
}

TEST(Mailboxes, DeliverAMessageToSelfOnTheNextTurn) {
  TestRank rank(0, {0, 0});
  RecordingMailbox mailbox;
  rank.messenger.mailboxes().attach(kGroup, mailbox);
  rank.act([&] {
    rank.messenger.send(0, kGroup, Kind::offer, Urgency::lazy);
    EXPECT_TRUE(mailbox.kinds.empty());
    EXPECT_FALSE(rank.messenger.has_room(0, 1));
  });
  EXPECT_EQ(mailbox.kinds, std::vector{Kind::offer});
  EXPECT_TRUE(rank.transport.sent.empty());
}

}  // namespace
}  // namespace plait::cluster_test
