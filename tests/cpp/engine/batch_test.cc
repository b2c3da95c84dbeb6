#include <vector>

#include "engine/fixture.h"

// Workers run short bodies in batches, which follow chains of dependencies. These tests check that
// batching changes neither the order, nor what is skipped, nor what a blocked body delays.

namespace plait {
namespace {

TEST_F(EngineTest, ABlockedBodyHoldsUpNeitherEndOfItsBatch) {
  for (const StreamOrder order : {StreamOrder::ordered, StreamOrder::concurrent}) {
    const Stream batched = engine.make_stream("batched", order);
    Gate before, after;
    const int value = 0;
    std::vector<Instruction> list(500);
    for (Instruction& instruction : list) instruction = {.stream = batched, .run = [] {}};
    list.push_back({.stream = batched, .writes = {&value}, .run = [] {}});
    list.push_back({.stream = batched, .run = [&] {
                      before.pass();
                      after.pass();
                    }});
    list.push_back({.stream = order == StreamOrder::concurrent ? batched : stream,
                    .run = [&] { after.open(); }});
    list.push_back({.stream = stream, .reads = {&value}, .run = [&] { before.open(); }});
    engine.submit(list);
    engine.wait();
  }
}

class ChainTest : public EngineTest, public testing::WithParamInterface<StreamOrder> {
 protected:
  static constexpr int kSteps = 600;
  static constexpr int kSpecialStep = 500;  // By then the batches have their full size.

  std::vector<Instruction> make_chain() {
    const Stream chained = engine.make_stream("chained", GetParam());
    std::vector<Instruction> chain(kSteps);
    for (Instruction& step : chain) {
      step = {.stream = chained,
              .writes = {&ran},
              .run = [this] { ++ran; },
              .skipped = [this] { ++skipped; }};
    }
    return chain;
  }

  std::atomic<int> ran = 0;
  std::atomic<int> skipped = 0;
};

TEST_P(ChainTest, AFailedStepSkipsTheRest) {
  std::vector<Instruction> chain = make_chain();
  chain[kSpecialStep].run = [] { throw Error("as planned"); };
  engine.submit(chain);
  EXPECT_THROW(engine.wait(), InstructionError);
  EXPECT_EQ(ran, kSpecialStep);
  EXPECT_EQ(skipped, kSteps - kSpecialStep - 1);
}

TEST_P(ChainTest, ASkippedStepSkipsTheRest) {
  const int poisoned = 0;
  engine.submit({.writes = {&poisoned}, .start = [](const Done&) { throw Error("as planned"); }});
  std::vector<Instruction> chain = make_chain();
  chain[kSpecialStep].reads = {&poisoned};
  engine.submit(chain);
  EXPECT_THROW(engine.wait(), InstructionError);
  EXPECT_EQ(ran, kSpecialStep);
  EXPECT_EQ(skipped, kSteps - kSpecialStep);
}

TEST_P(ChainTest, ABlockedStepHoldsUpTheRest) {
  Gate gate;
  std::vector<Instruction> chain = make_chain();
  chain[kSpecialStep].run = [&] { gate.pass(); };
  engine.submit(chain);
  EXPECT_TRUE(eventually([&] { return ran == kSpecialStep; }));
  EXPECT_THROW(engine.wait(Seconds(0.02)), TimeoutError);
  EXPECT_EQ(ran, kSpecialStep);
  gate.open();
  engine.wait();
  EXPECT_EQ(ran, kSteps - 1);
}

TEST_P(ChainTest, AStepAlsoWaitsForItsOtherInputs) {
  const int input = 0;
  Done loading;
  engine.submit({.writes = {&input}, .start = keep(loading)});
  std::vector<Instruction> chain = make_chain();
  chain[kSpecialStep].reads = {&input};
  engine.submit(chain);
  EXPECT_TRUE(eventually([&] { return ran >= kSpecialStep; }));
  EXPECT_THROW(engine.wait(Seconds(0.02)), TimeoutError);
  EXPECT_EQ(ran, kSpecialStep);
  loading();
  engine.wait();
  EXPECT_EQ(ran, kSteps);
}

INSTANTIATE_TEST_SUITE_P(Streams, ChainTest,
                         testing::Values(StreamOrder::ordered, StreamOrder::concurrent));

}  // namespace
}  // namespace plait
