// Every collective on hosts of 8 ranks, with the default sizes. Prints what each costs.

#include <gtest/gtest.h>

#include <bit>
#include <cstdio>

#include "collective/call_builder.h"
#include "simulator/call_checker.h"
#include "simulator/seeds.h"

namespace plait::sim {
namespace {

constexpr int kRanksPerHost = 8;
constexpr size_t kLargeBytes = 1 << 20;

// Only what passes between hosts.
struct Cost {
  int64_t rounds = 0;
  uint64_t host_bytes = 0;       // The most that one host sends.
  uint64_t connections = 0;      // The most that one rank other than rank 0 has, so far.
  uint64_t leader_messages = 0;  // That rank 0 sends and receives.
};

class Meter {
 public:
  explicit Meter(Job& job) : job_(job), host_bytes_(job.size() / kRanksPerHost) {}

  // Since the last reading.
  Cost read() {
    Cost cost;
    const Time now = job_.timeline().now();
    cost.rounds = (now - std::exchange(last_, now)) / job_.options().network.latency;
    job_.timeline().run_for(std::chrono::milliseconds(1));  // For what is still on its way.
    last_ = job_.timeline().now();
    std::vector<uint64_t> bytes(host_bytes_.size());
    for (const SimRank& rank : job_.ranks()) {
      const Traffic& traffic = rank.transport().between_hosts();
      bytes[rank.process().host()] += traffic.bytes_sent;
      if (rank.rank() != 0) cost.connections = std::max(cost.connections, traffic.connections);
    }
    for (size_t host = 0; host < bytes.size(); ++host) {
      cost.host_bytes = std::max(cost.host_bytes, bytes[host] - host_bytes_[host]);
    }
    host_bytes_ = std::move(bytes);
    const Traffic& leader = job_[0].transport().between_hosts();
    const uint64_t messages = leader.messages_sent + leader.messages_received;
    cost.leader_messages = messages - std::exchange(leader_messages_, messages);
    return cost;
  }

  Cost print(std::string_view what) {
    const Cost cost = read();
    std::puts(str_format("| {} | {} | {} | {} | {} | {} |", what, job_.size(), cost.rounds,
                         cost.host_bytes, cost.connections, cost.leader_messages)
                  .c_str());
    return cost;
  }

 private:
  Job& job_;
  Time last_{};
  std::vector<uint64_t> host_bytes_;
  uint64_t leader_messages_ = 0;
};

SimRank::Program run_and_check(SimRank& rank, CallPlan plan) {
  CallChecker checker(rank, rank.world(), plan);
  co_await ended(checker.completion());
  if (checker.completion().failure) checker.completion().failure->raise();
  if (const auto problem = checker.check_result()) throw Error(plan.describe() + ": " + *problem);
  co_return true;
}

// The serial reference would take too long here.
SimRank::Program sum_ranks(SimRank& rank, int size) {
  std::vector<float> values(kLargeBytes / sizeof(float), static_cast<float>(rank.rank()));
  Call call(Operation::all_reduce);
  CallBuilder(call, rank.rank(), size).all_reduce(values, ReduceOp::sum);
  const std::shared_ptr<Completion> completion =
      rank.world().submitter().submit(std::move(call), std::nullopt);
  co_await ended(*completion);
  const int sum = size * (size - 1) / 2;
  EXPECT_EQ(std::ranges::count(values, static_cast<float>(sum)), std::ssize(values));
  co_return true;
}

class Scale : public testing::TestWithParam<int> {};

TEST_P(Scale, EveryCollectiveRuns) {
  const int size = GetParam();
  if (size > 64 && !wants_long_tests()) GTEST_SKIP() << "a long test";
  const int hosts = size / kRanksPerHost;
  const int depth = std::bit_width(static_cast<unsigned>(hosts - 1));
  Job job({.hosts = hosts_of_sizes(std::vector(hosts, kRanksPerHost)),
           .network = NetworkOptions::in_rounds(),
           .tuning = {}});
  Meter meter(job);
  job.form_world();
  meter.print("Start");
  // Only the second run is measured, since the first opens connections.
  const auto measure = [&](std::string_view what, auto program) {
    for (int time = 0; time < 2; ++time) {
      meter.read();
      for (SimRank& rank : job.ranks()) rank.spawn(program(rank));
      EXPECT_TRUE(job.run()) << what;
    }
    return meter.print(what);
  };
  const auto small = [&](Operation operation) {
    const CallPlan plan{.operation = operation, .count = 2, .root = size - 1};
    return measure(str_format("`{}`", name(operation)),
                   [&](SimRank& rank) { return run_and_check(rank, plan); });
  };

  const Cost latency = small(Operation::all_reduce);
  EXPECT_LE(latency.rounds, 2 * depth);
  const Cost bandwidth =
      measure("`all_reduce`, 1 MiB", [&](SimRank& rank) { return sum_ranks(rank, size); });
  EXPECT_LE(bandwidth.host_bytes, 2.1 * kLargeBytes);
  EXPECT_LE(bandwidth.connections, 2 * depth + 2);
  using enum Operation;
  for (const Operation operation :
       {barrier, broadcast, reduce, all_gather, reduce_scatter, gather, scatter, all_to_all}) {
    small(operation);
  }
}

INSTANTIATE_TEST_SUITE_P(Ranks, Scale, testing::Values(16, 64, 128, 1024),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace plait::sim
