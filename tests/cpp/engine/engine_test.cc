#include <optional>

#include "engine/fixture.h"

namespace plait {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST_F(EngineTest, StartBodiesRunOnTheThreadThatMakesThemReady) {
  ASSERT_TRUE(threads_become(0));
  Done first;
  std::thread::id ran_on;
  engine.submit({.stream = stream, .start = keep(first)});
  engine.submit({.stream = stream, .start = [&](const Done& done) {
                   ran_on = std::this_thread::get_id();
                   done();
                 }});
  EXPECT_FALSE(stream.idle());
  std::thread([&] {
    first();
    EXPECT_EQ(ran_on, std::this_thread::get_id());
  }).join();
  EXPECT_TRUE(stream.idle());
  EXPECT_EQ(plait_threads(), 0);
}

TEST_F(EngineTest, ALongQueueThatEndsInlineKeepsTheStackFlat) {
  Done first;
  engine.submit({.stream = stream, .start = keep(first)});
  std::vector<const void*> frames;
  const auto note_frame = [&](const Done& done) {
    frames.push_back(__builtin_frame_address(0));
    done();
  };
  for (int i = 0; i < 20'000; ++i) {
    engine.submit({.stream = stream, .start = note_frame, .unthrottled = true});
  }
  first();
  ASSERT_EQ(frames.size(), 20'000U);
  EXPECT_EQ(frames.front(), frames.back());
}

TEST_F(EngineTest, OnlyTheFirstDoneCounts) {
  Done first, second;
  engine.submit({.stream = stream, .start = keep(first)});
  first();
  engine.submit({.stream = stream, .start = keep(second)});
  first(std::make_exception_ptr(Error("late")));
  EXPECT_FALSE(stream.idle());
  second();
  EXPECT_NO_THROW(engine.wait());
}

TEST_F(EngineTest, ReadsRunTogetherAndAWriteWaitsForThem) {
  const std::vector<float> weights(8);
  Done left, right;
  int writes = 0;
  engine.submit({.reads = {weights}, .start = keep(left)});
  engine.submit({.reads = {Array(weights)}, .start = keep(right)});
  engine.submit({.writes = {&weights[7]}, .start = count_in(writes)});
  right();
  EXPECT_EQ(writes, 0);
  left();
  EXPECT_EQ(writes, 1);
}

TEST(MemoryRange, SpansAStridedArray) {
  std::array<float, 24> values{};
  const std::array<int64_t, 2> shape{3, 2};
  const std::array<int64_t, 2> strides_bytes{-32, 8};
  const MemoryRange range = Array(&values[17], DataType::float32, shape, strides_bytes);
  EXPECT_EQ(range.begin, MemoryRange(&values[1]).begin);
  EXPECT_EQ(range.end, MemoryRange(&values[19]).end);
}

TEST(Label, IsCutBetweenCharacters) {
  EXPECT_EQ(Label(std::string(62, 'a') + "é").view(), std::string(62, 'a'));
  EXPECT_EQ(Label("all_reduce").view(), "all_reduce");
}

TEST_F(EngineTest, HoldsLargeAndMoveOnlyBodies) {
  const auto sum = std::make_shared<int>(0);
  const std::array<int, 100> large{5};
  engine.submit({.stream = stream, .run = [sum, large] { *sum += large[0]; }});
  engine.submit({.stream = stream, .run = [sum, two = std::make_unique<int>(2)] { *sum += *two; }});
  engine.wait();
  EXPECT_EQ(*sum, 7);
  EXPECT_EQ(sum.use_count(), 1);
}

TEST_F(EngineTest, AnEnteredStreamQueuesUntilItIsLeft) {
  int started = 0;
  ASSERT_TRUE(stream.try_enter());
  EXPECT_FALSE(stream.try_enter());
  EXPECT_FALSE(stream.idle());
  engine.submit({.stream = stream, .start = count_in(started)});
  EXPECT_THAT(engine.stall_report(), HasSubstr("waits for the thread that entered"));
  EXPECT_EQ(started, 0);
  stream.leave();
  EXPECT_EQ(started, 1);
  EXPECT_TRUE(stream.idle());
  EXPECT_THROW(stream.leave(), ArgumentError);
}

TEST_F(EngineTest, EnteringExcludesInstructionsAndOtherThreads) {
  int count = 0;
  const auto hammer = [&] {
    for (int i = 0; i < 20'000; ++i) {
      if (i % 64 == 0) {
        engine.submit({.stream = stream, .run = [&] { ++count; }});
      } else if (stream.try_enter()) {
        ++count;
        stream.leave();
      } else {
        engine.submit({.stream = stream, .start = count_in(count)});
      }
    }
  };
  std::thread other(hammer);
  hammer();
  other.join();
  engine.wait();
  EXPECT_EQ(count, 40'000);
}

TEST_F(EngineTest, BlockedBodiesHoldUpNoOtherStream) {
  Gate gate;
  for (int i = 0; i < 6; ++i) {
    engine.submit({.stream = engine.make_stream("blocked"), .run = [&] { gate.pass(); }});
  }
  engine.submit({.stream = stream, .run = [&] { gate.open(); }});
  engine.wait();
  EXPECT_TRUE(gate.is_open());
}

TEST_F(EngineTest, AConcurrentStreamRunsAsManyBodiesAsThePoolHasThreads) {
  Gate gate;
  std::atomic<int> running = 0;
  const auto block = [&] {
    ++running;
    gate.pass();
  };
  for (int i = 0; i < 5; ++i) engine.submit({.run = block});
  EXPECT_TRUE(eventually([&] { return running == 2; }));
  EXPECT_THROW(engine.wait(Seconds(0.02)), TimeoutError);
  EXPECT_EQ(running, 2);
  gate.open();
  engine.wait();
}

TEST_F(EngineTest, AFailureSkipsOnlyWhatUsesItsResult) {
  const int input = 0, output = 0, derived = 0;
  int ran = 0, skipped = 0;
  const auto skip = [&] { ++skipped; };
  Done failing;
  engine.submit({.name = "load",
                 .stream = stream,
                 .reads = {&input},
                 .writes = {&output},
                 .start = keep(failing)});
  engine.submit(
      {.reads = {&output}, .writes = {&derived}, .start = count_in(ran), .skipped = skip});
  engine.submit({.stream = stream, .start = count_in(ran)});
  engine.submit({.writes = {&input}, .start = count_in(ran)});
  failing(std::make_exception_ptr(PeerError("rank 3 died")));
  engine.submit({.reads = {&derived}, .start = count_in(ran), .skipped = skip});
  EXPECT_EQ(ran, 2);
  EXPECT_EQ(skipped, 2);
  try {
    engine.wait();
    FAIL() << "no error";
  } catch (const InstructionError& error) {
    EXPECT_STREQ(error.what(),
                 "plait: instruction #1 \"load\" on stream \"main\" failed "
                 "(1 failed and 2 skipped in all): rank 3 died");
    EXPECT_THROW(std::rethrow_exception(error.cause()), PeerError);
  }
  engine.submit({.reads = {&derived}, .start = count_in(ran)});
  engine.wait();
  EXPECT_EQ(ran, 3);
}

TEST_F(EngineTest, AStartBodyFailsByThrowing) {
  engine.submit({.stream = stream, .start = [](const Done&) { throw Error("no route"); }});
  EXPECT_TRUE(stream.idle());
  EXPECT_THAT([&] { engine.wait(); }, ThrowsMessage<InstructionError>(HasSubstr("no route")));
}

TEST_F(EngineTest, ACallbackCanFollowAllEarlierInstructions) {
  Done first, second, later;
  int called = 0;
  engine.submit({.stream = stream, .start = keep(first)});
  engine.submit({.start = keep(second)});
  engine.submit_after_all({.start = count_in(called)});
  engine.submit({.start = keep(later)});
  second(std::make_exception_ptr(Error("unrelated")));
  EXPECT_EQ(called, 0);
  first();
  EXPECT_EQ(called, 1);
  later();
  engine.submit_after_all({.start = count_in(called)});
  EXPECT_EQ(called, 2);
}

TEST_F(EngineTest, ATimeoutSaysWhatBlocksWhatAndChangesNothing) {
  const int gradient = 0;
  Done exchange;
  int ran = 0;
  engine.submit({.name = "sum", .stream = stream, .writes = {&gradient}, .start = keep(exchange)});
  engine.submit({.name = "step", .reads = {&gradient}, .start = count_in(ran)});
  engine.submit({.name = "barrier", .stream = stream, .start = count_in(ran)});
  EXPECT_THAT(
      [&] { engine.wait(Seconds(0.001)); },
      ThrowsMessage<TimeoutError>(
          AllOf(HasSubstr(R"(#1 "sum" on stream "main" has started and not ended)"),
                HasSubstr(R"("step" on stream "default" waits for memory used by instruction #1)"),
                HasSubstr(R"("barrier" on stream "main" is queued behind instruction #1)"))));
  exchange();
  engine.wait(Seconds(0));
  EXPECT_EQ(ran, 2);
  EXPECT_EQ(engine.stall_report(), "");
}

TEST_F(EngineTest, ALongWaitWarnsAndIgnoresLaterInstructions) {
  Done earlier, later;
  std::optional<Engine> waited;
  int ticks = 0;
  const auto meanwhile = [&] {
    if (++ticks != 2) return;  // The first is followed by the warning.
    waited->submit({.start = keep(later)});
    earlier();
  };
  waited.emplace(pool, EngineOptions{.stall_warning = Seconds(0), .check_interrupt = meanwhile});
  waited->submit({.name = "slow", .start = keep(earlier)});
  testing::internal::CaptureStderr();
  waited->wait();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("\"slow\""));
  EXPECT_THAT(waited->stall_report(), HasSubstr("#2"));
}

TEST_F(EngineTest, WaterMarksHoldBackOnlyTheFullStream) {
  struct Interrupt : std::exception {};
  Engine small(pool,
               {.high_water = 4, .low_water = 2, .check_interrupt = [] { throw Interrupt(); }});
  const Stream full = small.make_stream("full");
  Done head;
  const auto submit = [&] { small.submit({.stream = full, .start = keep(head)}); };
  const auto end_head = [&] { std::exchange(head, {})(); };
  for (int i = 0; i < 4; ++i) submit();
  EXPECT_THROW(submit(), Interrupt);
  EXPECT_THROW(small.wait(), Interrupt);

  small.submit({.stream = full, .start = keep(head), .unthrottled = true});
  small.submit({.start = [&](const Done& done) {
    submit();
    done();
  }});
  for (int unfinished = 6; unfinished > 3; --unfinished) end_head();
  EXPECT_THROW(submit(), Interrupt);
  end_head();
  EXPECT_NO_THROW(submit());
}

TEST_F(EngineTest, RefusesMistakes) {
  Engine other(pool);
  int ran = 0;
  std::array<Instruction, 2> list{Instruction{.start = count_in(ran)}, Instruction{.name = "idle"}};
  EXPECT_THAT([&] { engine.submit(list); }, ThrowsMessage<ArgumentError>(HasSubstr("\"idle\"")));
  EXPECT_EQ(ran, 0);
  EXPECT_THROW(engine.submit({.run = std::function<void()>()}), ArgumentError);
  EXPECT_THROW(engine.submit({.run = [] {}, .start = count_in(ran)}), ArgumentError);
  EXPECT_THROW(other.submit({.stream = stream, .run = [] {}}), ArgumentError);
  EXPECT_THROW(Stream().idle(), ArgumentError);
  EXPECT_THROW(Engine(pool, {.high_water = 4, .low_water = 4}).wait(), ArgumentError);
  engine.submit({.run = [&] { engine.wait(); }});
  EXPECT_THAT([&] { engine.wait(); }, ThrowsMessage<InstructionError>(HasSubstr("its own engine")));
}

}  // namespace
}  // namespace plait
