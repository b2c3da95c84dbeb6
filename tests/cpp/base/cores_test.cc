#include "base/cores.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>

#include "base/memory_limit.h"

namespace plait {
namespace {

class CpuQuota : public testing::Test {
 protected:
  ~CpuQuota() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text << "\n";
  }

  const std::string root = testing::TempDir() + "plait-cgroup-" + std::to_string(::getpid());
};

TEST_F(CpuQuota, IsAbsentWithoutCgroups) { EXPECT_EQ(cpu_quota(root), std::nullopt); }

TEST_F(CpuQuota, IsTheTightestAlongAVersion2Path) {
  write("/proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
  write("/proc/self/cgroup", "0::/pods/a:b/main");
  write("/sys/fs/cgroup/pods/a:b/main/cpu.max", "max 100000");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("/sys/fs/cgroup/pods/cpu.max", "800000 100000");
  write("/sys/fs/cgroup/pods/a:b/cpu.max", "75000 50000");
  write("/sys/fs/cgroup/other/cpu.max", "1000 100000");
  EXPECT_EQ(cpu_quota(root), 1.5);
}

using MemoryLimits = CpuQuota;

TEST_F(MemoryLimits, AreSharedOnlyWithTheProcessesInEachCgroup) {
  EXPECT_EQ(tightest_memory_limit(std::vector{7, 0}, root).share_bytes(), host_memory_bytes() / 3);
  write("/proc/self/mountinfo", "30 23 0:26 / /cg rw - cgroup2 cgroup2 rw");
  write("/proc/self/cgroup", "0::/job/a");
  write("/proc/7/cgroup", "0::/job/b");
  write("/proc/8/cgroup", "0::/other");
  write("/cg/job/memory.max", "9000");
  write("/cg/job/memory.swap.max", "0");
  write("/cg/job/a/memory.max", "max");
  EXPECT_EQ(tightest_memory_limit({}, root).cgroup, root + "/cg/job");
  write("/cg/job/a/memory.max", "4000");
  write("/cg/job/a/memory.swap.max", "0");
  EXPECT_EQ(tightest_memory_limit(std::vector{7, 8, 0}, root).share_bytes(), 4000);
  EXPECT_EQ(tightest_memory_limit(std::vector{7, 7, 8}, root).share_bytes(), 3000);
}

TEST_F(MemoryLimits, AreReadFromTheVersion1Controller) {
  write("/proc/self/mountinfo", "37 36 0:33 / /cg rw - cgroup cgroup rw,memory");
  write("/proc/self/cgroup", "2:memory:/\n1:cpu:/y");
  write("/proc/7/cgroup", "2:memory:/");
  write("/cg/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(tightest_memory_limit({}, root).cgroup, "");
  write("/cg/memory.limit_in_bytes", "5000");
  write("/cg/memory.memsw.limit_in_bytes", "5000");
  EXPECT_EQ(tightest_memory_limit(std::vector{7}, root).share_bytes(), 2500);
}

TEST_F(CpuQuota, FindsTheVersion1ControllerOfAContainer) {
  write("/proc/self/mountinfo",
        "40 30 0:30 /docker/x /cg/cpuset ro - cgroup cgroup rw,cpuset\n"
        "41 30 0:31 /docker/x /cg/cpu\\040time ro - cgroup cgroup rw,cpu,cpuacct\n"
        "42 30 0:32 / /cg/unified ro - cgroup2 cgroup2 rw");
  write("/proc/self/cgroup", "5:cpuset:/docker/x\n4:cpu,cpuacct:/docker/x/job\n0::/");
  write("/cg/cpu time/cpu.cfs_quota_us", "-1");
  write("/cg/cpu time/cpu.cfs_period_us", "100000");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("/cg/cpu time/job/cpu.cfs_quota_us", "50000");
  write("/cg/cpu time/job/cpu.cfs_period_us", "100000");
  EXPECT_EQ(cpu_quota(root), 0.5);
}

TEST_F(CpuQuota, ReadsAVersion1MountOfTheOwnCgroup) {
  write("/proc/self/mountinfo", "37 36 0:33 /docker/x /cg rw shared:9 - cgroup cgroup rw,cpu");
  write("/proc/self/cgroup", "2:cpu:/docker/x\n1:cpuset:/y");
  write("/cg/cpu.cfs_quota_us", "250000");
  write("/cg/cpu.cfs_period_us", "100000");
  EXPECT_EQ(cpu_quota(root), 2.5);
}

TEST_F(CpuQuota, ReadsTheTopOfANamespaceAndIgnoresNonsense) {
  write("/proc/self/mountinfo", "x - cgroup\n30 23 0:26 / /cg rw - cgroup2 cgroup2 rw");
  write("/proc/self/cgroup", "0::/");
  write("/cg/cpu.max", "200000 100000");
  EXPECT_EQ(cpu_quota(root), 2.0);
  write("/cg/cpu.max", "200000 0");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
}

TEST(AllowedCores, FollowsTheAffinityOfTheThread) {
  const std::vector<int> cores = allowed_cores();
  ASSERT_FALSE(cores.empty());
  EXPECT_TRUE(std::ranges::is_sorted(cores));
  std::thread([&] {
    ASSERT_TRUE(pin_to_core(cores.back()));
    EXPECT_EQ(allowed_cores(), std::vector{cores.back()});
  }).join();
  EXPECT_EQ(allowed_cores(), cores);
}

}  // namespace
}  // namespace plait
