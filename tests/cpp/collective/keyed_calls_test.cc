// KeyCache, and how KeyedCalls matches keys on a group's leader and on another member.

#include "group/keyed_calls.h"

#include "base/hash.h"
#include "collective/fixture.h"

namespace plait::fake {
namespace {

KeyParameters parameters_with_count(uint64_t count) { return {{}, {count}, false, {}}; }

TEST(KeyCache, LimitsTheResidualsOfKeysThatWereUsedOnlyOnce) {
  KeyCache cache(100, 20 * sizeof(float));
  const auto insert = [&](uint64_t key) {
    cache.insert(key, {{}, {}, false, {}, {std::vector<float>(10)}});
  };
  insert(1);
  cache.find(1);
  for (const uint64_t key : {2, 3, 4}) insert(key);
  cache.erase(4);
  insert(5);
  for (const uint64_t key : {1, 2, 3, 5}) {
    EXPECT_EQ(cache.find(key)->residual.values.capacity(), key == 2 ? 0U : 10U) << key;
  }
}

TEST(KeyCache, EvictsTheLeastRecentlyUsedKey) {
  KeyCache cache(2);
  cache.insert(1, parameters_with_count(10));
  cache.insert(2, parameters_with_count(20));
  EXPECT_EQ(cache.find(1)->extent.count, 10U);
  cache.insert(3, parameters_with_count(30));
  EXPECT_EQ(cache.find(2), nullptr);
  EXPECT_NE(cache.find(1), nullptr);
  EXPECT_EQ(cache.find(3)->extent.count, 30U);
}

TEST(KeyCache, ErasingMakesRoom) {
  KeyCache cache(2);
  cache.insert(1, parameters_with_count(10));
  cache.insert(2, parameters_with_count(20));
  cache.erase(2);
  cache.erase(7);
  cache.insert(3, parameters_with_count(30));
  EXPECT_NE(cache.find(1), nullptr);
  EXPECT_EQ(cache.find(2), nullptr);
}

// Its workspace has no other member, so a call that has been matched runs to its end at once.
struct KeyedMember : GroupMember {
  using GroupMember::GroupMember;

  std::shared_ptr<Completion> submit(std::string_view key, std::span<int32_t> values = {}) {
    KeyedRequest request(call_on(Operation::all_reduce, values), key);
    std::shared_ptr<Completion> completion = request.completion;
    keyed.submit(std::move(request));
    return completion;
  }
  void hear(Rank from, MessageKind kind, std::string_view key) {
    feed(keyed, from, kind, bytes_of(hash_text(key)));
  }
  std::vector<std::byte> expect_sent(Rank to, MessageKind kind, std::string_view key) {
    const auto body = take(to, kind);
    Reader reader(body);
    EXPECT_EQ(reader.get<uint64_t>(), hash_text(key)) << key;
    return {reader.rest().begin(), reader.rest().end()};
  }
  std::vector<Rank> missing(const std::shared_ptr<Completion>& call) const {
    return keyed.describe(context, call->operation).value().missing;
  }

  PrivateWorkspace memory;
  CollectiveContext context{memory.view(0, 1), pool, services.tuning};
  KeyedCalls keyed{services, channel};
};

TEST(KeyedCalls, TheLeaderSaysGoOnceAllHaveAKeyReady) {
  KeyedMember leader(0, 3);
  const auto a = leader.submit("a");
  leader.submit("b");
  leader.hear(1, MessageKind::key_ready, "a");
  leader.hear(2, MessageKind::key_ready, "b");
  EXPECT_TRUE(leader.sent_nothing());
  EXPECT_FALSE(leader.keyed.running());

  leader.hear(1, MessageKind::key_ready, "b");
  leader.expect_sent(1, MessageKind::key_go, "b");
  leader.expect_sent(2, MessageKind::key_go, "b");
  EXPECT_TRUE(leader.keyed.running());
  EXPECT_THAT(leader.missing(a), testing::ElementsAre(2));
}

TEST(KeyedCalls, TheLeaderCountsEachUseOfAKey) {
  KeyedMember leader(0, 2);
  leader.hear(1, MessageKind::key_ready, "a");
  leader.hear(1, MessageKind::key_ready, "a");
  EXPECT_TRUE(leader.sent_nothing());
  for (int use = 0; use < 2; ++use) {
    leader.submit("a");
    leader.expect_sent(1, MessageKind::key_go, "a");
  }
  leader.submit("a");
  EXPECT_TRUE(leader.sent_nothing());

  leader.hear(1, MessageKind::key_query, "a");
  const auto answer = leader.expect_sent(1, MessageKind::key_waiting, "a");
  EXPECT_THAT(Reader(answer).get_list<Rank>(), testing::ElementsAre(1));
}

TEST(KeyedCalls, AMemberAsksTheLeaderWhoIsMissing) {
  KeyedMember member(1, 3);
  const auto call = member.submit("a");
  member.expect_sent(0, MessageKind::key_ready, "a");
  EXPECT_THAT(member.missing(call), testing::ElementsAre(0));  // The leader has not answered.

  member.keyed.tick();
  member.expect_sent(0, MessageKind::key_query, "a");
  const auto answer = [&](const std::vector<Rank>& missing) {
    feed(member.keyed, 0, MessageKind::key_waiting,
         Writer().put(hash_text("a")).put_list(missing).bytes());
  };
  answer({2});
  EXPECT_THAT(member.missing(call), testing::ElementsAre(2));
  EXPECT_THROW(answer({3}), Error);
}

TEST(KeyedCalls, AMemberRunsOnlyWhatTheLeaderNames) {
  KeyedMember member(1, 2);
  const auto a = member.submit("a");
  const auto b = member.submit("b");
  EXPECT_THROW(member.hear(0, MessageKind::key_go, "c"), Error);
  member.hear(0, MessageKind::key_go, "b");
  EXPECT_THAT(member.missing(a), testing::ElementsAre(0));
  EXPECT_THAT(member.missing(b), testing::IsEmpty());

  member.keyed.fail_all({Failure::Kind::cancelled, "closed"});
  EXPECT_TRUE(a->failure && b->failure);
  EXPECT_EQ(member.keyed.pending(), 0U);
}

TEST(KeyedCalls, AKeyIsResolvedAgainOnlyIfItsCallChanges) {
  KeyedMember alone(0, 1);
  std::array<int32_t, 3> values{};
  const auto resolutions_after = [&](std::string_view key, size_t count) {
    const auto call = alone.submit(key, std::span(values).first(count));
    while (alone.keyed.poll(alone.context)) continue;
    EXPECT_TRUE(has_succeeded(call));
    return alone.keyed.resolutions();
  };
  EXPECT_EQ(resolutions_after("a", 2), 1U);
  EXPECT_EQ(resolutions_after("b", 2), 2U);
  EXPECT_EQ(resolutions_after("a", 2), 2U);
  EXPECT_EQ(resolutions_after("a", 3), 3U);
  EXPECT_EQ(resolutions_after("a", 3), 3U);
}

}  // namespace
}  // namespace plait::fake
