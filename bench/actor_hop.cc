// run.py's actors section: `actor_hop ROUNDS` prints, as JSON, each round's seconds for one hop in
// a chain of 8 actors. An actor handles one message at a time, and adds 1 to what it points to.

#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "plait/context.h"
#include "plait/pipeline.h"

namespace {

namespace flow = oneapi::tbb::flow;
namespace pipeline = plait::pipeline;

constexpr int kActors = 8;
constexpr int kMessages = 100'000;
constexpr int kBuffer = 64;

using Counters = std::vector<int>;
using Run = std::function<void()>;

Run with_plait(const plait::Group& world, Counters& counters, int threads) {
  pipeline::Graph graph;
  pipeline::NodeId last = graph.source("source", [&](pipeline::Firing& firing) {
    firing.outputs[0].object = {std::shared_ptr<void>(), &counters[firing.microbatch]};
  });
  const auto act = [](pipeline::Firing& firing) {
    ++*static_cast<int*>(firing.inputs[0].object.get());
    if (!firing.outputs.empty()) firing.outputs[0].object = std::move(firing.inputs[0].object);
  };
  for (int actor = 0; actor < kActors; ++actor) {
    const std::string name = std::to_string(actor);
    const pipeline::Placement place{.thread = actor * threads / kActors};
    const pipeline::NodeId next =
        actor + 1 < kActors ? graph.compute(name, act, place) : graph.sink(name, act, place);
    graph.connect(last, next, kBuffer);
    last = next;
  }
  return [runner = pipeline::Runner(graph, world)] { runner.step(kMessages); };
}

template <typename Policy>
Run with_tbb(Counters& counters, int threads) {
  return [&counters, arena = std::make_shared<oneapi::tbb::task_arena>(threads)] {
    arena->execute([&] {
      flow::graph graph;
      std::deque<flow::function_node<int*, int*, Policy>> actors;
      int next = 0;
      flow::input_node<int*> source(graph, [&](oneapi::tbb::flow_control& control) -> int* {
        if (next < kMessages) return &counters[next++];
        control.stop();
        return nullptr;
      });
      for (int actor = 0; actor < kActors; ++actor) {
        actors.emplace_back(graph, flow::serial, [](int* counter) noexcept { return &++*counter; });
        if (actor > 0) flow::make_edge(actors[actor - 1], actors[actor]);
      }
      flow::make_edge(source, actors[0]);
      source.activate();
      graph.wait_for_all();
    });
  };
}

double seconds_per_hop(const Run& run, Counters& counters) {
  std::ranges::fill(counters, 0);
  const auto start = std::chrono::steady_clock::now();
  run();
  const plait::Seconds elapsed = std::chrono::steady_clock::now() - start;
  if (std::ranges::count(counters, kActors) != kMessages) throw std::logic_error("a hop was lost");
  return elapsed.count() / (kMessages * kActors);
}

}  // namespace

int main(int argc, char** argv) {
  const int rounds = argc > 1 ? std::stoi(argv[1]) : 5;
  const plait::Context context({.rank = 0, .size = 1});
  Counters counters(kMessages);
  std::map<std::string, Run> runs;
  for (const int threads : {1, 2}) {
    const std::string prefix = std::to_string(threads) + " ";
    runs[prefix + "plait"] = with_plait(context.world(), counters, threads);
    runs[prefix + "tbb"] = with_tbb<flow::queueing>(counters, threads);
    runs[prefix + "tbb lightweight"] = with_tbb<flow::queueing_lightweight>(counters, threads);
  }
  std::map<std::string, std::vector<double>> times;
  for (const auto& [name, run] : runs) seconds_per_hop(run, counters);
  for (int round = 0; round < rounds; ++round) {
    for (const auto& [name, run] : runs) times[name].push_back(seconds_per_hop(run, counters));
  }
  char opening = '{';
  for (const auto& [name, seconds] : times) {
    std::cout << std::exchange(opening, ',') << '"' << name << "\":";
    char separator = '[';
    for (const double each : seconds) std::cout << std::exchange(separator, ',') << each;
    std::cout << ']';
  }
  std::cout << "}\n";
}
