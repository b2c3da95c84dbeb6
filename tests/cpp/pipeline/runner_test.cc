// The public API, on real threads and transports.

#include <gmock/gmock.h>

#include <future>
#include <numeric>

#include "plait/pipeline.h"
#include "runtime/ranks.h"

namespace plait::pipeline {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

void idle(Firing& /*firing*/) {}

void pass_on(Firing& firing) { firing.outputs[0] = std::move(firing.inputs[0]); }

template <typename Matcher>
void expect_refused(const Graph& graph, const Matcher& matcher) {
  EXPECT_THAT([&] { graph.check(); }, ThrowsMessage<ArgumentError>(matcher));
}

class Check : public testing::Test {
 protected:
  void path(std::initializer_list<NodeId> nodes, int64_t buffer = 2) {
    for (const NodeId* node = nodes.begin(); node + 1 != nodes.end(); ++node) {
      graph.connect(node[0], node[1], buffer);
    }
  }

  Graph graph;
  NodeId source = graph.source("source", idle);
  NodeId middle = graph.compute("middle", idle);
  NodeId sink = graph.sink("sink", idle);
};

TEST_F(Check, NamesDanglingEnds) {
  expect_refused(Graph(), HasSubstr("no nodes"));
  path({source, sink});
  expect_refused(graph, HasSubstr("the input of node \"middle\" dangles"));
  path({source, middle});
  expect_refused(graph, HasSubstr("the output of node \"middle\" dangles"));
  path({middle, sink});
  graph.check();
  EXPECT_THROW(graph.connect(source, NodeId{3}), ArgumentError);
  path({sink, middle});
  expect_refused(graph, HasSubstr("\"sink\" -> \"middle\" dangles"));
  graph.sink("sink", idle);
  expect_refused(graph, HasSubstr("two nodes are named \"sink\""));
}

TEST_F(Check, NamesRatesThatDoNotMatch) {
  path({source, middle, sink});
  path({source, graph.amplifier("fours", 4, idle), sink}, 4);
  expect_refused(graph, HasSubstr("at node \"sink\": \"middle\" fires once a micro-batch, but "
                                  "\"fours\" once in 4 micro-batches"));
}

TEST_F(Check, NamesBuffersThatMustDeadlock) {
  path({source, middle, graph.amplifier("fours", 4, idle), sink}, 3);
  expect_refused(graph,
                 AllOf(HasSubstr("\"middle\" waits for room in its buffer of 3 to \"fours\""),
                       HasSubstr("\"fours\" waits for 4 messages from \"middle\"")));
}

TEST_F(Check, NamesACycleWithoutALoop) {
  path({source, middle, graph.compute("back", idle), middle, sink});
  expect_refused(graph, AllOf(HasSubstr("\"middle\" -> \"back\""), HasSubstr("must deadlock")));
}

TEST_F(Check, NamesMalformedLoops) {
  const NodeId loop = graph.loop("loop", idle);
  path({source, loop, middle, loop});
  path({source, sink});
  expect_refused(graph, HasSubstr("the exit of loop \"loop\" dangles"));
  path({loop, sink});
  graph.check();
  const Graph sound = graph;
  path({middle, sink});
  expect_refused(graph, HasSubstr("rates do not match on the edge \"middle\" -> \"sink\""));
  graph = sound;
  path({source, loop});
  expect_refused(graph, HasSubstr("but has 2 and 1"));
  graph = sound;
  path({middle, graph.loop("inner", idle), middle});
  expect_refused(graph, HasSubstr("\"inner\" is in the body of loop \"loop\""));
}

TEST(Runner, ThreadsHandOverPointers) {
  on_ranks(1, [](const Group& world) {
    std::vector<int> numbers(2000);
    std::vector<const void*> seen;
    Graph graph;
    NodeId last = graph.source("source", [&](Firing& firing) {
      firing.outputs[0].arrays.emplace_back(&numbers[firing.microbatch], 1, DataType::int32);
    });
    for (int thread = 1; thread <= 3; ++thread) {
      const auto count = [](Firing& firing) {
        ++*static_cast<int*>(firing.inputs[0].arrays[0].data());
        pass_on(firing);
      };
      const NodeId next = graph.compute(std::to_string(thread), count, {.thread = thread});
      graph.connect(std::exchange(last, next), next, thread);
    }
    const auto record = [&](Firing& firing) { seen.push_back(firing.inputs[0].arrays[0].data()); };
    graph.connect(last, graph.sink("sink", record));

    const Runner runner(graph, world);
    runner.step(0);
    runner.step(numbers.size());
    EXPECT_THAT(numbers, testing::Each(3));
    ASSERT_EQ(seen.size(), numbers.size());
    for (size_t i = 0; i < seen.size(); ++i) EXPECT_EQ(seen[i], &numbers[i]);
  });
}

// Of very different sizes, up to one that takes many fragments.
size_t length_of(const Firing& firing) { return size_t{1} << (firing.microbatch * 5 % 19); }

void make_numbers(Firing& firing) {
  const auto numbers = std::make_shared<std::vector<int>>(length_of(firing));
  std::iota(numbers->begin(), numbers->end(), static_cast<int>(firing.step));
  firing.outputs[0].arrays.push_back(Array(*numbers).set_owner(numbers));
}

TEST(Runner, RanksAndThreadsGoOnAfterFailedSteps) {
  on_ranks(3, [](const Group& world) {
    int checked = 0;
    const auto relay = [](Firing& firing) {
      pass_on(firing);
      if (firing.microbatch != 5) return;
      if (firing.step == 1) throw std::runtime_error("planned");
      if (firing.step == 2) firing.outputs[0].object = std::make_shared<int>();
      if (firing.step == 3) firing.outputs[0].arrays[0] = Array(nullptr, DataType::int32, {{1}});
    };
    const auto check = [&](Firing& firing) {
      const Array& array = firing.inputs[0].arrays.at(0);
      ASSERT_EQ(array.count(), length_of(firing));
      EXPECT_EQ(array.type(), DataType::int32);
      EXPECT_EQ(static_cast<int*>(array.data())[array.count() - 1],
                array.count() - 1 + firing.step);
      ++checked;
    };
    Graph graph;
    const NodeId middle = graph.compute("relay", relay, {.rank = 1, .thread = 1});
    graph.connect(graph.source("source", make_numbers), middle);
    graph.connect(middle, graph.sink("sink", check, {.rank = 2}), kWholeStep);

    const Runner runner(graph, world);
    runner.step(20);
    try {
      runner.step(20);
      ADD_FAILURE() << "the step did not fail";
    } catch (const NodeError& error) {
      EXPECT_EQ(error.node(), "relay");
      EXPECT_THAT(error.ranks(), testing::ElementsAre(1));
    }
    EXPECT_THAT([&] { runner.step(20); }, ThrowsMessage<NodeError>(HasSubstr("cannot leave")));
    EXPECT_THAT([&] { runner.step(20); }, ThrowsMessage<NodeError>(HasSubstr("an array is null")));
    checked = 0;
    runner.step(world.rank() == 0 ? std::optional(20) : std::nullopt);
    EXPECT_EQ(checked, world.rank() == 2 ? 20 : 0);
  });
}

TEST(Runner, AMessageFromAnotherThreadIsTakenByPriority) {
  on_ranks(1, [](const Group& world) {
    std::promise<void> may_send;
    std::promise<void> has_sent;
    std::string order;
    const auto send = [&](Firing& firing) {
      if (firing.microbatch == 0) may_send.get_future().wait();
      if (firing.microbatch == 1) has_sent.set_value();
    };
    const auto busy = [&](Firing& firing) {
      order += 'b';
      if (firing.microbatch != 2) return;
      may_send.set_value();
      has_sent.get_future().wait();
    };
    Graph graph;
    graph.connect(graph.source("busy", busy), graph.sink("end", idle, {.priority = -1}),
                  kWholeStep);
    graph.connect(graph.source("send", send, {.thread = 1}),
                  graph.sink("urgent", [&](Firing&) { order += 'u'; }, {.priority = 1}));
    Runner(graph, world).step(10);
    EXPECT_THAT(order, testing::StartsWith("bbbu"));
  });
}

TEST(Runner, AProducerMayRunFarAhead) {
  std::promise<void> produced;
  on_ranks(2, [&](const Group& world) {
    constexpr int64_t kCount = 3000;  // Far more bytes than the transport holds.
    const auto produce = [&](Firing& firing) {
      static const std::vector<std::byte> kBytes(1000);
      firing.outputs[0].arrays.assign(22, kBytes);
      if (firing.microbatch == kCount - 1) produced.set_value();
    };
    int64_t consumed = 0;
    const auto consume = [&](Firing& /*firing*/) {
      if (consumed++ == 0) produced.get_future().wait();
    };
    Graph graph;
    const NodeId source = graph.source("source", produce);
    graph.connect(source, graph.sink("sink", consume, {.rank = 1}), kWholeStep);
    Runner(graph, world).step(kCount);
    EXPECT_EQ(consumed, world.rank() * kCount);
  });
}

TEST(Runner, ClosingCancelsAStepOnAllRanks) {
  on_ranks(2, [](const Group& world) {
    std::optional<Runner> runner;
    Graph graph;
    const NodeId sink = graph.sink("sink", [&](Firing&) { runner->close(); }, {1, 1});
    graph.connect(graph.source("source", idle), sink);
    runner.emplace(graph, world);
    for (int step = 0; step < 2; ++step) {
      if (world.rank() == 0) {
        EXPECT_THROW(runner->step(10), PeerError);
      } else {
        EXPECT_THROW(runner->step(10), CancelledError);
      }
    }
  });
}

}  // namespace
}  // namespace plait::pipeline
