// The public API with ranks as threads, so that the sanitizers see the protocols.

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <latch>
#include <numeric>

#include "plait/engine.h"
#include "runtime/one_address.h"
#include "runtime/ranks.h"

namespace plait {
namespace {

using Values = std::vector<int32_t>;

const CallOptions kAsync{.async_op = true};
// Counts for: no data, data in the flag's cache line, one step, and several rounds or parts that
// peers read in place.
constexpr size_t kCounts[] = {0, 2, 1001, 150'001};

Values ramp(size_t count, int32_t start, int32_t step = 1) {
  Values values(count);
  for (size_t i = 0; i < count; ++i) values[i] = start + step * static_cast<int32_t>(i);
  return values;
}

// The sum of ramp(count, salt + rank) over a group.
Values ramp_sum(const Group& group, size_t count, int32_t salt = 0) {
  const int n = group.size();
  return ramp(count, n * salt + n * (n - 1) / 2, n);
}

void expect_sum(const Group& group, size_t count, int32_t salt, const CallOptions& options = {}) {
  Values values = ramp(count, salt + group.rank());
  group.all_reduce(values, ReduceOp::sum, options).wait();
  EXPECT_TRUE(values == ramp_sum(group, count, salt)) << count << " elements";
}

std::vector<Rank> everybody(const Group& group) { return ramp(group.size(), 0); }

// Makes calls until one throws, as one must once the group is closed or broken.
void call_until_broken(const Group& group, const std::function<void()>& call) {
  try {
    while (true) call();
  } catch (const PeerError&) {
    EXPECT_NE(group.error(), nullptr);
  } catch (const CancelledError&) {
    EXPECT_NE(group.error(), nullptr);
  }
}

class Calls : public testing::Test {
  OneAddress one_address_;
};

TEST_F(Calls, EveryCollectiveBlockingAndNot) {
  run_ranks(3, [](const Context& context) {
    const Group& world = context.world();
    const Rank self = world.rank();
    for (const size_t count : kCounts) {
      const auto n = static_cast<int32_t>(count);
      for (const CallOptions& options : {CallOptions{}, kAsync}) {
        expect_sum(world, count, 7, options);
        Values own = ramp(count, self);
        world.reduce(own, 1, ReduceOp::sum, options).wait();
        world.broadcast(own, 1, options).wait();
        EXPECT_TRUE(own == ramp_sum(world, count));

        own = ramp(count, self * n);
        Values all(3 * count);
        world.all_gather(all, own, options).wait();
        EXPECT_TRUE(all == ramp(3 * count, 0));
        Values part(count);
        world.reduce_scatter(part, all, ReduceOp::sum, options).wait();
        EXPECT_TRUE(part == ramp(count, 3 * self * n, 3));
        Values turned(3 * count);
        world.all_to_all(turned, all, options).wait();
        EXPECT_TRUE(std::equal(own.begin(), own.end(), turned.end() - n));
        world.gather(self == 2 ? Parts(turned) : Parts(), own, 2, options).wait();
        world.scatter(part, self == 2 ? Parts(turned) : Parts(), 2, options).wait();
        EXPECT_TRUE(part == own);
        world.barrier(options).wait();
      }
    }
  });
}

TEST_F(Calls, SharedArraysAreReducedInPlace) {
  const int reused_before = OneAddress::reused();
  run_ranks(3, [](const Context& context) {
    constexpr size_t kCount = 200'003;
    const Array array = context.empty({kCount}, DataType::int32);
    const std::span values(static_cast<int32_t*>(array.data()), kCount);
    for (int round = 0; round < 4; ++round) {
      std::iota(values.begin(), values.end(), round + context.world().rank());
      context.world().all_reduce(array, ReduceOp::sum, {.async_op = round % 2 == 1}).wait();
      EXPECT_TRUE(std::ranges::equal(values, ramp_sum(context.world(), kCount, round)));
    }
  });
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only read.
  const bool shares_memory = std::getenv("PLAIT_SHM") == nullptr;
  EXPECT_EQ(OneAddress::reused() > reused_before, OneAddress::supported() && shares_memory);
}

TEST_F(Calls, ThreadsShareOneGroup) {
  run_ranks(2, [](const Context& context) {
    // The calls are all alike, so that any order pairs them rightly.
    on_threads(3, [&](int thread) {
      for (int i = 0; i < 60; ++i) {
        expect_sum(context.world(), 300, 0, {.async_op = (i + thread) % 3 == 0});
      }
    });
    EXPECT_EQ(context.world().sequence_number(), 180);
  });
}

TEST_F(Calls, ThreadsUseTheirOwnGroupsKeysAndTags) {
  run_ranks(3, [](const Context& context) {
    const Group& world = context.world();
    on_threads(3, [&](int thread) {
      const std::string name = std::to_string(thread);
      const Group own = world.subgroup(everybody(world), {.name = name});
      for (int i = 0; i < 12; ++i) {
        const size_t count = kCounts[i == 11 ? 3 : i % 3];
        expect_sum(own, count, thread);
        expect_sum(world, count, thread, {.async_op = i % 2 == 0, .key = name});
        const Values sent = ramp(count, world.rank() + i);
        Values received(count);
        const Work sending = world.send(sent, (world.rank() + 1) % 3, thread, kAsync);
        const Rank source = world.recv(received, kAnySource, thread).source().value();
        sending.wait();
        EXPECT_EQ(source, (world.rank() + 2) % 3);
        EXPECT_TRUE(received == ramp(count, source + i));
      }
    });
    world.barrier();
  });
}

TEST_F(Calls, AMismatchLeavesTheGroupUsable) {
  run_ranks(3, [](const Context& context) {
    const Group& world = context.world();
    for (const CallOptions& options : {CallOptions{}, kAsync, CallOptions{.key = "k"}}) {
      Values values(world.rank() == 1 ? 100'000 : 4, 1);
      EXPECT_THROW(world.all_reduce(values, ReduceOp::sum, options).wait(), MismatchError);
      EXPECT_EQ(std::ranges::count(values, 1), std::ssize(values));
      expect_sum(world, 10, 0, options);
    }
  });
}

TEST_F(Calls, ProgressWithoutAWaiterAndCallBackOnce) {
  run_ranks(2, [](const Context& context) {
    constexpr int kCalls = 40;
    std::vector<Values> arrays(kCalls, ramp(500, context.world().rank()));
    std::vector<int> callbacks(kCalls);
    std::latch all_called(kCalls);
    for (int i = 0; i < kCalls; ++i) {
      context.world().all_reduce(arrays[i], ReduceOp::sum, kAsync).then([&, i](const auto& error) {
        EXPECT_EQ(error, nullptr);
        EXPECT_TRUE(arrays[i] == ramp_sum(context.world(), 500));
        ++callbacks[i];
        all_called.count_down();
      });
    }
    all_called.wait();
    context.close();  // Ends the callback thread, which may still be in the latch.
    EXPECT_EQ(callbacks, std::vector<int>(kCalls, 1));
  });
}

// Rank 1 sends only once rank 0 has attached `callback`, so that it runs on the callback thread.
void call_back_later(const Group& world, std::function<void()> callback) {
  const auto received = std::make_shared<Values>(1);
  world.recv(Array(*received).set_owner(received), 1, 0, kAsync)
      .then([callback = std::move(callback)](const std::exception_ptr& error) {
        EXPECT_EQ(error, nullptr);
        callback();
      });
}

void release_the_callback(const Group& world) {
  const Values one(1);
  world.send(one, 0);
}

TEST_F(Calls, ACallbackMayBlockInCalls) {
  run_ranks(2, [](const Context& context) {
    const Group& world = context.world();
    std::promise<void> called;
    const auto calls = [&] {
      expect_sum(world, 5000, 1);
      expect_sum(world.subgroup({1, 0}), 3, 2, kAsync);
      called.set_value();
    };
    if (world.rank() == 0) call_back_later(world, calls);
    world.barrier();
    if (world.rank() == 1) {
      release_the_callback(world);
      calls();
    }
    called.get_future().wait();
    context.close();
  });
}

TEST_F(Calls, ARankThatIsDoneFailsNobody) {
  for (int round = 0; round < 12; ++round) {
    run_ranks(3, [round](const Context& context) {
      const std::string_view key = round % 3 == 2 ? "last" : "";
      expect_sum(context.world(), kCounts[round % 4], 0, {.async_op = round % 3 == 1, .key = key});
    });
  }
}

TEST_F(Calls, ClosingLetsPendingCollectivesFinish) {
  run_ranks(2, [](const Context& context) {
    Values values = ramp(1000, context.world().rank());
    const Work work = context.world().all_reduce(values, ReduceOp::sum, kAsync);
    // A close waits only so long, so the peer's call must be on its way.
    const Values one(1);
    Values other(1);
    const Work sending = context.world().send(one, 1 - context.world().rank(), 0, kAsync);
    context.world().recv(other);
    context.close();
    EXPECT_TRUE(work.is_completed());
    EXPECT_EQ(work.error(), nullptr);
    EXPECT_TRUE(values == ramp_sum(context.world(), 1000));
  });
}

TEST(Ending, ClosingEndsTheCallsOfOtherThreads) {
  for (int round = 0; round < 9; ++round) {
    run_ranks(2, [round](const Context& context) {
      const Group& world = context.world();
      std::latch under_way(3);
      on_threads(5, [&](int thread) {
        if (thread >= 3) {
          under_way.wait();
          if (world.rank() != 0) return;
          if (round % 3 == 0) return context.close();
          return round % 3 == 1 ? world.close() : world.abort();
        }
        int calls = 0;
        call_until_broken(world, [&] {
          if (++calls == 3) under_way.count_down();
          expect_sum(world, 2000, 0, {.async_op = thread == 1, .key = thread == 2 ? "key" : ""});
        });
        if (calls < 3) under_way.count_down();
      });
    });
  }
}

TEST(Ending, AClosedContextRefusesEverything) {
  run_ranks(2, [](const Context& context) {
    const Group& world = context.world();
    const Array shared = context.empty({4}, DataType::int32);
    Values values(4);
    const Work pending = world.recv(values, world.rank(), 0, kAsync);
    context.close();
    context.close();
    EXPECT_THROW(pending.wait(), CancelledError);
    for (const bool async_op : {false, true}) {
      EXPECT_THROW(world.barrier({.async_op = async_op}).wait(), CancelledError);
      EXPECT_THROW(world.barrier({.async_op = async_op, .key = "k"}).wait(), CancelledError);
      EXPECT_THROW(world.send(values, 0, 0, {.async_op = async_op}).wait(), CancelledError);
    }
    EXPECT_THROW(world.subgroup({0, 1}), CancelledError);
    EXPECT_THROW(world.shrink(), CancelledError);
    EXPECT_THROW(context.empty({1}, DataType::int32), CancelledError);
    *static_cast<int32_t*>(shared.data()) = 1;
  });
}

size_t count_entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

// Checks that all threads and descriptors of the jobs in a test go away, however late.
class LastHandle : public testing::Test {
 protected:
  LastHandle() {
    run_ranks(2, [](const Context&) {});  // Libraries start helpers that stay.
    threads_ = count_entries("/proc/self/task");
    descriptors_ = count_entries("/proc/self/fd");
  }
  ~LastHandle() override {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
    while (count_entries("/proc/self/task") > threads_ &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    EXPECT_LE(count_entries("/proc/self/task"), threads_);
    EXPECT_LE(count_entries("/proc/self/fd"), descriptors_);
  }

  // Rank 0 hands its context to `leave`, and drops it. Only then rank 1 sends, and waits until it
  // hears that rank 0 has gone.
  static void run(const std::function<void(const Context&)>& leave) {
    std::latch dropped(1);
    run_ranks(2, [&](Context context) {
      if (context.world().rank() == 0) {
        leave(Context(std::move(context)));
        return dropped.count_down();
      }
      dropped.wait();
      release_the_callback(context.world());
      EXPECT_THROW(context.world().barrier(), PeerError);
    });
  }

 private:
  size_t threads_;
  size_t descriptors_;
};

TEST_F(LastHandle, IsDroppedByACallback) {
  run([](const Context& context) { call_back_later(context.world(), [context] {}); });
}

TEST_F(LastHandle, IsClosedByACallback) {
  run([](const Context& context) {
    call_back_later(context.world(), [context] { context.close(); });
  });
}

TEST_F(LastHandle, IsDroppedWithAnArraysOwner) {
  run([](const Context& context) {
    const auto owner = std::make_shared<std::pair<Values, Context>>(Values(1), context);
    context.world().recv(Array(owner->first).set_owner(owner), 1, 0, kAsync);
  });
}

TEST_F(LastHandle, IsAWork) {
  run_ranks(2, [](Context context) {
    Values values = ramp(100, context.world().rank());
    const Work work = Context(std::move(context)).world().all_reduce(values, ReduceOp::sum, kAsync);
    work.wait();
    EXPECT_TRUE(values == ramp(100, 1, 2));
  });
}

TEST_F(LastHandle, IgnoresAnInterruptWhileItsEngineIsBusy) {
  static thread_local bool interrupted = false;
  const ContextOptions options{.check_interrupt = [] {
    if (interrupted) throw Error("interrupted");
  }};
  bool ran = false;
  const auto body = [&](const Context& context) {
    context.engine().submit({.run = [&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(120));  // Two ticks of a wait.
      ran = true;
    }});
    interrupted = true;
  };
  run_ranks(1, body, options);
  EXPECT_TRUE(ran);
}

TEST(Faults, SurvivorsShrinkAfterARankLeavesInTheMiddle) {
  for (Rank leaver = 0; leaver < 3; ++leaver) {
    run_ranks(3, [leaver](const Context& context) {
      const Group& world = context.world();
      const Array shared = context.empty({100'000}, DataType::int32);
      if (world.rank() == leaver) {
        world.all_reduce(shared, ReduceOp::max);
        return world.all_reduce(shared, ReduceOp::max, kAsync).cancel();
      }
      call_until_broken(world, [&] { world.all_reduce(shared, ReduceOp::max); });
      const Group survivors = world.shrink();
      EXPECT_EQ(survivors.size(), 2);
      expect_sum(survivors, 1000, 0);
    });
  }
}

TEST(Faults, ATimeoutNamesTheLateRank) {
  for (const bool async_op : {false, true}) {
    std::latch timed_out(1);
    run_ranks(2, [&](const Context& context) {
      if (context.world().rank() == 1) return timed_out.wait();
      try {
        context.world().barrier({.async_op = async_op, .timeout = Seconds(0.3)}).wait();
        ADD_FAILURE() << "the barrier returned";
      } catch (const TimeoutError& error) {
        EXPECT_EQ(error.ranks(), std::vector<Rank>{1});
      }
      timed_out.count_down();
    });
  }
}

TEST(Faults, AnInterruptEndsAnyWait) {
  struct Interrupt {};
  static thread_local bool interrupted = false;
  const ContextOptions options{.check_interrupt = [] {
    if (interrupted) throw Interrupt();
  }};
  const std::function<void(const Group&)> waits[] = {
      [](const Group& group) { group.barrier(); },
      [](const Group& group) { group.barrier(kAsync).wait(); },
      [](const Group& group) { group.recv(Array(), 1); },
      [](const Group& group) { group.subgroup({0, 1}); }};
  for (const auto& wait : waits) {
    std::latch ended(1);
    const auto body = [&](const Context& context) {
      if (context.world().rank() == 1) return ended.wait();
      interrupted = true;
      EXPECT_THROW(wait(context.world()), Interrupt);
      interrupted = false;
      ended.count_down();
    };
    run_ranks(2, body, options);
  }
}

}  // namespace
}  // namespace plait
