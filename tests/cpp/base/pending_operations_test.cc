#include "base/pending_operations.h"

#include <gmock/gmock.h>

#include <deque>
#include <stdexcept>

namespace plait {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Time at_second(double seconds) { return deadline_after(Time(), Seconds(seconds)); }

// Owns operations that all give one report, and ends them all on a timeout, as a group does.
class FakeOwner final : public PendingOperation::Owner {
 public:
  FakeOwner(PendingOperations& registry, WaitReport report)
      : registry_(registry), report_(std::move(report)) {}

  PendingOperation& start(double second, Seconds timeout = Seconds::max(),
                          PendingOperation::Kind kind = PendingOperation::Kind::background) {
    PendingOperation& operation = operations_.emplace_back(registry_, *this, kind);
    operation.start(at_second(second), timeout);
    return operation;
  }

  std::vector<Failure> failures;

 private:
  WaitReport describe(const PendingOperation& /*operation*/) const override { return report_; }
  void on_timeout(PendingOperation& operation) override {
    failures.push_back(operation.timeout_failure());
    operations_.clear();
  }

  PendingOperations& registry_;
  const WaitReport report_;
  std::deque<PendingOperation> operations_;
};

class Registry : public testing::Test {
 protected:
  Registry() {
    registry.set_rank(3);
    registry.set_warnings(
        {Seconds(10), [this](std::string_view text) { warnings.emplace_back(text); }});
  }

  PendingOperations registry;
  std::vector<std::string> warnings;
  FakeOwner group{registry, {"collective #2", "data", "barrier()", {1}}};
  FakeOwner sync{registry, {.subject = "rank_sync", .local = true}};
};

TEST_F(Registry, WarnsOnceForAnOwnersOperationsAndNeverOfIdleOnes) {
  for (int i = 0; i < 100; ++i) group.start(0);
  sync.start(0, Seconds::max(), PendingOperation::Kind::idle);
  registry.tick(at_second(9));
  EXPECT_THAT(warnings, IsEmpty());
  registry.tick(at_second(10));
  registry.tick(at_second(100));
  EXPECT_THAT(warnings, ElementsAre("collective #2 of group \"data\": rank 3 waited 10 s in "
                                    "barrier() for rank 1"));
}

TEST_F(Registry, OnlyTheOperationsThatStartInAScopeReportItsCallSite) {
  {
    const PendingOperations::CallSiteScope scope(registry, "train.py:88");
    EXPECT_EQ(group.start(0).report().title(),
              "barrier() at train.py:88, collective #2 of group \"data\"");
  }
  EXPECT_EQ(sync.start(0).report().title(), "rank_sync");
}

TEST_F(Registry, AHookThatThrowsLeavesTheCallSiteUnknown) {
  registry.set_call_site_hook([]() -> std::string { throw std::runtime_error("no symbols"); });
  EXPECT_EQ(registry.find_call_site(), "");
}

TEST_F(Registry, ADeadlineOnlyComesForwardAndTheEarliestIsReported) {
  group.start(0, Seconds(6));
  PendingOperation& second = group.start(1, Seconds(2));
  second.start(at_second(2), Seconds(60));
  registry.tick(at_second(2.9));
  EXPECT_THAT(group.failures, IsEmpty());
  registry.tick(at_second(7));
  ASSERT_EQ(group.failures.size(), 1);
  EXPECT_THAT(group.failures[0].text, testing::HasSubstr("waited 2 s"));
  EXPECT_THAT(group.failures[0].ranks, ElementsAre(1));
  EXPECT_THAT(registry.list(10), IsEmpty());
}

TEST_F(Registry, AWaitForOwnWorkBlamesWhoeverHoldsThatUp) {
  sync.start(0, Seconds(1), PendingOperation::Kind::blocking);
  EXPECT_FALSE(registry.blocked_on());
  registry.tick(at_second(1));
  group.start(1);
  EXPECT_FALSE(registry.blocked_on());
  sync.start(1, Seconds(1), PendingOperation::Kind::blocking);
  EXPECT_THAT(registry.blocked_on()->report.missing, ElementsAre(1));
  registry.tick(at_second(2));
  ASSERT_EQ(sync.failures.size(), 2);
  EXPECT_THAT(sync.failures[0].ranks, ElementsAre(3));
  EXPECT_THAT(sync.failures[1].ranks, ElementsAre(1));
  EXPECT_EQ(sync.failures[1].text, "rank_sync: held up by rank 1, rank 3 waited 1 s");
}

TEST_F(Registry, ListsWhatBlocksAThreadAheadOfAnyNumberOfOlderOperations) {
  for (int i = 0; i < 1000; ++i) group.start(0);
  const PendingOperation& blocking =
      group.start(1, Seconds::max(), PendingOperation::Kind::blocking);
  const PendingOperation& other = sync.start(2);
  const auto entries = registry.list(64);
  EXPECT_EQ(entries.front().operation, &blocking);
  EXPECT_EQ(entries.back().operation, &other);
}

}  // namespace
}  // namespace plait
