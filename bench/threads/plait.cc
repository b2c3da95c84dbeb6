// Runs one of the cases of cases.h on Plait's pool, engine or context.

#include "plait/plait.h"

#include <unistd.h>

#include <ctime>
#include <fstream>
#include <string_view>
#include <thread>

#include "cases.h"

namespace {

using cases::Chains;

double fork_join(plait::Pool& pool) {
  cases::ForkJoin work;
  return cases::seconds_per_call(cases::ForkJoin::kCalls, [&] {
    pool.parallel_for(cases::kThreads, 1, [&](size_t begin, size_t) { work.task(begin); });
  });
}

double uneven_loop(plait::Pool& pool, bool rising) {
  cases::UnevenLoop loop(rising);
  return cases::seconds_per_call(cases::UnevenLoop::kCalls, [&] {
    pool.parallel_for(cases::UnevenLoop::kItems, 1,
                      [&](size_t begin, size_t end) { loop.run_range(begin, end); });
  });
}

void run_chains(plait::Engine& engine, size_t tasks) {
  Chains chains;
  for (size_t i = 0; i < tasks; ++i) {
    Chains::Counter* const counter = &chains.counters[i % Chains::kChains];
    engine.submit({.writes = {counter}, .run = [counter] { ++counter->count; }});
  }
  engine.wait();
  chains.check(tasks);
}

double chains(plait::Pool& pool) {
  plait::Engine engine(pool);
  return cases::seconds_per_call(1, [&] { run_chains(engine, Chains::kTasks); }) / Chains::kTasks;
}

double resident_bytes() {
  double size_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> size_pages >> resident_pages;
  return resident_pages * static_cast<double>(::getpagesize());
}

// An engine keeps its instruction records until it is destroyed, so this growth is the peak.
double memory_growth_bytes(plait::Pool& pool) {
  plait::Engine engine(pool);
  const double before = resident_bytes();
  run_chains(engine, 10'000'000);
  return resident_bytes() - before;
}

// The CPU use of an idle context whose pool, engine and cluster_sync have all been used.
double idle_share_of_a_core() {
  const plait::Context context;
  context.pool().resize(cases::kThreads);
  context.pool().parallel_for(cases::kThreads, 1, [](size_t, size_t) {});
  run_chains(context.engine(), Chains::kTasks);
  context.cluster_sync();
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::seconds(1));
  return static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
}

double barrier_or_sync(bool sync) {
  const plait::Context context;
  return cases::seconds_per_call(20'000, [&] {
    if (sync) return context.cluster_sync();
    context.world().barrier();
  });
}

double measure(std::string_view name) {
  if (name == "barrier" || name == "cluster_sync") return barrier_or_sync(name == "cluster_sync");
  if (name == "idle") return idle_share_of_a_core();
  plait::Pool pool({.threads = cases::kThreads});
  if (name == "fork-join") return fork_join(pool);
  if (name == "rising" || name == "front-loaded") return uneven_loop(pool, name == "rising");
  if (name == "chains") return chains(pool);
  if (name == "memory") return memory_growth_bytes(pool);
  throw plait::ArgumentError("no such case");
}

}  // namespace

int main(int argc, char** argv) try {
  cases::print(measure(argc > 1 ? argv[1] : ""));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
