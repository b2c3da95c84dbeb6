// PointToPoint's matching, in a group of three. The test carries each message by hand.

#include "group/point_to_point.h"

#include "collective/fixture.h"
#include "plait/group.h"

namespace plait::fake {
namespace {

struct TransferMember : GroupMember {
  explicit TransferMember(Rank self) : GroupMember(self, 3) {}

  std::shared_ptr<Completion> send(std::span<int32_t> values, Rank to, int64_t tag) {
    Request request(call_on(Operation::send, values));
    std::shared_ptr<Completion> completion = request.completion;
    transfers.send(std::move(request), to, tag);
    return completion;
  }
  std::shared_ptr<Completion> recv(std::span<int32_t> values, Rank from, int64_t tag) {
    Request request(call_on(Operation::recv, values));
    std::shared_ptr<Completion> completion = request.completion;
    transfers.recv(std::move(request), from, tag);
    return completion;
  }
  // Carries this member's oldest message, which must be of that kind.
  void pass(MessageKind kind, TransferMember& to) {
    feed(to.transfers, channel.self(), kind, take(to.channel.self(), kind));
  }

  PointToPoint transfers{services, channel};
};

class PointToPointTest : public testing::Test {
 protected:
  TransferMember receiver{0};
  TransferMember sender{1};
  std::vector<int32_t> one{1}, two{2}, first{0}, second{0};
};

TEST_F(PointToPointTest, AShortSendEndsOnlyOnceItIsAccepted) {
  const auto send = sender.send(one, 0, 7);
  sender.pass(MessageKind::offer, receiver);
  EXPECT_TRUE(receiver.sent_nothing());
  EXPECT_TRUE(has_succeeded(receiver.recv(first, 1, 7)));
  EXPECT_EQ(first, one);
  EXPECT_FALSE(send->done);
  receiver.pass(MessageKind::accept, sender);
  EXPECT_TRUE(has_succeeded(send));
  EXPECT_EQ(sender.transfers.pending() + receiver.transfers.pending(), 0U);
}

// The two members are on different hosts.
class AnnouncedReceiveTest : public PointToPointTest {
 protected:
  AnnouncedReceiveTest() { receiver.transport.path_round_trip = std::chrono::milliseconds(1); }

  std::vector<int32_t> sevens = std::vector(5000, 7);
  std::vector<int32_t> target = std::vector(5000, 0);
};

TEST_F(AnnouncedReceiveTest, NeedsNoAcceptanceWhetherItPrecedesOrCrossesTheOffer) {
  for (const bool crosses : {false, true}) {
    target.assign(target.size(), 0);
    const auto receive = receiver.recv(target, 1, 7);
    if (!crosses) receiver.pass(MessageKind::ready, sender);
    const auto send = sender.send(sevens, 0, 7);
    if (crosses) receiver.pass(MessageKind::ready, sender);
    EXPECT_TRUE(sender.transfers.poll());
    sender.pass(MessageKind::offer, receiver);
    sender.pass(MessageKind::data, receiver);
    EXPECT_TRUE(has_succeeded(send) && has_succeeded(receive));
    EXPECT_EQ(target, sevens);
    EXPECT_TRUE(receiver.sent_nothing());
  }
}

TEST_F(AnnouncedReceiveTest, RejectsAnotherSizeAndAcceptsNoLaterSend) {
  const auto receive = receiver.recv(target, 1, 7);
  receiver.pass(MessageKind::ready, sender);
  const auto wrong = sender.send(one, 0, 7);
  sender.send(sevens, 0, 7);
  EXPECT_FALSE(sender.transfers.poll());
  sender.pass(MessageKind::offer, receiver);
  receiver.pass(MessageKind::reject, sender);
  sender.pass(MessageKind::offer, receiver);
  sender.pass(MessageKind::data, receiver);
  EXPECT_TRUE(wrong->failure && receive->failure);
}

TEST_F(AnnouncedReceiveTest, IsNotAnnouncedBehindAReceiveThatMayTakeTheOffer) {
  receiver.recv(first, kAnySource, 7);
  receiver.recv(target, 1, 7);
  EXPECT_TRUE(receiver.sent_nothing());
}

TEST_F(PointToPointTest, OneTagMatchesInOrder) {
  receiver.recv(first, 1, 7);
  receiver.recv(second, 1, 7);
  for (auto* values : {&one, &two}) {
    sender.send(*values, 0, 7);
    sender.pass(MessageKind::offer, receiver);
  }
  EXPECT_EQ(first, one);
  EXPECT_EQ(second, two);
}

TEST_F(PointToPointTest, AReceiveTakesOnlyItsTagAndItsSender) {
  const auto other_tag = receiver.recv(first, 1, 8);
  const auto other_sender = receiver.recv(first, 2, 7);
  sender.send(two, 0, 7);
  sender.pass(MessageKind::offer, receiver);
  const auto other_sender_later = receiver.recv(first, 2, 7);
  EXPECT_FALSE(other_tag->done || other_sender->done || other_sender_later->done);

  const auto any = receiver.recv(second, kAnySource, 7);
  EXPECT_TRUE(has_succeeded(any));
  EXPECT_EQ(any->source, 1);
  EXPECT_EQ(second, two);
  EXPECT_EQ(receiver.transfers.pending(), 3U);
}

TEST_F(PointToPointTest, LongDataFollowsTheAcceptAsTheTransportHasRoom) {
  std::vector<int32_t> values(25000);  // Two fragments.
  std::iota(values.begin(), values.end(), 0);
  std::vector<int32_t> received(values.size());
  const auto send = sender.send(values, 0, 7);
  sender.pass(MessageKind::offer, receiver);
  EXPECT_FALSE(sender.transfers.poll());

  const auto receive = receiver.recv(received, 1, 7);
  receiver.pass(MessageKind::accept, sender);
  sender.transport.room = false;
  EXPECT_FALSE(sender.transfers.poll());
  sender.transport.room = true;
  EXPECT_TRUE(sender.transfers.poll());
  EXPECT_TRUE(has_succeeded(send));

  sender.pass(MessageKind::data, receiver);
  EXPECT_FALSE(receive->done);
  sender.pass(MessageKind::data, receiver);
  EXPECT_TRUE(has_succeeded(receive));
  EXPECT_TRUE(received == values);
}

TEST_F(PointToPointTest, AMismatchGivesBothSidesOneErrorAndWritesNothing) {
  std::vector<int32_t> pair{5, 6};
  const auto send = sender.send(pair, 0, 7);
  const auto receive = receiver.recv(first, 1, 7);
  sender.pass(MessageKind::offer, receiver);
  receiver.pass(MessageKind::reject, sender);
  sender.pass(MessageKind::data, receiver);
  ASSERT_TRUE(send->failure && receive->failure);
  EXPECT_EQ(send->failure->kind, Failure::Kind::mismatch);
  EXPECT_THAT(send->failure->text,
              testing::EndsWith("\n  rank 1: send(int32[2])\n  rank 0: recv(int32[1])"));
  EXPECT_EQ(receive->failure->text, send->failure->text);
  EXPECT_EQ(first[0], 0);
}

TEST_F(PointToPointTest, AMismatchWaitsForTheCallSitesOfBlockedCallers) {
  std::vector<int32_t> pair{5, 6};
  const auto send = sender.send(pair, 0, 7);
  const auto receive = receiver.recv(first, 1, 7);
  send->call_site = receive->call_site = std::nullopt;
  sender.pass(MessageKind::offer, receiver);
  EXPECT_TRUE(receive->wants_call_site && !receiver.transfers.poll() && receiver.sent_nothing());
  receive->call_site = "a.py:1";
  EXPECT_TRUE(receiver.transfers.poll());
  receiver.pass(MessageKind::reject, sender);
  EXPECT_TRUE(send->wants_call_site && !send->done);
  send->call_site = "a.py:2";
  EXPECT_TRUE(sender.transfers.poll());
  sender.pass(MessageKind::data, receiver);
  ASSERT_TRUE(send->failure && receive->failure);
  EXPECT_THAT(send->failure->text,
              testing::EndsWith("send(int32[2]) at a.py:2\n  rank 0: recv(int32[1]) at a.py:1"));
  EXPECT_EQ(receive->failure->text, send->failure->text);
}

TEST_F(PointToPointTest, RefusesAnswersAndDataThatBelongToNoTransfer) {
  const auto send = sender.send(one, 0, 7);  // Its id is 1.
  EXPECT_THROW(feed(sender.transfers, 0, MessageKind::accept, bytes_of(uint64_t{2})), Error);
  EXPECT_THROW(feed(sender.transfers, 2, MessageKind::accept, bytes_of(uint64_t{1})), Error);
  EXPECT_THROW(feed(receiver.transfers, 1, MessageKind::data, bytes_of(uint64_t{1})), Error);
  EXPECT_FALSE(send->done);
}

TEST_F(PointToPointTest, AFailureEndsAllTransfers) {
  const auto send = sender.send(one, 0, 7);
  const auto receive = sender.recv(first, 2, 7);
  EXPECT_THAT(sender.transfers.describe(receive->operation)->missing, testing::ElementsAre(2));
  sender.transfers.fail_all({Failure::Kind::cancelled, "closed"});
  EXPECT_TRUE(send->failure && receive->failure);
  EXPECT_EQ(sender.transfers.pending(), 0U);
}

}  // namespace
}  // namespace plait::fake
