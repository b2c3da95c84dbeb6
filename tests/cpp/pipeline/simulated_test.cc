// Random graphs on the real actors, over simulated ranks and in virtual time.

#include <gmock/gmock.h>

#include <array>
#include <cstring>
#include <deque>
#include <optional>

#include "pipeline/step_protocol.h"

#include "random_graph.h"
#include "simulator/job.h"
#include "simulator/seeds.h"

namespace plait::pipeline {
namespace {

using std::chrono::microseconds;
using testing::HasSubstr;
using Kind = RandomGraph::Kind;
using Program = sim::SimRank::Program;

constexpr int kSteps = 3;
constexpr size_t kFrameBytes = 4096;

// One rank's actors, with a program for each thread and for each peer.
class SimulatedRunner final : public PacketSender {
 public:
  SimulatedRunner(sim::Job& job, Rank rank, const Plan& plan, bool fixed_order)
      : rank_(job[rank]),
        random_(job.timeline().random()),
        plan_(plan),
        protocol_(plan, {rank, rank_.world().channel().members(), *this, fixed_order}) {}

  void spawn(const std::array<int64_t, kSteps>& counts) {
    rank_.spawn(run_steps(counts));
    for (Rank peer = 0; peer < rank_.world().channel().size(); ++peer) {
      if (peer != rank_.rank()) rank_.spawn(listen(peer));
    }
    for (uint32_t thread = 0; thread < plan_.threads.size(); ++thread) {
      if (plan_.threads[thread].rank == rank_.rank()) rank_.spawn(run_thread(thread));
    }
  }

  std::vector<std::string> outcomes;  // Each step's error, or nothing.
  std::function<void(const Actor&)> on_end;

 private:
  void send(MemberIndex peer, Packet packet) override {
    Writer description;
    EXPECT_TRUE(encode(packet, description, buffers_).empty());
    Writer frame;
    frame.put_list(std::vector(description.bytes().begin(), description.bytes().end()));
    const Buffer bytes = buffers_.take(kFrameBytes);
    ASSERT_LE(frame.bytes().size(), kFrameBytes);
    std::ranges::copy(frame.bytes(), bytes.as<std::byte>());
    transfer(Operation::send, bytes, peer);
  }

  std::shared_ptr<Completion> transfer(Operation operation, const Buffer& bytes, Rank peer) {
    Call call(operation);
    call.data = {bytes.as<std::byte>(), bytes.size_bytes()};
    call.owners.push_back(bytes.owner());
    return rank_.world().submitter().submit_transfer(std::move(call), peer, 0, std::nullopt,
                                                     CallSubmitter::Waiting::at_once);
  }

  void notify_change() {
    ++changes_;
    rank_.process().wake();
  }

  Program run_steps(std::array<int64_t, kSteps> counts) {
    const bool has_source = std::ranges::any_of(plan_.nodes, [&](const Plan::Node& node) {
      return node.kind == Plan::Kind::source && node.placement.rank == rank_.rank();
    });
    for (const int64_t count : counts) {
      co_await rank_.sleep(random_.up_to(microseconds(200)));
      protocol_.begin(has_source || random_.one_in(3) ? std::optional(count) : std::nullopt);
      ++begun_;
      notify_change();
      co_await Until([this] { return protocol_.over(); });
      try {
        outcomes.emplace_back();
        protocol_.end();
      } catch (const Error& error) {
        outcomes.back() = error.what();
      }
    }
    notify_change();
    co_return true;
  }

  Program listen(Rank peer) {
    const Buffer frame = buffers_.take(kFrameBytes);
    for (int step = 0; step < kSteps; ++step) {
      co_await Until([this, step] { return begun_ > step; });
      for (bool last = false; !last;) {
        const auto completion = transfer(Operation::recv, frame, peer);
        co_await sim::ended(*completion);
        if (completion->failure) completion->failure->raise();
        if (random_.one_in(4)) co_await rank_.sleep(random_.up_to(microseconds(100)));
        Packet packet;
        Reader reader(frame.bytes());
        decode(reader.get_list<std::byte>(), packet, buffers_);
        protocol_.receive(peer, std::move(packet));
        last = !protocol_.awaits(peer);
        notify_change();
      }
    }
    co_return true;
  }

  Program run_thread(uint32_t thread) {
    ActorScheduler& scheduler = protocol_.scheduler();
    for (Actor* actor = nullptr; outcomes.size() < kSteps;) {
      if (actor == nullptr) actor = scheduler.start(thread);
      if (actor == nullptr) {
        co_await Until([this, seen = changes_] { return changes_ != seen; });
        continue;
      }
      const std::optional<std::string> thrown = actor->fire();
      co_await rank_.sleep(random_.up_to(microseconds(random_.one_in(10) ? 500 : 20)));
      on_end(*actor);
      if (thrown || !scheduler.can_continue_unlocked(*actor) || random_.one_in(4)) {
        protocol_.end_run(thread, std::exchange(actor, nullptr), thrown);
      } else if (actor = scheduler.continue_unlocked(*actor); actor == nullptr) {
        protocol_.end_run(thread, nullptr, std::nullopt);
      }
      notify_change();
    }
    co_return true;
  }

  sim::SimRank& rank_;
  sim::Random& random_;
  const Plan& plan_;
  const BufferPool buffers_{0};
  StepProtocol protocol_;
  int begun_ = 0;
  uint64_t changes_ = 0;
};

// Sees all ranks, and keeps its own count of what each edge holds.
struct Observer {
  struct Record {
    std::vector<int64_t> held;
    std::vector<RandomGraph::Values> sunk;
    std::map<std::pair<Rank, int>, std::vector<size_t>> orders;
    bool thrown = false;
  };

  explicit Observer(const RandomGraph& of_graph) : graph(of_graph) {
    for (Record& record : steps) {
      record.held.resize(graph.edges.size());
      record.sunk.resize(graph.nodes.size());
    }
  }

  void act(size_t id, Firing& firing) {
    const RandomGraph::Node& node = graph.nodes[id];
    Record& record = steps[firing.step];
    record.orders[{node.placement.rank, node.placement.thread}].push_back(id);
    RandomGraph::Values inputs;
    for (const Message& message : firing.inputs) inputs.push_back(std::stoull(message.note));
    if (node.kind == Kind::source) inputs.push_back(firing.microbatch);
    const bool is_loop = node.kind == Kind::loop;
    const uint64_t value = is_loop ? inputs[0] : RandomGraph::combine(id, firing.step, inputs);
    firing.leave_loop = is_loop && RandomGraph::leaves_loop(value);
    for (Message& message : firing.outputs) message.note = std::to_string(value);
    if (node.kind == Kind::sink) record.sunk[id].push_back(value);

    for (const size_t edge : node.outputs) {
      if (is_loop && graph.in_loop(edge) == firing.leave_loop) continue;
      EXPECT_LE(++record.held[edge], graph.edges[edge].buffer) << "on edge " << edge;
    }
    if (firing.step == 1 && firings_until_throw-- == 0) {
      record.thrown = true;
      throw std::runtime_error("planned");
    }
  }

  void end(const Actor& actor) {
    const RandomGraph::Node& node = graph.nodes[actor.id];
    std::vector<int64_t>& held = steps[actor.firing.step].held;
    if (node.kind == Kind::loop) {
      --held[node.inputs[actor.firing.iteration == 0 ? 0 : 1]];
      return;
    }
    for (const size_t edge : node.inputs) held[edge] -= actor.inputs.size() / node.inputs.size();
  }

  const RandomGraph& graph;
  std::array<Record, kSteps> steps;
  int firings_until_throw = -1;
};

struct OutcomeCounts {
  int ended = 0;
  int failed = 0;
  int deadlocked = 0;
};

void check_step(const Observer& observer, int step, int64_t count, const std::string& outcome,
                OutcomeCounts& totals) {
  const RandomGraph& graph = observer.graph;
  const Observer::Record& record = observer.steps[step];
  if (graph.deadlocks(count)) {
    EXPECT_THAT(outcome, HasSubstr("must deadlock"));
    EXPECT_TRUE(record.orders.empty());
    ++totals.deadlocked;
  } else if (record.thrown) {
    EXPECT_THAT(outcome, HasSubstr("of step 1: planned"));
    ++totals.failed;
  } else {
    EXPECT_EQ(outcome, "");
    EXPECT_THAT(record.held, testing::Each(0));
    const std::vector<RandomGraph::Values> expected = graph.evaluate(step, count);
    for (size_t id = 0; id < graph.nodes.size(); ++id) {
      if (graph.nodes[id].kind != Kind::sink) continue;
      EXPECT_EQ(record.sunk[id], expected[id]);
    }
    ++totals.ended;
  }
}

void simulate(uint64_t seed, OutcomeCounts& totals) {
  sim::Random random(seed);
  const int ranks = 1 + random.below(5);
  const bool fixed_order = random.one_in(3);
  const RandomGraph graph(random, ranks, !fixed_order);
  Observer observer(graph);
  if (random.one_in(2)) observer.firings_until_throw = random.below(30);
  const Plan plan(graph.build(
      [&](size_t id) { return [&observer, id](Firing& firing) { observer.act(id, firing); }; }));
  const int64_t repeated = random.below(14);
  const std::array<int64_t, kSteps> counts = {repeated, random.below(14), repeated};

  std::deque<SimulatedRunner> runners;
  sim::Job job({.seed = seed, .hosts = std::vector<uint64_t>(ranks), .timeout = Seconds(60)});
  job.form_world();
  for (Rank rank = 0; rank < ranks; ++rank) {
    SimulatedRunner& runner = runners.emplace_back(job, rank, plan, fixed_order);
    runner.on_end = [&](const Actor& actor) { observer.end(actor); };
    runner.spawn(counts);
  }
  ASSERT_TRUE(job.run(std::chrono::seconds(10))) << "it hangs";

  for (const SimulatedRunner& runner : runners) EXPECT_EQ(runner.outcomes, runners[0].outcomes);
  for (int step = 0; step < kSteps; ++step) {
    check_step(observer, step, counts[step], runners[0].outcomes[step], totals);
  }
  EXPECT_TRUE(!fixed_order || observer.steps[0].orders == observer.steps[2].orders);
}

TEST(SimulatedActors, RandomGraphsKeepTheirBuffersAndEqualASerialRun) {
  const int seeds = sim::wants_long_tests() ? 50000 : 600;
  OutcomeCounts totals;
  for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    simulate(seed, totals);
  }
  EXPECT_GT(totals.ended, seeds);
  EXPECT_GT(totals.failed, seeds / 20);
  EXPECT_GT(totals.deadlocked, seeds / 20);
}

TEST(Packets, DescriptionsThatAreCutShortAreRefused) {
  std::vector<float> values(6);
  const std::array<int64_t, 2> shape = {2, 3};
  const BufferPool buffers(0);
  Writer whole;
  encode({.message = {{Array(values.data(), DataType::float32, shape)}, "note"}}, whole, buffers);
  Packet packet;
  for (size_t size = 0; size < whole.bytes().size(); ++size) {
    EXPECT_THROW(decode(whole.bytes().first(size), packet, buffers), Error) << size;
  }
  decode(whole.bytes(), packet, buffers);
  EXPECT_THAT(packet.message.arrays.at(0).shape(), testing::ElementsAre(2, 3));
}

}  // namespace
}  // namespace plait::pipeline
