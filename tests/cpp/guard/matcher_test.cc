#include "guard/matcher.h"

#include <gmock/gmock.h>

#include <cstdio>
#include <numeric>

#include "base/environment.h"
#include "guard/recorder.h"
#include "simulator/timeline.h"

namespace plait::guard {
namespace {

// Real Recorders, whose events go straight to a Matcher.
struct Ranks final : Matcher::Listener {
  explicit Ranks(const std::vector<Rank>& members) : matcher(std::ssize(members), true, *this) {
    for (const Rank rank : members) {
      recorders.emplace_back(false);
      groups.push_back(recorders.back().watch("g", "g", members, rank));
    }
  }

  RecordPtr make(Rank rank, const Call& call) {
    RecordPtr record = recorders[rank].record(groups[rank], call, "", {}, 0);
    deliver(rank);
    return record;
  }
  void deliver(Rank rank) {
    const Recorder::Update update = recorders[rank].take_update();
    for (const Declaration& declaration : update.declarations) matcher.declare(rank, declaration);
    for (const Event& event : update.events) matcher.apply(rank, event);
    matcher.advance();
  }

  void on_difference(const std::shared_ptr<Match>& /*match*/) override { ++differences; }
  void on_all_arrived(const Match& /*match*/) override {}
  void on_lost_track() override { has_lost_track = true; }

  Matcher matcher;
  std::deque<Recorder> recorders;
  std::vector<std::shared_ptr<WatchedGroup>> groups;
  int differences = 0;
  bool has_lost_track = false;
};

Call transfer(Operation operation, Rank peer, int64_t count, int64_t tag = 0) {
  return {.operation = operation, .type = "float32", .count = count, .peer = peer, .tag = tag};
}

TEST(GuardMatcher, FindsExactlyTheRandomSplitsThatDiffer) {
  constexpr int kSize = 4;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    sim::Random random(seed);
    std::vector calls(kSize, Call{.operation = Operation::all_to_all,
                                  .sends = {.listed = std::vector<int64_t>(kSize)},
                                  .receives = {.listed = std::vector<int64_t>(kSize)}});
    for (int from = 0; from < kSize; ++from) {
      for (int to = 0; to < kSize; ++to) {
        calls[from].sends.listed[to] = calls[to].receives.listed[from] =
            from == 0 ? 7 : random.below(9);
      }
    }
    calls[0].sends = {.each = 7};
    const bool differs = random.one_in(2);
    if (differs) {  // The totals stay the same.
      std::vector<int64_t>& expected = calls[random.below(kSize)].receives.listed;
      ++expected[1];
      --expected[0];
    }
    Ranks ranks({0, 1, 2, 3});
    for (Rank rank = 0; rank < kSize; ++rank) ranks.make(rank, calls[rank]);
    EXPECT_EQ(ranks.differences, differs ? 1 : 0) << seed;
  }
}

TEST(GuardMatcher, PairsTransfersByTagAndThenInOrder) {
  Ranks ranks({0, 1});
  for (const int count : {1, 2, 3}) ranks.make(0, transfer(Operation::send, 1, count, count % 2));
  for (const int count : {2, 1, 3}) ranks.make(1, transfer(Operation::recv, 0, count, count % 2));
  EXPECT_EQ(ranks.differences, 0);
  EXPECT_EQ(ranks.matcher.settled(0), 3U);
}

TEST(GuardMatcher, AReceiveThatStaysOpenHoldsNothingUpAndIsStillCompared) {
  Ranks ranks({0, 1});
  ranks.make(0, transfer(Operation::recv, 1, 1));
  for (size_t call = 0; call < 2 * kMaxOpenCalls; ++call) {
    for (const Rank rank : {0, 1}) ranks.make(rank, {});
  }
  EXPECT_GT(ranks.matcher.settled(0), kMaxOpenCalls);
  EXPECT_EQ(ranks.differences, 0);
  ranks.make(1, transfer(Operation::send, 0, 2));
  EXPECT_EQ(ranks.differences, 1);
}

TEST(GuardMatcher, TooManyOpenSendsEndTheirComparisonButRaiseNoAlarm) {
  Ranks ranks({0, 1});
  const int64_t count = 3 * kMaxOpenCalls;
  for (int64_t i = 0; i < count; ++i) ranks.make(0, transfer(Operation::send, 1, i));
  EXPECT_TRUE(ranks.has_lost_track);
  for (int64_t i = 0; i < count; ++i) ranks.make(1, transfer(Operation::recv, 0, i));
  EXPECT_EQ(ranks.differences, 0);
}

TEST(GuardMatcher, ReceivesFromAnyRankThatEndOutOfOrderRaiseNoAlarm) {
  Ranks ranks({0, 1});
  for (const int count : {1, 2}) ranks.make(0, transfer(Operation::send, 1, count));
  const RecordPtr first = ranks.make(1, transfer(Operation::recv, kAnyMember, 1));
  const RecordPtr second = ranks.make(1, transfer(Operation::recv, kAnyMember, 2));
  for (const RecordPtr& record : {second, first}) ranks.recorders[1].complete(record, 0);
  ranks.deliver(1);
  EXPECT_EQ(ranks.differences, 0);
  EXPECT_EQ(ranks.matcher.settled(0), 2U);
}

// Prints what an event costs the coordinator.
TEST(GuardMatcher, SettlesTheCallsOfAThousandRanks) {
  constexpr int kSize = 1024;
  const uint64_t calls = environment::variable("PLAIT_LONG_TESTS").empty() ? 100 : 5000;
  std::vector<Rank> members(kSize);
  std::iota(members.begin(), members.end(), 0);
  Ranks ranks({0});
  Matcher matcher(kSize, true, ranks);
  for (const Rank rank : members) matcher.declare(rank, {1, 0, "world", members});
  const Time start = SystemClock().now();
  for (uint64_t first = 0; first < calls; first += 50) {
    for (const Rank rank : members) {
      for (uint64_t call = first; call < first + 50; ++call) {
        matcher.apply(rank, {.call = call,
                             .group = 1,
                             .number = static_cast<int64_t>(call + 1),
                             .hash = 1,
                             .needs = Needs::all,
                             .flags = Event::gated | Event::completed_at_once});
      }
      matcher.advance();
    }
  }
  const Seconds elapsed = SystemClock().now() - start;
  std::puts(str_format("{:.0f} ns an event", elapsed.count() * 1e9 / kSize / calls).c_str());
  for (const Rank rank : members) ASSERT_EQ(matcher.settled(rank), calls);
}

// An Error makes the transport drop the sender. Anything else would fail the coordinator's loop.
TEST(GuardMatcher, RandomEventsAtWorstThrowError) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    sim::Random random(seed);
    Ranks ranks({0, 1, 2});
    std::array<uint64_t, 3> next{};
    for (int i = 0; i < 300; ++i) {
      const Rank rank = random.below(3);
      const Event event{.call = random.one_in(4) ? random.below<uint64_t>(50) : next[rank]++,
                        .group = random.below<uint64_t>(2),
                        .number = random.below(3 + i / 10),
                        .hash = random.below<uint64_t>(3),
                        .peer = random.below(5) - 1,
                        .kind = random.one_in(2) ? Event::Kind::made : Event::Kind(random.below(5)),
                        .operation = Operation(random.below(12)),
                        .needs = Needs(random.below(3)),
                        .flags = random.below<uint8_t>(8)};
      const WaitState wait{1,
                           event.call,
                           event.group,
                           event.number,
                           event.peer,
                           event.operation,
                           WaitState::Kind(random.below(3))};
      try {
        if (random.one_in(8))
          ranks.matcher.declare(rank, {event.group, random.below<uint64_t>(3), "", {0, 1, 2}});
        if (random.one_in(200)) ranks.matcher.depart(rank);
        ranks.matcher.apply(rank, event);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      }
      ranks.matcher.advance();
      const uint64_t awaited = ranks.matcher.awaited_call(rank, wait, ranks.matcher.steps(rank));
      for (const auto& named :
           {ranks.matcher.unreached(rank, awaited), ranks.matcher.absent(rank, wait)}) {
        ASSERT_THAT(named, testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(3)))) << seed;
      }
    }
  }
}

}  // namespace
}  // namespace plait::guard
