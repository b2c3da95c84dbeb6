// The questions of `plait status` on their way through a simulated job.

#include "runtime/status_relay.h"

#include <gtest/gtest.h>

#include <numeric>

#include "simulator/job.h"
#include "simulator/seeds.h"

namespace plait::sim {
namespace {

using State = StatusAnswer::State;
using States = std::map<Rank, State>;

// Each rank answers with its number.
class RelayedJob : public Job {
 public:
  RelayedJob(int hosts, int ranks_per_host)
      : Job({.hosts = hosts_of_sizes(std::vector(hosts, ranks_per_host))}) {
    form_world();
    timeline().run_for(std::chrono::milliseconds(100));  // For the ring to connect.
    for (Rank rank = 0; rank < size(); ++rank) {
      const StatusRelay::Hooks hooks{
          [rank](const StatusQuestion&, const StatusReply& reply) { reply(std::to_string(rank)); },
          [](const Process&) { return false; }};
      SimRank& own = (*this)[rank];
      own.loop().locked([&] { relays_.emplace_back(own.stack().messenger(), hooks); });
    }
  }

  // Asks all ranks. Returns those that have not answered.
  States survey(Rank origin, Duration limit) {
    std::vector<Rank> all(size());
    std::iota(all.begin(), all.end(), 0);
    const auto states = std::make_shared<States>();
    (*this)[origin].loop().locked([&] {
      relays_[origin].ask({}, all, [states](const StatusAnswer& answer) {
        EXPECT_TRUE(states->emplace(answer.rank, answer.state).second);
        EXPECT_EQ(answer.json, answer.state == State::answered ? std::to_string(answer.rank) : "");
      });
    });
    timeline().run_for(limit);
    EXPECT_EQ(std::ssize(*states), size());
    std::erase_if(*states, [](const auto& each) { return each.second == State::answered; });
    return *states;
  }

  void freeze(Rank rank) { (*this)[rank].process().stall(std::chrono::hours(1)); }

  uint64_t connections() {
    uint64_t ends = 0;
    for (const SimRank& rank : ranks()) ends += rank.transport().between_hosts().connections;
    return ends / 2;
  }

 private:
  std::deque<StatusRelay> relays_;
};

constexpr Duration kNoRetry = std::chrono::milliseconds(100);
constexpr Duration kAllRetries = std::chrono::seconds(4);

class StatusScale : public testing::TestWithParam<int> {};

TEST_P(StatusScale, GatewaysOpenNoConnectionAndFewWithoutRankZero) {
  const int size = GetParam();
  if (size > 64 && !wants_long_tests()) GTEST_SKIP() << "a long test";
  RelayedJob job(size / 8, 8);
  const uint64_t before = job.connections();
  for (Rank origin = 0; origin < size; origin += size / 8) {
    EXPECT_EQ(job.survey(origin, kNoRetry), States{});
  }
  EXPECT_EQ(job.connections(), before);

  job.freeze(0);
  for (Rank origin = 8; origin < size; origin += size / 8) {
    EXPECT_EQ(job.survey(origin, kAllRetries), (States{{0, State::silent}}));
  }
  EXPECT_LE(job.connections(), before + size / 8 + 2);
}

INSTANTIATE_TEST_SUITE_P(Ranks, StatusScale, testing::Values(64, 1024),
                         testing::PrintToStringParamName());

TEST(StatusRelay, ReachesTheLastRankThatRunsOnEachHost) {
  RelayedJob job(4, 8);
  States expected;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    if (rank % 8 == 7 || rank == 28) continue;
    job.freeze(rank);
    expected[rank] = State::silent;
  }
  EXPECT_EQ(job.survey(28, kAllRetries), expected);
}

TEST(StatusRelay, NamesRanksThatHaveDiedOrLeft) {
  RelayedJob job(3, 2);
  job[0].transport().crash();
  job[2].exit();
  EXPECT_EQ(job.survey(5, kAllRetries), (States{{0, State::dead}, {2, State::left}}));
}

TEST(StatusRelay, RefusesMalformedMessages) {
  RelayedJob job(2, 2);
  const auto is_refused = [&](const Writer& body) {
    try {
      job[0].loop().locked([&] {
        job[0].stack().messenger().deliver(2, {kStatusGroup, MessageKind::status}, body.bytes());
      });
      return false;
    } catch (const Error&) {
      return true;
    }
  };
  using Ranks = std::vector<Rank>;
  const auto start = [](uint8_t step, const Ranks& route) {
    return Writer().put(step).put(uint64_t{7}).put_list(route);
  };
  const auto question = [&](uint8_t step, const Ranks& route, uint8_t topic, const Ranks& ranks) {
    Writer body = start(step, route);
    return body.put(topic).put(uint64_t{0}).put(uint32_t{0}).put_list(ranks).put_list(Ranks{});
  };
  EXPECT_FALSE(is_refused(question(1, {2, 2}, 0, {1})));
  EXPECT_TRUE(is_refused(question(1, {2, 2}, 0, {3})));  // A rank of another host.
  EXPECT_TRUE(is_refused(question(1, {2, 2}, 0, {4})));
  EXPECT_TRUE(is_refused(question(1, {2, 2}, 3, {1})));
  EXPECT_TRUE(is_refused(question(1, {2, 3}, 0, {1})));  // Not from the route's last rank.
  EXPECT_TRUE(is_refused(question(1, {-1, 2}, 0, {1})));
  EXPECT_TRUE(is_refused(question(1, {2}, 0, {1})));
  EXPECT_TRUE(is_refused(start(1, {2, 2})));

  EXPECT_FALSE(is_refused(start(7, {0}).put(Rank{3}).put_text("{}")));
  EXPECT_TRUE(is_refused(start(8, {0}).put(Rank{3}).put_text("{}")));
  EXPECT_TRUE(is_refused(start(7, {}).put(Rank{3}).put_text("{}")));
  EXPECT_TRUE(is_refused(start(7, {1}).put(Rank{3}).put_text("{}")));
  EXPECT_TRUE(is_refused(start(7, {0}).put(Rank{4}).put_text("{}")));
}

}  // namespace
}  // namespace plait::sim
