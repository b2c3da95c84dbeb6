// What it costs to explain a mismatch in a large group.

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "collective/call_builder.h"
#include "simulator/job.h"

namespace plait::sim {
namespace {

// Rank r has r + 1 elements, but rank 0 swaps the counts of the last two ranks.
SimRank::Program gather_unevenly(SimRank& rank, int size, std::string& error) {
  std::vector<size_t> counts(size);
  std::iota(counts.begin(), counts.end(), 1);
  if (rank.rank() == 0) std::swap(counts[size - 2], counts[size - 1]);
  std::vector<int32_t> own(rank.rank() + 1);
  std::vector<int32_t> all(size * (size + 1) / 2);
  Call call(Operation::all_gather);
  CallBuilder(call, rank.rank(), size).all_gather(Parts(all, counts), own);
  const std::shared_ptr<Completion> completion =
      rank.world().submitter().submit(std::move(call), std::nullopt);
  co_await ended(*completion);
  error = completion->failure.value().text;
  co_return true;
}

TEST(UnevenParts, AMismatchCostsEachRankBytesInProportionToTheGroup) {
  constexpr int kSize = 64;
  Job job({.hosts = hosts_of_sizes({kSize / 2, kSize / 2}),
           .network = NetworkOptions::in_rounds(),
           .tuning = {}});
  job.form_world();
  const Traffic& traffic = job[0].transport().between_hosts();
  const uint64_t bytes_before = traffic.bytes_sent;
  std::vector<std::string> errors(kSize);
  for (SimRank& rank : job.ranks()) rank.spawn(gather_unevenly(rank, kSize, errors[rank.rank()]));
  ASSERT_TRUE(job.run());

  // Rank 0 sends its half of all that each rank gets. Every count would take 16 * kSize a rank.
  EXPECT_LT(traffic.bytes_sent - bytes_before, kSize / 2 * 200);
  EXPECT_THAT(errors, testing::Each(errors[0]));
  EXPECT_THAT(errors[0],
              testing::EndsWith("rank 15: all_gather(int32[16])\n"
                                "  other calls on 48 more ranks\n"
                                "  rank 62 sends 63 elements to rank 0, which expects 64\n"
                                "  rank 63 sends 64 elements to rank 0, which expects 63"));
}

}  // namespace
}  // namespace plait::sim
