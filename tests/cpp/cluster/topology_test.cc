#include "cluster/topology.h"

#include "cluster/fixture.h"

namespace plait::cluster_test {
namespace {

TEST(Topology, NumbersHostsByTheirLowestIndex) {
  const Topology topology(std::vector<uint64_t>{9, 4, 9, 7, 4}, 4);
  ASSERT_EQ(topology.host_count(), 3);
  EXPECT_EQ(topology.members(0), (Ranks{0, 2}));
  EXPECT_EQ(topology.own_host(), 1);
  EXPECT_EQ(topology.local_members(), (Ranks{1, 4}));
  EXPECT_EQ(topology.local_index(4), 1);
  EXPECT_EQ(topology.leader(2), 3);
}

TEST(Topology, AHostsGatewayLeadsItInTheJob) {
  std::vector<Process> processes;
  for (const uint64_t host : {0, 1, 1, 1})
    processes.push_back(process_of(processes.size(), 4, host));
  processes[1].relayed = processes[3].relayed = true;
  const Topology topology = Topology::of_job(processes, 0);
  EXPECT_EQ(topology.members(1), (Ranks{2, 1, 3}));
  EXPECT_EQ(topology.first_among(1, Ranks{1, 2}), 2);
  EXPECT_EQ(topology.first_among(1, Ranks{0, 3, 1}), 1);
}

TEST(Topology, OfAGroupHoldsMembersAndNotRanks) {
  const std::vector processes{process_of(0, 3, 5), process_of(1, 3, 6), process_of(2, 3, 6)};
  const Topology topology = Topology::of_group(processes, Ranks{2, 0, 1}, 1);
  EXPECT_EQ(topology.members(0), (Ranks{0, 2}));
  EXPECT_EQ(topology.local_members(), Ranks{1});
}

}  // namespace
}  // namespace plait::cluster_test
