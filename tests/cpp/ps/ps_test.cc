// Runs the parameter server's jobs in C++, so that the sanitizers see them. tests/python/ps covers
// their behaviour in full.

#include "plait/ps.h"

#include <gmock/gmock.h>

#include "runtime/ranks.h"
#include "tables.h"

namespace plait::ps {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

using Ps = FolderTest;

TEST_F(Ps, WorkersTrainSaveAndLoadInEveryModeAndLayout) {
  on_ranks(3, [&](const Group& world) {
    for (const JobOptions& options : std::vector<JobOptions>{
             {.servers = 1},
             {.servers = 2, .workers = 1, .layout = Layout::interleaved, .mode = Mode::async},
             {.layout = Layout::colocated},
             {.layout = Layout::colocated, .mode = Mode::stale}}) {
      const Job job(world, options);
      if (!job.is_worker()) continue;  // Closing serves.
      const Table table = job.table("items", counter(128));
      std::vector<Key> keys = first_keys(1500);
      const std::vector<float> gradients(keys.size() * 128, 3);
      const Prefetch upcoming = table.prefetch(keys);
      for (int step = 0; step < 2; ++step) {
        table.push(keys, gradients);
        table.push(keys, gradients);
        job.step();
        job.save(folder, {.delta = step > 0});
      }
      const float expected = -12.0F * (options.mode == Mode::sync ? 1 : job.num_workers());
      EXPECT_EQ(table.evict({.min_count = 100}), keys.size());
      job.load(folder);
      EXPECT_THAT(floats_of(upcoming.wait()), Each(expected));
      EXPECT_THAT([&] { table.push(keys, std::span(gradients).subspan(1)); },
                  ThrowsMessage<ArgumentError>(HasSubstr("need 192000 gradient values")));
    }
  });
}

TEST_F(Ps, AnExceptionAbortsTheJob) {
  on_ranks(2, [](const Group& world) {
    const auto run = [&] {
      const Job job(world);
      job.barrier();
      if (job.is_worker()) throw Error("the program failed");
      job.serve();
    };
    EXPECT_THAT(run, ThrowsMessage<Error>(HasSubstr(world.rank() == 0 ? "aborted" : "program")));
  });
}

}  // namespace
}  // namespace plait::ps
