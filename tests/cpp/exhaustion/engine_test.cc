#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <new>
#include <stdexcept>

#include "exhaustion/shortage.h"
#include "plait/engine.h"

namespace plait {
namespace {

// Calls `trial`, which must call Shortage::begin() and return Shortage::end(), for each n.
template <typename Trial>
void for_each_allocation(Trial trial) {
  for (const bool lasting : {false, true}) {
    Shortage shortage{Shortage::Resource::memory, lasting};
    while (!testing::Test::HasFailure()) {
      SCOPED_TRACE(shortage);
      if (!trial(shortage)) break;
      ++shortage.nth;
    }
    EXPECT_GT(shortage.nth, 1);
  }
}

TEST(EngineOutOfMemory, SubmitsAllOfABatchOrNone) {
  for_each_allocation([](const Shortage& shortage) {
    Pool pool({.threads = 1});
    Engine engine(pool);
    std::array<int, 4> values{};
    std::array<Instruction, 4> batch;
    for (size_t i = 0; i < batch.size(); ++i) {
      int* const before = &values[i == 0 ? 0 : i - 1];
      batch[i] = {.reads = {before}, .writes = {&values[i]}, .run = [before, own = &values[i]] {
                    *own = *before + 1;
                  }};
    }
    bool submitted = true;
    shortage.begin();
    try {
      engine.submit(batch);
    } catch (const std::bad_alloc&) {
      submitted = false;
    }
    const bool was_short = Shortage::end();
    if (!submitted) {
      engine.wait();
      EXPECT_EQ(values, (std::array{0, 0, 0, 0}));
      engine.submit(batch);
    }
    engine.wait();
    EXPECT_EQ(values, (std::array{1, 2, 3, 4}));
    return was_short;
  });
}

TEST(EngineOutOfMemory, AFailureStillSkipsItsDependantsAndIsRaisedOnce) {
  for_each_allocation([](const Shortage& shortage) {
    Pool pool({.threads = 1});
    Engine engine(pool);
    int value = 0;
    Done done;
    engine.submit({.writes = {&value}, .start = [&](Done token) { done = std::move(token); }});
    const std::exception_ptr error = std::make_exception_ptr(std::runtime_error("on purpose"));
    shortage.begin();
    done(error);
    const bool was_short = Shortage::end();
    engine.submit({.writes = {&value}, .run = [&] { value = 1; }});
    EXPECT_THROW(engine.wait(), InstructionError);
    EXPECT_EQ(value, 0);
    engine.submit({.writes = {&value}, .run = [&] { value = 2; }});
    engine.wait();
    EXPECT_EQ(value, 2);
    return was_short;
  });
}

TEST(PoolOutOfMemory, AFailedTaskIsNeverTakenForASuccess) {
  for_each_allocation([](const Shortage& shortage) {
    Pool pool({.threads = 2});
    bool threw = false;
    shortage.begin();
    try {
      pool.resize(3);
      pool.parallel_for(8, 1, [](size_t, size_t) { throw std::exception(); });
    } catch (const std::exception&) {
      threw = true;
    }
    const bool was_short = Shortage::end();
    EXPECT_TRUE(threw);
    pool.resize(2);
    std::atomic<size_t> items = 0;
    pool.parallel_for(8, 1, [&](size_t begin, size_t end) { items += end - begin; });
    EXPECT_EQ(items, 8);
    return was_short;
  });
}

}  // namespace
}  // namespace plait
