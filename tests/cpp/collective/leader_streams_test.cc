// LeaderStreams of member 0, with fragments of 64 bytes and a window of 128. The test is member 1.

#include "collective/hosts/leader_streams.h"

#include "collective/fixture.h"

namespace plait::fake {
namespace {

class LeaderStreamsTest : public testing::Test {
 protected:
  using Fragment = std::array<int32_t, 16>;

  // A fragment whose elements all have that value.
  void feed_fragment(int32_t value, uint64_t grant = 0) {
    Fragment fragment;
    fragment.fill(value);
    feed(streams, 1, MessageKind::fragment, head(grant).put(fragment).bytes());
  }
  void feed_credit(uint64_t grant) { feed(streams, 1, MessageKind::credit, head(grant).bytes()); }

  static Writer head(uint64_t grant) {
    return Writer().put(FragmentFormat{}).put(uint32_t{sizeof(Fragment)}).put(grant);
  }
  // Reads the head of a message that was sent.
  static uint64_t read_grant(Reader& reader) {
    EXPECT_EQ(reader.get<CallOrder>(), CallOrder::keyed);
    EXPECT_EQ(reader.get<LeaderStreams::LaneIndex>(), 3);
    EXPECT_EQ(reader.get<FragmentFormat>().encoding, FragmentFormat::Encoding::plain);
    reader.get<uint32_t>();
    return reader.get<uint64_t>();
  }

  // The first element of the next fragment that was sent.
  int32_t take_fragment() {
    const auto body = member.take(1, MessageKind::fragment);
    Reader reader(body);
    read_grant(reader);
    EXPECT_EQ(reader.rest().size(), sizeof(Fragment));
    return reader.get<int32_t>();
  }
  // The first `fragments` of `data`.
  std::span<std::byte> bytes(size_t fragments) {
    return std::as_writable_bytes(std::span(data).first(fragments));
  }

  Member member{0, 2};
  const Tuning tuning{.fragment_bytes = 64, .stream_window_bytes = 128};
  FragmentCodec codec{Isa::baseline};
  LeaderStreams streams{member.channel, CallOrder::keyed, 3, tuning, codec};
  const Partials sum{DataType::int32, ReduceOp::sum, 2, Isa::baseline};
  std::array<Fragment, 4> data{{{1}, {2}, {3}, {4}}};
  Coroutine<bool> completion = streams.complete();  // It starts when it is first polled.
};

TEST_F(LeaderStreamsTest, SendsNoFurtherThanItsGrant) {
  streams.send(1, bytes(4));
  EXPECT_FALSE(run_until_blocked(completion));
  EXPECT_EQ(take_fragment(), 1);
  EXPECT_EQ(take_fragment(), 2);
  EXPECT_TRUE(member.sent_nothing());
  EXPECT_THAT(streams.awaited(), testing::ElementsAre(1));

  feed_credit(192);
  EXPECT_FALSE(run_until_blocked(completion));
  EXPECT_EQ(take_fragment(), 3);
  EXPECT_TRUE(member.sent_nothing());

  feed_fragment(0, 256);  // Data carries grants too.
  EXPECT_TRUE(run_until_blocked(completion));
  EXPECT_EQ(take_fragment(), 4);
  EXPECT_THAT(streams.awaited(), testing::IsEmpty());
}

TEST_F(LeaderStreamsTest, WaitsForRoomInTheTransport) {
  member.transport.room = false;
  streams.send(1, bytes(1));
  EXPECT_FALSE(run_until_blocked(completion));
  EXPECT_TRUE(member.sent_nothing());
  member.transport.room = true;
  EXPECT_TRUE(run_until_blocked(completion));
  EXPECT_EQ(take_fragment(), 1);
}

TEST_F(LeaderStreamsTest, GrantsAWindowBeyondThePostedReceives) {
  streams.receive(1, bytes(4));
  EXPECT_FALSE(run_until_blocked(completion));
  const auto credit = member.take(1, MessageKind::credit);
  Reader reader(credit);
  EXPECT_EQ(read_grant(reader), 256U + 128U);

  for (const int32_t value : {5, 6, 7}) feed_fragment(value);
  EXPECT_FALSE(run_until_blocked(completion));
  feed_fragment(8);
  EXPECT_TRUE(run_until_blocked(completion));
  EXPECT_EQ(data[0][0], 5);
  EXPECT_EQ(data[3][15], 8);
}

TEST_F(LeaderStreamsTest, GrantsAWiderWindowWithTheNextReceive) {
  streams.set_window(1024);
  streams.receive(1, bytes(1));
  EXPECT_FALSE(run_until_blocked(completion));
  const auto credit = member.take(1, MessageKind::credit);
  Reader reader(credit);
  EXPECT_EQ(read_grant(reader), 64U + 1024U);
  for (int fragment = 0; fragment < 17; ++fragment) feed_fragment(fragment);
  EXPECT_THROW(feed_fragment(17), Error);
}

TEST_F(LeaderStreamsTest, KeepsEarlyFragmentsForTheirReceives) {
  feed_fragment(10);
  feed_fragment(20);
  streams.receive(1, bytes(1));
  streams.receive(1, bytes(2).last(sizeof(Fragment)), &sum);
  EXPECT_TRUE(run_until_blocked(completion));
  EXPECT_EQ(data[0][0], 10);
  EXPECT_EQ(data[1][0], 22);
}

TEST_F(LeaderStreamsTest, RefusesASenderBeyondItsGrant) {
  feed_fragment(1);
  feed_fragment(2);
  EXPECT_THROW(feed_fragment(3), Error);
}

TEST_F(LeaderStreamsTest, RefusesAFragmentThatSplitsAnElementOrOverrunsItsBuffer) {
  streams.receive(1, bytes(1).first(32));
  EXPECT_THROW(feed_fragment(1), Error);
  const Writer three_bytes = head(0).put(std::array<char, 3>{});
  EXPECT_THROW(feed(streams, 1, MessageKind::fragment, three_bytes.bytes()), Error);
}

TEST_F(LeaderStreamsTest, CombinesInPlaceOnlyWhatItHasSent) {
  member.transport.room = false;
  streams.combine_with(1, bytes(2), sum);
  feed_fragment(10);
  feed_fragment(20);
  EXPECT_FALSE(run_until_blocked(completion));
  EXPECT_EQ(data[0][0], 1);

  member.transport.sent.clear();  // A credit.
  member.transport.room = true;
  EXPECT_TRUE(run_until_blocked(completion));
  EXPECT_EQ(take_fragment(), 1);
  EXPECT_EQ(take_fragment(), 2);
  EXPECT_EQ(data[0][0], 11);
  EXPECT_EQ(data[1][0], 22);
}

TEST_F(LeaderStreamsTest, DeliversChecksInOrderWhetherEarlyOrAwaited) {
  std::vector<int> checks;
  const auto receive = [&] {
    std::ignore =
        streams.receive_check(1, [&](Bytes b) { checks.push_back(Reader(b).get<int>()); });
  };
  feed(streams, 1, MessageKind::check, bytes_of(1));
  feed(streams, 1, MessageKind::check, bytes_of(2));
  EXPECT_THROW(feed(streams, 1, MessageKind::check, bytes_of(0)), Error);  // No peer gets so far.
  for (int i = 0; i < 3; ++i) receive();
  EXPECT_THAT(streams.awaited(), testing::ElementsAre(1));
  feed(streams, 1, MessageKind::check, bytes_of(3));
  EXPECT_THAT(checks, testing::ElementsAre(1, 2, 3));
  EXPECT_THAT(streams.awaited(), testing::IsEmpty());
}

}  // namespace
}  // namespace plait::fake
